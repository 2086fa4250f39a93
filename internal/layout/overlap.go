package layout

import (
	"math/bits"
	"slices"
	"sync"
	"sync/atomic"
)

// An OverlapChecker finds an element that destination layouts select twice. It remembers those that it has accepted, so
// a repeated check takes constant time for each layout. It is safe for concurrent use, and its zero value is ready.
type OverlapChecker struct {
	// accepted is a direct-mapped cache of the hashes of lists of layouts.
	accepted [256]atomic.Uint64
	bitmaps  sync.Pool
}

// An Overlap is an element that the view with index View selects, and that it or an earlier view has selected before.
type Overlap struct{ View, Element int }

// Find returns the first overlap in views, which must all be of the same memory.
func (c *OverlapChecker) Find(views []View) (overlap Overlap, found bool) {
	end, isAscending := 0, true
	for i := range views {
		if v := &views[i]; v.Size > 0 {
			e := v.getExtent()
			isAscending, end = isAscending && v.Layout.IsDisjoint() && e.lowest >= end, max(end, e.highest+1)
		}
	}
	if isAscending {
		return overlap, false
	}
	return c.search(views, end)
}

// search is Find for views of the elements before end.
func (c *OverlapChecker) search(views []View, end int) (overlap Overlap, found bool) {
	hash := uint64(1)
	for i := range views {
		if v := &views[i]; v.Size > 0 {
			hash = mixHash(hash, v.getHash())
		}
	}
	entry := &c.accepted[hash%uint64(len(c.accepted))]
	if entry.Load() == hash {
		return overlap, false
	}
	bitmap, _ := c.bitmaps.Get().(*[]uint64)
	if bitmap == nil {
		bitmap = new([]uint64)
	}
	defer c.bitmaps.Put(bitmap)
	*bitmap = slices.Grow((*bitmap)[:0], end/64+1)[:end/64+1]
	if overlap, found = markAll(*bitmap, views); !found {
		entry.Store(hash)
	}
	return overlap, found
}

func (v *View) getExtent() extent {
	if v.Layout.kind == whole {
		return extent{0, v.Size/v.Unit - 1}
	}
	return v.Layout.extent
}

// getHash identifies the elements that v selects.
func (v *View) getHash() uint64 {
	l := v.Layout
	if l.kind == whole {
		return mixHash(0, uint64(v.Size/v.Unit))
	}
	if l.kind != strided {
		return mixHash(uint64(l.kind), l.listID)
	}
	hash := mixHash(mixHash(uint64(l.kind), uint64(l.start)), uint64(l.blockLen))
	for _, d := range l.getDims() {
		hash = mixHash(mixHash(hash, uint64(d.Count)), uint64(d.Stride))
	}
	return hash
}

func mixHash(hash, word uint64) uint64 {
	high, low := bits.Mul64(hash^0x9e3779b97f4a7c15, word^0xd1b54a32d192ed03)
	return high ^ low
}

// markAll sets a bit for each selected element until it finds one set. bitmap must be zero, and is left so.
// Its time follows the number of runs, however far apart they are.
func markAll(bitmap []uint64, views []View) (overlap Overlap, found bool) {
	wordCount := 0
	visitWords(views, func(view, word int, mask uint64) bool {
		wordCount++
		if repeated := bitmap[word] & mask; repeated != 0 {
			overlap, found = Overlap{view, 64*word + bits.TrailingZeros64(repeated)}, true
		}
		bitmap[word] |= mask
		return !found
	})
	visitWords(views, func(_, word int, _ uint64) bool {
		bitmap[word] = 0
		wordCount--
		return wordCount > 0
	})
	return overlap, found
}

// visitWords calls visit with the bitmap words and masks of each run of views, until it returns false.
func visitWords(views []View, visit func(view, word int, mask uint64) bool) {
	var c Cursor
	for i := range views {
		v := &views[i]
		if v.Size == 0 {
			continue
		}
		for c.Reset(v.Layout, v.getExtent().highest+1, 1); c.Left() > 0; {
			index, count := c.PeekRun()
			count = min(count, 64-index%64)
			if !visit(i, index/64, ^uint64(0)>>(64-count)<<(index%64)) {
				return
			}
			c.SkipRun(count)
		}
	}
}

// areNested reports whether each dimension steps over all that those with shorter strides span, so that no index repeats.
// isOrdered says that the indexes also ascend.
func areNested(dims []Dim) (isNested, isOrdered bool) {
	isOrdered = true
	for i, d := range dims {
		span := 0
		for j, inner := range dims {
			if j != i && abs(inner.Stride) <= abs(d.Stride) {
				span += (inner.Count - 1) * abs(inner.Stride)
			}
		}
		if span >= abs(d.Stride) {
			return false, false
		}
		isOrdered = isOrdered && d.Stride > 0 && (i == 0 || d.Stride < dims[i-1].Stride)
	}
	return true, isOrdered
}
