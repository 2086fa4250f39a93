package layout

import (
	"fmt"
	"math/rand/v2"
	"testing"
)

// These baselines are the loops that a user would write. They are not inlined, as in a real program.

//go:noinline
func moveStridedManually(dir direction, packed, memory []float64, stride int) {
	if dir == pack {
		for i := range packed {
			packed[i] = memory[i*stride]
		}
		return
	}
	for i, v := range packed {
		memory[i*stride] = v
	}
}

//go:noinline
func moveIndexedManually(dir direction, packed, memory []float64, indexes []int) {
	if dir == pack {
		for i, index := range indexes {
			packed[i] = memory[index]
		}
		return
	}
	for i, index := range indexes {
		memory[index] = packed[i]
	}
}

//go:noinline
func transposeManually(dst, src []float64, n int) {
	for i := range n {
		for j := range n {
			dst[i*n+j] = src[j*n+i]
		}
	}
}

func runPerElement(b *testing.B, name string, count int, body func()) {
	b.Run(name, func(b *testing.B) {
		body() // faults the pages in
		for b.Loop() {
			body()
		}
		b.ReportMetric(float64(b.Elapsed())/float64(b.N*count), "ns/element")
	})
}

const benchCount, benchStride = 1024, 3

func newRandomIndexes() []int {
	return rand.New(rand.NewPCG(1, 2)).Perm(benchCount * benchStride)[:benchCount]
}

func runMoveBenchmarks(b *testing.B, l Layout, baseline func(dir direction, packed, memory []float64)) {
	const length = benchCount * benchStride
	var c Cursor
	for i, dir := range []direction{pack, unpack} {
		name := []string{"pack", "unpack"}[i]
		floats, floatMemory := make([]float64, benchCount), make([]float64, length)
		runPerElement(b, name+"/manual", benchCount, func() { baseline(dir, floats, floatMemory) })
		for _, unit := range []int{1, 2, 4, 8, 16} {
			packed, memory := make([]byte, benchCount*unit), make([]byte, length*unit)
			runPerElement(b, fmt.Sprint(name, "/", unit), benchCount, func() {
				c.Reset(&l, length, unit)
				c.move(dir, packed, memory)
			})
		}
	}
}

func BenchmarkStrided(b *testing.B) {
	runMoveBenchmarks(b, Strided(0, []Dim{{benchCount, benchStride}}), func(dir direction, packed, memory []float64) {
		moveStridedManually(dir, packed, memory, benchStride)
	})
}

func BenchmarkIndexed(b *testing.B) {
	indexes := newRandomIndexes()
	runMoveBenchmarks(b, Indexed(1, indexes), func(dir direction, packed, memory []float64) {
		moveIndexedManually(dir, packed, memory, indexes)
	})
}

func BenchmarkTranspose(b *testing.B) {
	for _, n := range []int{64, 1000, 2048} {
		floats, floatsFrom := make([]float64, n*n), make([]float64, n*n)
		to, from := make([]byte, 8*n*n), make([]byte, 8*n*n)
		for i := range floatsFrom {
			floatsFrom[i], from[8*i] = 1, 1 // untouched pages would all be one page of zeros
		}
		runPerElement(b, fmt.Sprint(n, "/manual"), n*n, func() { transposeManually(floats, floatsFrom, n) })
		layouts := []Layout{{}, Strided(0, []Dim{{n, 1}, {n, n}})}
		var dst, src Cursor
		for i, name := range []string{"source", "destination"} {
			runPerElement(b, fmt.Sprint(n, "/", name), n*n, func() {
				dst.Reset(&layouts[i], n*n, 8)
				src.Reset(&layouts[1-i], n*n, 8)
				Copy(to, &dst, from, &src)
			})
		}
	}
}

// BenchmarkDescribed times what origin and target together spend on the target's layout.
func BenchmarkDescribed(b *testing.B) {
	var spans []Span
	for _, index := range newRandomIndexes() {
		spans = append(spans, Span{index, 1})
	}
	memory, data, buffer := make([]byte, 8*benchCount*benchStride), make([]byte, 8192), make([]byte, 0, 8192)
	var c Cursor
	for name, l := range map[string]Layout{
		"strided": Strided(0, []Dim{{benchCount, benchStride}}),
		"indexed": Indexed(1, newRandomIndexes()),
		"vector":  Vector(spans),
	} {
		runPerElement(b, name, benchCount, func() {
			for c.Reset(&l, len(memory)/8, 8); c.Left() > 0; {
				description, _ := c.Describe(buffer, len(data))
				covered, _ := Check(description, len(memory))
				Scatter(memory, description, data[:covered])
			}
		})
	}
}
