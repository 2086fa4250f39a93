package layout

import (
	"bytes"
	"math/rand/v2"
	"slices"
	"testing"

	"pgregory.net/rapid"
)

// A shape is a layout, the length of memory for it, and its model: the indexes that it selects.
type shape struct {
	layout  Layout
	length  int
	indexes []int
}

var units = rapid.SampledFrom([]int{1, 2, 3, 4, 8, 16, 17, 24, 300})

// drawCount favors numbers with many factors, which make many dimensions.
func drawCount(t *rapid.T) int {
	count := 1
	for _, factor := range rapid.SliceOfN(rapid.SampledFrom([]int{2, 3, 4, 5, 9, 37, 70, 131, 0}), 0, 5).Draw(t, "factors") {
		if count*factor <= 10000 {
			count *= factor
		}
	}
	return count
}

func drawFactor(t *rapid.T, n int) int {
	factors := []int{1}
	for f := 2; f <= n; f++ {
		if n%f == 0 {
			factors = append(factors, f)
		}
	}
	return rapid.SampledFrom(factors).Draw(t, "factor")
}

func drawRandom(t *rapid.T) *rand.Rand {
	return rand.New(rand.NewPCG(rapid.Uint64().Draw(t, "seed"), 0))
}

// drawShape selects count elements, some of them twice only if repeats is set.
func drawShape(t *rapid.T, count int, repeats bool) (s shape) {
	switch k := kind(rapid.IntRange(0, 4).Draw(t, "kind")); k {
	case whole:
		s.length = count
		s.add(0, count)
	case vector, indexed:
		s = drawList(t, k, count, repeats)
	default:
		s = drawStrided(t, count, repeats)
	}
	if measured, err := s.layout.Measure(s.length); measured != count || err != nil {
		t.Fatalf("Measure = %d, %v; expected %d", measured, err, count)
	}
	if count > 0 && s.layout.kind != whole {
		if _, err := s.layout.Measure(slices.Max(s.indexes)); err == nil {
			t.Fatal("Measure accepts memory that is an element short")
		}
	}
	return s
}

func (s *shape) add(index, n int) {
	for i := range n {
		s.indexes = append(s.indexes, index+i)
		s.length = max(s.length, index+i+1)
	}
}

func drawList(t *rapid.T, k kind, count int, repeats bool) (s shape) {
	random, blockLen := drawRandom(t), drawFactor(t, count)
	var spans []Span
	for position := 0; count > 0; {
		span := Span{position + random.IntN(3), blockLen}
		if k == vector {
			span.Len = min(count, random.IntN(blockLen+2))
		}
		if repeats && random.IntN(4) == 0 {
			span.Index = random.IntN(position + 1)
		}
		spans, position, count = append(spans, span), max(position, span.Index+span.Len), count-span.Len
	}
	random.Shuffle(len(spans), func(i, j int) { spans[i], spans[j] = spans[j], spans[i] })
	var starts []int
	for _, span := range spans {
		starts = append(starts, span.Index)
		s.add(span.Index, span.Len)
	}
	s.layout = Vector(spans)
	if k == indexed {
		s.layout = Indexed(blockLen, starts)
	}
	return s
}

// drawStrided pads, reflects and transposes an array.
func drawStrided(t *rapid.T, count int, repeats bool) (s shape) {
	var dims []Dim
	start, stride := rapid.IntRange(0, 3).Draw(t, "start"), rapid.IntRange(1, 2).Draw(t, "stride")
	for more := rapid.IntRange(0, 4).Draw(t, "dims"); more >= 0; more-- {
		d := Dim{count, stride}
		if more > 0 {
			d.Count = drawFactor(t, count)
			count /= d.Count
		}
		stride = stride*d.Count + rapid.IntRange(0, 1).Draw(t, "padding")
		if repeats && rapid.IntRange(0, 4).Draw(t, "overlap") == 4 {
			d.Stride /= 2
		}
		if rapid.IntRange(0, 3).Draw(t, "reflection") == 3 {
			start, d.Stride = start+(d.Count-1)*d.Stride, -d.Stride
		}
		dims = slices.Insert(dims, 0, d)
	}
	if rapid.Bool().Draw(t, "transposed") {
		dims = rapid.Permutation(dims).Draw(t, "order")
	}
	s.layout = Strided(start, dims)
	s.addStrided(start, dims)
	return s
}

func (s *shape) addStrided(index int, dims []Dim) {
	if len(dims) == 0 {
		s.add(index, 1)
		return
	}
	for i := range dims[0].Count {
		s.addStrided(index+i*dims[0].Stride, dims[1:])
	}
}

