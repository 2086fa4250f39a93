package collective

import (
	"cmp"
	"math/bits"
	"reflect"

	"github.com/weft/weft/internal/arith"
)

// Kind identifies a collective operation.
type Kind uint8

// The kinds from Split on are an Allgather, named after the public call that uses it.
const (
	invalidCall Kind = iota
	Barrier
	Close
	Broadcast
	Reduce
	Allreduce
	ReduceScatter
	ReduceScatterV
	Scan
	ExclusiveScan
	Gather
	GatherV
	Scatter
	ScatterV
	Allgather
	AllgatherV
	Alltoall
	AlltoallV
	BroadcastLayout
	GatherLayout
	ScatterLayout
	AllgatherLayout
	AlltoallLayout
	ReduceLayout
	AllreduceLayout
	AlltoallSparse
	Split
	Duplicate
	SplitByHost
	Locality
	NewArray
	Publish
	NewEndpoint
	NewExchange
)

var kindNames = [1 << kindBits]string{
	invalidCall: "a call with an invalid argument", Barrier: "Barrier", Close: "Close", Broadcast: "Broadcast",
	Reduce: "Reduce", Allreduce: "Allreduce", ReduceScatter: "ReduceScatter", ReduceScatterV: "ReduceScatterV",
	Scan: "Scan", ExclusiveScan: "ExclusiveScan", Gather: "Gather", GatherV: "GatherV", Scatter: "Scatter", ScatterV: "ScatterV",
	Allgather: "Allgather", AllgatherV: "AllgatherV", Alltoall: "Alltoall", AlltoallV: "AlltoallV",
	BroadcastLayout: "BroadcastLayout", GatherLayout: "GatherLayout", ScatterLayout: "ScatterLayout",
	AllgatherLayout: "AllgatherLayout", AlltoallLayout: "AlltoallLayout", AlltoallSparse: "AlltoallSparse",
	ReduceLayout: "ReduceLayout", AllreduceLayout: "AllreduceLayout",
	Split: "Split", Duplicate: "Duplicate", SplitByHost: "SplitByHost", Locality: "Locality",
	NewArray: "NewArray", Publish: "Publish", NewEndpoint: "NewEndpoint", NewExchange: "NewExchange",
}

// bufferKindOffset is added to the kinds from Broadcast to AlltoallV for their forms on buffers, which are the highest kinds.
const bufferKindOffset = 1<<kindBits - 1 - AlltoallV

// OnBuffers returns the form on buffers of a kind from Broadcast to AlltoallV.
func (k Kind) OnBuffers() Kind { return k + bufferKindOffset }

// OnSlices is the inverse of OnBuffers. It returns any other kind unchanged.
func (k Kind) OnSlices() Kind {
	if k >= Broadcast+bufferKindOffset {
		return k - bufferKindOffset
	}
	return k
}

func (k Kind) String() string {
	if k != k.OnSlices() {
		return kindNames[k.OnSlices()] + "Buffer"
	}
	return cmp.Or(kindNames[k], "an unknown collective")
}

// Reduces reports whether the collective takes an operator.
func (k Kind) Reduces() bool {
	return k.OnSlices() >= Reduce && k.OnSlices() <= ExclusiveScan || k == ReduceLayout || k == AllreduceLayout
}

// Rooted reports whether the collective takes a root.
func (k Kind) Rooted() bool {
	const withLayouts int = 1<<BroadcastLayout | 1<<GatherLayout | 1<<ScatterLayout | 1<<ReduceLayout
	return 1<<k.OnSlices()&(1<<Broadcast|1<<Reduce|1<<Gather|1<<GatherV|1<<Scatter|1<<ScatterV|withLayouts) != 0
}

// HasOwnBuffers reports whether the collective has Views or Sparse in place of Dst and Src.
func (k Kind) HasOwnBuffers() bool { return k >= BroadcastLayout && k <= AlltoallSparse }

// Varies reports whether the collective takes a count for each rank.
func (k Kind) Varies() bool {
	return 1<<k.OnSlices()&(1<<ReduceScatterV|1<<GatherV|1<<ScatterV|1<<AllgatherV|1<<AlltoallV) != 0
}

// Call is one rank's arguments to a collective. Its lengths must be consistent.
type Call struct {
	Kind Kind
	// Function is the operator and type of a built-in reduction. Other calls have an Element.
	Function arith.Function
	Element  reflect.Kind
	// Shape is a digest of what Element does not describe: the layout of a struct or array, and the name of Combine.
	Shape Digest
	// Combine is a user-defined operator. dst may be left or right.
	Combine func(dst, left, right []byte)
	// ElementSize is the bytes in an element. Count is the elements in a block if there
	// are equal ones, and otherwise in the whole vector; in an alltoall of uneven blocks it is 0.
	ElementSize, Count, Root int
	// A buffer that this rank does not use is nil.
	Dst, Src []byte
	// Spans is set in a collective on buffers.
	Spans *Spans
	// Views replaces Dst and Src in the collectives with layouts, and Sparse in AlltoallSparse.
	Views  *Views
	Sparse *Sparse
	// Counts has the elements in each rank's block: in AlltoallV, those of Dst.
	Counts, SrcCounts []int
	// ValidationErr is why the element type or the operator is unsupported.
	ValidationErr error
}

// Elements returns the number of elements in buf.
func (c *Call) Elements(buf []byte) int {
	if c.ElementSize&(c.ElementSize-1) == 0 {
		return len(buf) >> bits.TrailingZeros(uint(c.ElementSize))
	}
	return len(buf) / c.ElementSize
}

// Digest is a hash that is the same in every process.
type Digest uint64

// With returns the digest of the input of d followed by word.
func (d Digest) With(word uint64) Digest {
	const multiplier = 0x9e3779b97f4a7c15 // 2⁶⁴ over the golden ratio
	x := (uint64(d) ^ word + 1) * multiplier
	x = (x ^ x>>32) * multiplier
	return Digest(x ^ x>>29)
}

// WithText returns the digest of the input of d followed by text.
func (d Digest) WithText(text string) Digest {
	for i := range len(text) {
		d = d.With(uint64(text[i]))
	}
	return d.With(uint64(len(text)))
}

func (d Digest) withAll(numbers []int) Digest {
	for _, n := range numbers {
		d = d.With(uint64(n))
	}
	return d
}
