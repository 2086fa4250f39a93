package layout

import (
	"math/rand/v2"
	"unsafe"
)

// storage is the part of a Layout whose meaning depends on its kind:
//
//	kind                 pointer          inlineDims
//	vector, indexed      the list         the list's length
//	strided, rank <= 3   nil              the dimensions, so that they need no allocation
//	strided, rank > 3    the dimensions
//	malformed            the error
type storage struct {
	pointer    unsafe.Pointer
	inlineDims [3]Dim
	// listID is random in a layout made from a list, and so identifies its contents.
	listID uint64
}

// A Layout is copied 16 bytes at a time. A last move that overlapped another would defeat store forwarding in the next copy.
var _ [0]byte = [unsafe.Sizeof(Layout{}) % (2 * unsafe.Sizeof(0))]byte{}

func storeError(err error) storage { return storage{pointer: unsafe.Pointer(&err)} }

func (l *Layout) getError() error { return *(*error)(l.pointer) }

// storeList takes spans or indexes. The constraint of Vector makes the public package's spans identical to Span in memory.
func storeList[E any](list []E) storage {
	return storage{unsafe.Pointer(unsafe.SliceData(list)), [3]Dim{{Count: len(list)}}, rand.Uint64()}
}

func (l *Layout) getSpans() []Span  { return unsafe.Slice((*Span)(l.pointer), l.inlineDims[0].Count) }
func (l *Layout) getIndexes() []int { return unsafe.Slice((*int)(l.pointer), l.inlineDims[0].Count) }

// storeDims copies dims.
func storeDims(dims []Dim) (s storage) {
	if len(dims) > len(s.inlineDims) {
		stored := make([]Dim, len(dims))
		copy(stored, dims)
		s.pointer = unsafe.Pointer(&stored[0])
	} else {
		copy(s.inlineDims[:], dims)
	}
	return s
}

// getDims returns none unless l is strided.
func (l *Layout) getDims() []Dim {
	if int(l.rank) > len(l.inlineDims) {
		return unsafe.Slice((*Dim)(l.pointer), l.rank)
	}
	return l.inlineDims[:l.rank]
}

// asDims views the public package's slice as this one's. The constraint makes the types identical in memory.
func asDims[D ~struct{ Count, Stride int }](dims []D) []Dim {
	return unsafe.Slice((*Dim)(unsafe.Pointer(unsafe.SliceData(dims))), len(dims))
}