func (s *shape) newCursor(unit int) *Cursor {
	c := new(Cursor)
	c.Reset(&s.layout, s.length, unit)
	return c
}

func (s *shape) packByModel(memory []byte, unit int) (packed []byte) {
	for _, index := range s.indexes {
		packed = append(packed, memory[index*unit:][:unit]...)
	}
	return packed
}

func (s *shape) unpackByModel(memory, packed []byte, unit int) []byte {
	memory = slices.Clone(memory)
	for i, index := range s.indexes {
		copy(memory[index*unit:][:unit], packed[i*unit:])
	}
	return memory
}

// drawBytes returns random bytes at any alignment.
func drawBytes(t *rapid.T, size int) []byte {
	skew := rapid.IntRange(0, 7).Draw(t, "skew")
	b := make([]byte, skew+size)
	_, _ = rand.NewChaCha8([32]byte{rapid.Byte().Draw(t, "seed"), byte(size)}).Read(b)
	return b[skew:]
}

// TestFragmentsMatchModel moves a layout in fragments of any length, each either directly or by description.
func TestFragmentsMatchModel(t *testing.T) {
	var c Cursor
	rapid.Check(t, func(t *rapid.T) {
		dir, unit, count := direction(rapid.Bool().Draw(t, "pack")), units.Draw(t, "unit"), drawCount(t)
		s := drawShape(t, count, true)
		memory, packed := drawBytes(t, s.length*unit), drawBytes(t, count*unit)
		expectedMemory, expectedPacked := s.unpackByModel(memory, packed, unit), slices.Clone(packed)
		if dir == pack {
			expectedMemory, expectedPacked = slices.Clone(memory), s.packByModel(memory, unit)
		}
		random := drawRandom(t)
		c.Reset(&s.layout, s.length, unit)
		for rest := packed; len(rest) > 0 || c.Left() > 0; {
			if c.Left() != len(rest) {
				t.Fatalf("Left = %d, expected %d", c.Left(), len(rest))
			}
			size := random.IntN(1 << random.IntN(18))
			if random.IntN(2) == 0 {
				size = moveDescribed(t, &c, dir, rest, memory, maxHeader+1+size)
			} else if dir == pack {
				size = min(size, len(rest))
				c.Pack(rest[:size], memory)
			} else {
				size = min(size, len(rest))
				c.Unpack(memory, rest[:size])
			}
			rest = rest[size:]
		}
		if !bytes.Equal(memory, expectedMemory) || !bytes.Equal(packed, expectedPacked) {
			t.Fatal("the bytes differ from the model's")
		}
	})
}

func moveDescribed(t *rapid.T, c *Cursor, dir direction, packed, memory []byte, limit int) int {
	b, covered := c.Describe([]byte("header"), limit)
	description, kept := bytes.CutPrefix(b, []byte("header"))
	if !kept || covered == 0 || len(description)+covered > limit {
		t.Fatalf("with a limit of %d, %q covers %d", limit, b, covered)
	}
	if checked, ok := Check(description, len(memory)); !ok || checked != covered {
		t.Fatalf("Check = %d, %v; expected %d", checked, ok, covered)
	}
	if dir == pack {
		Gather(packed[:covered], memory, description)
	} else {
		Scatter(memory, description, packed[:covered])
	}
	return covered
}

func TestCopyMatchesModel(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		unit, count := units.Draw(t, "unit"), drawCount(t)
		to, from := drawShape(t, count, rapid.Bool().Draw(t, "repeats")), drawShape(t, count, true)
		dstMemory, srcMemory := drawBytes(t, to.length*unit), drawBytes(t, from.length*unit)
		expected := to.unpackByModel(dstMemory, from.packByModel(srcMemory, unit), unit)
		dst, src := to.newCursor(unit), from.newCursor(unit)
		if rapid.Bool().Draw(t, "begun") {
			head := make([]byte, rapid.IntRange(0, count*unit).Draw(t, "head"))
			src.Pack(head, srcMemory)
			dst.Unpack(dstMemory, head)
		}
		preparedMemory := slices.Clone(dstMemory)
		prepared := PrepareCopy(preparedMemory, new(*dst), srcMemory, new(*src))
		prepared.Run()
		if !bytes.Equal(preparedMemory, expected) {
			t.Fatal("the bytes of the prepared copy differ from the model's")
		}
		Copy(dstMemory, dst, srcMemory, src)
		if !bytes.Equal(dstMemory, expected) || dst.Left() != 0 || src.Left() != 0 {
			t.Fatalf("the bytes differ from the model's, or some of %d and %d are left", dst.Left(), src.Left())
		}
	})
}
