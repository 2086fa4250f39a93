// Package layout describes non-contiguous memory and copies to and from it.
//
// A [Layout] selects elements. A [Cursor] iterates over one in bytes, to pack it, to copy it to another layout, or to
// serialize it for the peer that owns the memory. It works on runs of contiguous bytes, and on two-dimensional grids of
// equal runs.
//
// An element that a destination selects more than once gets the last of its values. Otherwise the bytes of one call
// move in no fixed order, so the result is unspecified where a destination overlaps its source.
package layout

import (
	"errors"
	"fmt"
	"math"
	"math/bits"
	"slices"
)

// MaxDims is the maximum number of dimensions of a strided layout.
const MaxDims = 32

// A Span is Len consecutive elements from Index.
type Span struct{ Index, Len int }

// A Dim is Count positions, Stride elements apart.
type Dim struct{ Count, Stride int }

type kind uint8

const (
	whole kind = iota
	vector
	indexed
	strided
	malformed
)

// A Layout selects a sequence of elements; the zero Layout selects all, in
// order. It keeps the spans or indexes it was made from. If they change, a Cursor may
// misplace bytes or panic, but stays inside the memory it is given.
//
// Calls take it by value, so it is kept small: the kinds share storage.
type Layout struct {
	kind kind
	// rank is the number of dimensions of a strided layout.
	rank uint8
	// mayRepeat is set unless it is known that no index repeats. isScattered is set unless the indexes ascend with no gap.
	mayRepeat, isScattered bool
	// mustMeasure is set if the highest index does not decide whether the layout is valid.
	mustMeasure bool
	count       int
	extent
	// blockLen consecutive elements are selected at each index of a list, or at each position of the dimensions from start.
	blockLen, start int
	storage
}

var (
	errCountOverflow = errors.New("the layout's number of elements overflows an int")
	errIndexOverflow = errors.New("an index of the layout overflows an int")
)

func newMalformed(err error) Layout {
	return Layout{kind: malformed, mustMeasure: true, storage: storeError(err)}
}

// summarize ends a constructor, for a layout that selects an element. It precomputes all that a call checks.
func (l *Layout) summarize(isDisjoint, isOrdered bool) {
	l.mayRepeat, l.isScattered = !isDisjoint, !isOrdered || l.highest-l.lowest != l.count-1
	l.mustMeasure = l.lowest < 0 || l.count-1 > l.highest
}

// Vector selects each span in turn.
func Vector[S ~struct{ Index, Len int }](spans []S) Layout {
	l := Layout{kind: vector, storage: storeList(spans), extent: extent{math.MaxInt, math.MinInt}}
	isOrdered := true
	for i, s := range l.getSpans() {
		switch {
		case s.Len == 0:
			continue
		case s.Len < 0:
			return newMalformed(fmt.Errorf("span %d of the layout has negative length %d", i, s.Len))
		case s.Index > math.MaxInt-(s.Len-1):
			return newMalformed(errIndexOverflow)
		case l.count > math.MaxInt-s.Len:
			return newMalformed(errCountOverflow)
		}
		l.count += s.Len
		isOrdered = isOrdered && s.Index > l.highest
		l.lowest, l.highest = min(l.lowest, s.Index), max(l.highest, s.Index+(s.Len-1))
	}
	if l.count > 0 {
		l.summarize(isOrdered, isOrdered)
	}
	return l
}

// Indexed selects blockLen elements at each index in turn.
func Indexed(blockLen int, indexes []int) Layout {
	if blockLen < 0 {
		return newMalformed(fmt.Errorf("the layout has negative block length %d", blockLen))
	}
	count, ok := multiply(blockLen, len(indexes))
	if !ok {
		return newMalformed(errCountOverflow)
	}
	l := Layout{kind: indexed, count: count, storage: storeList(indexes), blockLen: blockLen}
	if count == 0 {
		return l
	}
	lowest, highest := indexes[0], indexes[0]
	ordered := 1
	for ; ordered < len(indexes) && indexes[ordered]-highest >= blockLen && indexes[ordered] > highest; ordered++ {
		highest = indexes[ordered]
	}
	for _, index := range indexes[ordered:] {
		lowest, highest = min(lowest, index), max(highest, index)
	}
	l.lowest, l.highest = lowest, highest
	if !l.extend(Dim{Count: blockLen, Stride: 1}) {
		return newMalformed(errIndexOverflow)
	}
	l.summarize(ordered == len(indexes), ordered == len(indexes))
	return l
}

