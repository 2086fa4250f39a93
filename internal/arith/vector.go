package arith

import "slices"

//go:generate go run -C generate .

// A kernel is a SIMD loop whose results are bit-identical to the scalar loop's. n counts bytes.
type kernel func(dst, left, right *byte, n int)

const (
	// minKernelSize is the minimum n of a kernel.
	minKernelSize = 64
	// kernelChunkSize bounds the delay of a stop-the-world, since assembly cannot be preempted.
	kernelChunkSize = 64 << 10
)

type kernelUse struct {
	kernel kernel
	op     Op
	types  []Type
}

type instructionSet struct {
	name   string
	usable bool
	uses   []kernelUse
}

func (s instructionSet) buildTable() (table [typeEnd][LogicalXor + 1]kernel) {
	for _, use := range s.uses {
		for _, t := range use.types {
			table[t][use.op] = use.kernel
		}
	}
	return table
}

func selectInstructionSet() instructionSet {
	if i := slices.IndexFunc(instructionSets, func(s instructionSet) bool { return s.usable }); i >= 0 {
		return instructionSets[i]
	}
	return instructionSet{name: "plain Go"}
}

var kernels = selectInstructionSet().buildTable()

// Kernels names the instructions that Reduce uses on long vectors of the common types.
func Kernels() string { return selectInstructionSet().name }

func (k kernel) run(v vectors) {
	dst, left, right := asSlices[byte](v)
	for len(dst) >= 2*kernelChunkSize {
		k.runChunk(&dst[0], &left[0], &right[0])
		dst, left, right = dst[kernelChunkSize:], left[kernelChunkSize:], right[kernelChunkSize:]
	}
	k(&dst[0], &left[0], &right[0], len(dst))
}

// runChunk is not inlined, because its prologue is a preemption point.
//
//go:noinline
func (k kernel) runChunk(dst, left, right *byte) { k(dst, left, right, kernelChunkSize) }
