package shmem

import (
	"os"
	"unsafe"

	"github.com/weft/weft/internal/collective/algorithm"
)

// A region has a header, and then two staging buffers for each rank. The header has a page for each rank, so that a
// cache line has one writer and lies on that rank's NUMA node:
//
//	| a flag for each of rowCount rounds, one to a cache line | wakeupState |
//
// A packed header has the fewest cache lines instead. It is for two ranks, and for oversubscribed ones:
//
//	| for each of rowCount rounds, a row of packedFlagSize bytes for each rank | a wakeupState for each rank |

const packedFlagSize = 16

// flag is what a rank publishes in a round. A packed one ends within inline.
type flag struct {
	value  uint64
	inline [maxInlineSize]byte
	// stage is how far its rank has got in the tree barrier.
	stage uint64
}

// flagRow has the flags of all ranks for one round.
type flagRow struct {
	first  unsafe.Pointer
	stride int
}

func (r flagRow) at(rank int) *flag { return (*flag)(unsafe.Add(r.first, rank*r.stride)) }

// Layout locates the parts of a region. It is equal on all ranks.
type Layout struct {
	oversubscribed bool
	size           int
	// A rank that only writes may get ahead of the others by half of the rows.
	rowCount uint64
	// A round of up to inlineSize bytes stores them beside the flag.
	inlineSize                          int
	rowStride, flagStride, wakeupStride int
	wakeupOffset, stagingOffset         int
}

// NewLayout returns the layout for size ranks.
func NewLayout(size int, oversubscribed bool) Layout {
	l := Layout{oversubscribed: oversubscribed, size: size, rowCount: 16}
	if size == 2 {
		l.rowCount = 2 // A single cache line moves between them.
	}
	if l.IsPacked() {
		l.inlineSize, l.rowStride, l.flagStride = packedFlagSize-8, size*packedFlagSize, packedFlagSize
		l.wakeupStride = int(unsafe.Sizeof(wakeupState{}))
	} else {
		l.inlineSize, l.rowStride, l.flagStride = maxInlineSize, int(unsafe.Sizeof(flag{})), os.Getpagesize()
		l.wakeupStride = os.Getpagesize()
	}
	l.wakeupOffset = (int(l.rowCount)*l.rowStride + 127) &^ 127
	l.stagingOffset = (l.wakeupOffset + (size-1)*l.wakeupStride + int(unsafe.Sizeof(wakeupState{})) + 4095) &^ 4095
	l.stagingOffset = max(l.stagingOffset, size*l.flagStride)
	return l
}

// IsPacked reports whether ranks share the header's cache lines. If not, each must allocate its own ranges.
func (l Layout) IsPacked() bool { return l.size == 2 || l.oversubscribed }

// HasTree reports whether the ranks synchronize along a tree. Each level would cost an oversubscribed rank a context switch.
func (l Layout) HasTree() bool { return l.size > maxFanIn && !l.oversubscribed }

// RegionSize returns the bytes of shared memory that the ranks need.
func (l Layout) RegionSize() int { return l.stagingOffset + l.size*2*StagingSize }

// ListOwnRanges returns the parts of a region that belong to rank. A packed layout has none.
func (l Layout) ListOwnRanges(rank int) []algorithm.Range {
	if l.IsPacked() {
		return nil
	}
	return []algorithm.Range{
		algorithm.NewRange(rank*l.flagStride, l.flagStride), algorithm.NewRange(l.stagingOffset+rank*2*StagingSize, 2*StagingSize),
	}
}

func (w *Workspace) divideRegion(region []byte) {
	w.firstRow = flagRow{unsafe.Pointer(&region[0]), w.flagStride}
	w.staging = region[w.stagingOffset:w.RegionSize()]
	for rank := range w.size {
		w.wakeups = append(w.wakeups, (*wakeupState)(unsafe.Pointer(&region[w.wakeupOffset+rank*w.wakeupStride])))
	}
}

func (w *Workspace) getRow(round uint64) flagRow {
	return flagRow{unsafe.Add(w.firstRow.first, int(round&(w.rowCount-1))*w.rowStride), w.firstRow.stride}
}