// Strided selects start plus every combination of the positions of dims, the last dimension fastest.
func Strided[D ~struct{ Count, Stride int }](start int, dims []D) Layout {
	return newStrided(start, asDims(dims))
}

// newStrided is not generic, so that other packages know that dims does not escape.
func newStrided(start int, dims []Dim) Layout {
	if len(dims) > MaxDims {
		return newMalformed(fmt.Errorf("the layout has %d dimensions, and the limit is %d", len(dims), MaxDims))
	}
	for i, d := range dims {
		if d.Count < 0 {
			return newMalformed(fmt.Errorf("dimension %d of the layout has negative count %d", i, d.Count))
		}
	}
	l := Layout{kind: strided, start: start, blockLen: 1, extent: extent{start, start}}
	if slices.ContainsFunc(dims, func(d Dim) bool { return d.Count == 0 }) {
		return l
	}
	l.count = 1
	for _, d := range dims {
		var ok bool
		l.count, ok = multiply(l.count, d.Count)
		if !ok {
			return newMalformed(errCountOverflow)
		}
		if !l.extend(d) {
			return newMalformed(errIndexOverflow)
		}
	}
	var buffer [4]Dim
	merged := appendMerged(buffer[:0], dims)
	l.summarize(areNested(merged))
	if last := len(merged) - 1; last >= 0 && merged[last].Stride == 1 {
		l.blockLen, merged = merged[last].Count, merged[:last]
	}
	l.rank, l.storage = uint8(len(merged)), storeDims(merged)
	return l
}

// appendMerged drops the dimensions of one position, and merges each with the one before if that continues it.
func appendMerged(merged, dims []Dim) []Dim {
	for _, d := range dims {
		switch last := len(merged) - 1; {
		case d.Count == 1:
		case last >= 0 && merged[last].Stride == d.Count*d.Stride:
			merged[last] = Dim{merged[last].Count * d.Count, d.Stride}
		default:
			merged = append(merged, d)
		}
	}
	return merged
}

// IsWhole reports whether l is the zero Layout.
func (l *Layout) IsWhole() bool { return l.kind == whole }

// Equal reports whether l and other are known to select the same sequence of any memory.
func (l *Layout) Equal(other *Layout) bool {
	return *l == *other
}

// Fits reports whether l is valid for memory of length elements, and selects at most that many. If not, Measure decides.
func (l *Layout) Fits(length int) bool { return length > l.highest && !l.mustMeasure }

// Count returns the number of elements that l selects, unless it is the zero Layout.
func (l *Layout) Count() int { return l.count }

// IsDisjoint reports whether l is known, without a search, to select no element twice.
func (l *Layout) IsDisjoint() bool { return !l.mayRepeat }

// Measure returns, in constant time, how many elements l selects of memory that
// has length of them. It fails if l is malformed or selects one out of range.
// Elements may repeat, so count can exceed length.
func (l *Layout) Measure(length int) (count int, err error) {
	switch {
	case l.kind == malformed:
		return 0, l.getError()
	case l.kind == whole:
		return length, nil
	case l.count == 0 || l.isWithin(length):
		return l.count, nil
	}
	index := l.highest
	if l.lowest < 0 {
		index = l.lowest
	}
	return 0, fmt.Errorf("index %d of the layout is out of range for %d elements", index, length)
}

// An extent is a range of indexes or offsets that includes both ends.
type extent struct{ lowest, highest int }

func (e *extent) isWithin(length int) bool { return e.lowest >= 0 && e.highest < length }

// extend widens e by a dimension, and reports whether it still fits an int.
func (e *extent) extend(d Dim) bool {
	distance, ok := multiply(d.Count-1, abs(d.Stride))
	if d.Stride < 0 {
		ok = ok && e.lowest >= math.MinInt+distance
		e.lowest -= distance
	} else {
		ok = ok && e.highest <= math.MaxInt-distance
		e.highest += distance
	}
	return ok
}

// multiply takes a and b as unsigned, and reports whether their product fits an int.
func multiply(a, b int) (product int, ok bool) {
	high, low := bits.Mul(uint(a), uint(b))
	return int(low), high == 0 && low <= math.MaxInt
}

// abs returns the magnitude of n, which is right even for math.MinInt if taken as unsigned.
func abs(n int) int { return max(n, -n) }
