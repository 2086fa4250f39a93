package arith

import (
	"bytes"
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/weft/weft/internal/raw"
)

var expectedKernels = flag.String("kernels", "", "the kernels expected on this CPU")

// forEachInstructionSet runs body with Reduce using no kernels, and then each set that the CPU has.
func forEachInstructionSet(body func(name string)) {
	saved := kernels
	defer func() { kernels = saved }()
	for _, set := range append([]instructionSet{{name: "scalar", usable: true}}, instructionSets...) {
		if set.usable {
			kernels = set.buildTable()
			body(set.name)
		}
	}
}

func TestBestKernelsAreChosen(t *testing.T) {
	best := "plain Go"
	for _, set := range slices.Backward(instructionSets) {
		best = choose(set.usable, set.name, best)
	}
	if got := Kernels(); got != best || *expectedKernels != "" && got != *expectedKernels {
		t.Errorf("the kernels are %s; the best are %s, and -kernels is %q", got, best, *expectedKernels)
	}
	if used := kernels[Float64][Sum] != nil; used != (best != "plain Go") {
		t.Errorf("with %s, it is %t that sums of float64 have a kernel", best, used)
	}
}

// copyWithGuards copies b to an unaligned address, and returns the copy with and without its guard bytes.
func copyWithGuards(b []byte, offset int) (whole, inner []byte) {
	const margin = 64
	whole = bytes.Repeat([]byte{0xa5}, margin+offset+len(b)+margin)
	inner = whole[margin+offset:][:len(b)]
	copy(inner, b)
	return whole, inner
}

// checkReduceAliasing checks Reduce into a buffer of its own and into each input.
func (c cases) checkReduceAliasing(t *testing.T, set string, from, to int) {
	left, right, expected := c.target[from:to], c.operand[from:to], c.expected[from:to]
	for i, into := range []string{"a third buffer", "left", "right"} {
		var wholes, buffers [3][]byte
		for j, content := range [][]byte{make([]byte, len(expected)), left, right} {
			wholes[j], buffers[j] = copyWithGuards(content, 2*j+1)
		}
		Reduce(c.f, buffers[i], buffers[1], buffers[2])
		if expected, _ := copyWithGuards(expected, 2*i+1); !bytes.Equal(wholes[i], expected) {
			what := fmt.Sprintf("%s: %v of %d bytes into %s", set, c.f, len(expected), into)
			c.requireEqual(t, what, buffers[i], expected)
			t.Fatalf("%s wrote outside it", what)
		}
	}
}

func TestKernelsMatchScalarLoop(t *testing.T) {
	pools := newValuePools(t)
	for _, f := range listReductions() {
		all, size := newPairCases(f, pools[f.Type()]), f.Type().Size()
		random := rand.New(rand.NewPCG(1, uint64(f)))
		forEachInstructionSet(func(set string) {
			if set != "scalar" && kernels[f.Type()][f.Op()] == nil {
				return
			}
			all.checkReduceAliasing(t, set, 0, len(all.expected))
			for offset := 0; size == 8 && set == "scalar" && offset < len(all.expected); offset += size {
				if got := reduceOne[uint64](f, all.target[offset:][:size],
					all.operand[offset:][:size]); got != raw.Elements[uint64](all.expected[offset:])[0] {
					t.Fatalf("%v of case %d alone is %#x", f, offset/size, got)
				}
			}
			for n := range 131 {
				from := random.IntN(len(all.expected)/size - n)
				all.checkReduceAliasing(t, set, from*size, (from+n)*size)
			}
		})
	}
}

func TestLongVectorsAreChunked(t *testing.T) {
	for _, n := range []int{2*kernelChunkSize - 1, 2 * kernelChunkSize, 5*kernelChunkSize + 1} {
		c := cases{f: Sum.On(Uint8), target: make([]byte, n), operand: make([]byte, n)}
		source := rand.NewChaCha8([32]byte{})
		_, _ = source.Read(c.target)
		_, _ = source.Read(c.operand)
		for i := range n {
			c.expected = append(c.expected, c.target[i]+c.operand[i])
		}
		forEachInstructionSet(func(set string) { c.checkReduceAliasing(t, set, 0, n) })

		kernel(func(_, _, _ *byte, chunkSize int) {
			if chunkSize < minKernelSize || chunkSize >= 2*kernelChunkSize {
				t.Errorf("of %d bytes, a kernel got %d at once", n, chunkSize)
			}
		}).run(vectors{&c.expected[0], &c.target[0], &c.operand[0], n})
	}
}

func BenchmarkReduce(b *testing.B) {
	const longest = 64 << 20
	var buffers [3][]byte
	for i := range buffers {
		// As floats of any width, these are far from denormal.
		block := make([]byte, 1<<20)
		for j := range block {
			block[j] = 0x3c + byte(rand.N(4))
		}
		buffers[i] = bytes.Repeat(block, longest/len(block))
	}
	for _, f := range []Function{
		Sum.On(Float64), Sum.On(Float32), Max.On(Float32), Sum.On(Int32), Min.On(Uint64), Or.On(Uint8),
		Sum.On(Float16), Sum.On(BFloat16), Prod.On(Complex128), LogicalAnd.On(Int32), Max.On(LocatedFloat64),
	} {
		for _, n := range []int{max(8, f.Type().Size()), 48, 64, 4 << 10, 1 << 20, longest} {
			dst, left, right := buffers[0][:n], buffers[1][:n], buffers[2][:n]
			forEachInstructionSet(func(set string) {
				b.Run(fmt.Sprintf("%v/%v/%d/%s", f.Op(), f.Type(), n, set), func(b *testing.B) {
					b.SetBytes(int64(n))
					// b.Loop would keep Reduce from being inlined.
					for range b.N {
						Reduce(f, dst, left, right)
					}
				})
			})
		}
	}
}
