package arith

import (
	"fmt"
	"math"
	"sync"
	"testing"
	"unsafe"

	"github.com/weft/weft/internal/raw"
)

type combination struct {
	class Class
	f     Function
}

func (c combination) String() string { return fmt.Sprint(c.class, " ", c.f.Op(), " ", c.f.Type()) }

// listCombinations tries every value that the network could deliver, and a class that does not exist.
func listCombinations() (valid []combination) {
	for class := range classEnd + 1 {
		for f := range math.MaxUint16 + 1 {
			if Function(f).In(class) {
				valid = append(valid, combination{class, Function(f)})
			}
		}
	}
	return valid
}

func TestCombinationsAreCounted(t *testing.T) {
	var counts [classEnd]int
	for _, c := range listCombinations() {
		counts[c.class]++
		if typ := c.f.Type(); typ.Wide() != (typ.Size() > 8) {
			t.Errorf("%v has %d bytes, and Wide is %t", typ, typ.Size(), typ.Wide())
		}
	}
	if expected := [...]int{Updating: 152, Fetching: 168, Comparing: 94}; counts != expected {
		t.Errorf("the classes have %v combinations, not %v", counts, expected)
	}
}

func TestArgumentsStayOnTheStack(t *testing.T) {
	all, reducing, heap := listCombinations(), listReductions(), make([]byte, 2*minKernelSize)
	allocations := testing.AllocsPerRun(1, func() {
		for _, c := range all {
			var operand, compare, old [32]byte
			// A NaN, to reach the slow paths.
			copy(operand[:], "\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff")
			Apply(c.f, heap[:32], operand[:], compare[:], old[:])
			if !c.f.Type().Wide() {
				Atomic(c.f, heap[:32], operand[:], compare[:], old[:])
			}
		}
		for _, f := range reducing {
			Reduce(f, heap[:32], heap[:32], heap[:32])
			Reduce(f, heap, heap, heap)
		}
	})
	if allocations != 0 {
		t.Errorf("%v allocations", allocations)
	}
}

func TestBitsOfWideValues(t *testing.T) {
	if bits, value := Bits(1+2i), FromBits[complex128](1); bits != 0 || value != 0 {
		t.Errorf("got %#x and %v", bits, value)
	}
}

// checkContendedAtomics has two goroutines increment each element of an 8-byte word, one by Sum and one by SwapIfEqual,
// while a third applies operators that must change nothing.
func checkContendedAtomics[T integer | float](t *testing.T, typ Type) {
	const rounds = 5003
	memory, size := make([]byte, 8), typ.Size()
	one := []byte(unsafe.String((*byte)(unsafe.Pointer(new(T(1)))), size))
	var group sync.WaitGroup
	for offset := 0; offset < len(memory); offset += size {
		element := memory[offset : offset+size]
		apply := func(op Op, operand uint64, compare T) T {
			return FromBits[T](AtomicOne(op.On(typ), unsafe.Pointer(&element[0]), operand, Bits(compare)))
		}
		group.Go(func() {
			for range rounds + offset {
				Atomic(Sum.On(typ), element, one, nil, nil)
			}
		})
		group.Go(func() {
			var seen T
			for done := 0; done < rounds; {
				old := apply(SwapIfEqual, Bits(seen+1), seen)
				done, seen = done+choose(old == seen, 1, 0), old
			}
		})
		group.Go(func() {
			for range rounds {
				apply(Prod, Bits(T(1)), 0)
				if And.On(typ).In(Updating) {
					apply(And, math.MaxUint64>>(64-8*size), 0)
					apply(Or, 0, 0)
					apply(Xor, 0, 0)
				}
			}
		})
	}
	group.Wait()
	for i, got := range raw.Elements[T](memory) {
		if expected := T(2*rounds + i*size); got != expected {
			t.Errorf("%v %d is %v, not %v", typ, i, got, expected)
		}
	}
}

func TestContendedNeighbors(t *testing.T) {
	checkContendedAtomics[int8](t, Int8)
	checkContendedAtomics[uint8](t, Uint8)
	checkContendedAtomics[int16](t, Int16)
	checkContendedAtomics[uint16](t, Uint16)
	checkContendedAtomics[int32](t, Int32)
	checkContendedAtomics[float32](t, Float32)
	checkContendedAtomics[uint64](t, Uint64)
	checkContendedAtomics[float64](t, Float64)
}

// Under the race detector, this fails if an atomic touches the plain neighbor.
func TestFourBytesTouchNoNeighbor(t *testing.T) {
	memory := make([]uint32, 2)
	var group sync.WaitGroup
	group.Go(func() { memory[1] = 7 })
	for _, c := range listCombinations() {
		if c.f.Type().Size() == 4 {
			AtomicOne(c.f, unsafe.Pointer(&memory[0]), 3, 3)
		}
	}
	group.Wait()
	if memory[1] != 7 {
		t.Errorf("the neighbor is %d", memory[1])
	}
}
