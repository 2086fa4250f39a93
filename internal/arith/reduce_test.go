package arith

import (
	"bytes"
	"encoding/binary"
	"math"
	"math/rand/v2"
	"slices"
	"sort"
	"testing"

	"github.com/weft/weft/internal/arith/x87"
	"github.com/weft/weft/internal/raw"
)

// listReductions tries every value that the network could deliver.
func listReductions() (valid []Function) {
	for f := range math.MaxUint16 + 1 {
		if Function(f).Reduces() {
			valid = append(valid, Function(f))
		}
	}
	return valid
}

func TestReductionsAreCounted(t *testing.T) {
	const integers, floats, complexes, locateds = 10, 5, 3, 6
	if got, expected := len(listReductions()), integers*10+floats*7+complexes*5+locateds*2; got != expected {
		t.Errorf("there are %d reductions, not %d", got, expected)
	}
}

var locatedValues = map[Type]Type{
	LocatedInt32: Int32, LocatedInt64: Int64, LocatedUint32: Uint32, LocatedUint64: Uint64,
	LocatedFloat32: Float32, LocatedFloat64: Float64,
}

// newValuePools has edge and random values of every type.
func newValuePools(t *testing.T) (pools [typeEnd][][]byte) {
	r, random := readReference(t), rand.New(rand.NewPCG(1, 2))
	for typ := Int8; typ < atomicEnd; typ++ {
		pools[typ] = r.pools[typ.String()]
	}
	for _, typ := range []Type{Float16, BFloat16} {
		format := halfFormats[typ]
		one, inf := format.bias()<<format.fractionBits, format.inf()
		halfUlp := one - (format.fractionBits+1)<<format.fractionBits
		values := []int{0, 1, 2, 3, 1<<format.fractionBits - 1, 1 << format.fractionBits, halfUlp, halfUlp + 1,
			one - 1<<format.fractionBits, one - 1, one, one + 1, inf - 1, inf, inf + 1, format.nan(), 0x7fff}
		for range 40 {
			values = append(values, random.IntN(inf))
		}
		for _, value := range values {
			pools[typ] = append(pools[typ], []byte{byte(value), byte(value >> 8)}, []byte{byte(value), byte(value>>8) | 0x80})
		}
	}
	for typ, of := range locatedValues {
		for _, value := range pools[of][:14] {
			for _, index := range []int64{-1 << 40, 0, 1} {
				padded := append(bytes.Clone(value), "junk"...)[:8]
				pools[typ] = append(pools[typ], binary.LittleEndian.AppendUint64(padded, uint64(index)))
			}
		}
	}
	return pools
}

// newPairCases returns the scalar loop's result for each pair of values.
func newPairCases(f Function, pool [][]byte) cases {
	all, result := cases{f: f}, make([]byte, f.Type().Size())
	for _, left := range pool {
		for _, right := range pool {
			reducers[f.Type()](f.Op(), vectors{&result[0], &left[0], &right[0], len(result)})
			all.target, all.operand, all.expected = append(all.target, left...), append(all.operand, right...),
				append(all.expected, result...)
		}
	}
	return all
}

func reduceOne[T any](f Function, left, right []byte) T {
	result := make([]byte, len(left))
	Reduce(f, result, left, right)
	return raw.Elements[T](result)[0]
}

// halfFormat is a 16-bit float implemented from its definition.
type halfFormat struct{ fractionBits int }

var halfFormats = map[Type]halfFormat{Float16: {10}, BFloat16: {7}}

func (h halfFormat) inf() int  { return 1<<15 - 1<<h.fractionBits }
func (h halfFormat) nan() int  { return h.inf() | 1<<(h.fractionBits-1) }
func (h halfFormat) bias() int { return h.inf() >> h.fractionBits / 2 }

// magnitude takes infinity for the power of two that would come next.
func (h halfFormat) magnitude(bits int) float64 {
	exponent := max(bits>>h.fractionBits, 1)
	return math.Ldexp(float64(bits-(exponent-1)<<h.fractionBits), exponent-h.bias()-h.fractionBits)
}

func (h halfFormat) value(b []byte) float64 {
	bits := int(binary.LittleEndian.Uint16(b)) & 0x7fff
	x := choose(bits < h.inf(), h.magnitude(bits), choose(bits == h.inf(), math.Inf(1), math.NaN()))
	return choose(b[1] >= 0x80, -x, x)
}

func (h halfFormat) roundToNearest(x float64) uint16 {
	if math.IsNaN(x) {
		return uint16(h.nan())
	}
	bits := sort.Search(h.inf(), func(bits int) bool {
		middle := (h.magnitude(bits) + h.magnitude(bits+1)) / 2
		return math.Abs(x) < middle || math.Abs(x) == middle && bits%2 == 0
	})
	return uint16(bits) | choose[uint16](math.Signbit(x), 0x8000, 0)
}

// onFloat64 is each operator on floats, written independently of the code under test.
var onFloat64 = map[Op]func(x, y float64) float64{
	Sum:        func(x, y float64) float64 { return x + y },
	Prod:       func(x, y float64) float64 { return x * y },
	Min:        func(x, y float64) float64 { return choose(x != x || y != y, math.NaN(), math.Min(x, y)) },
	Max:        func(x, y float64) float64 { return choose(x != x || y != y, math.NaN(), math.Max(x, y)) },
	LogicalAnd: func(x, y float64) float64 { return choose(x != 0 && y != 0, 1., 0) },
	LogicalOr:  func(x, y float64) float64 { return choose(x != 0 || y != 0, 1., 0) },
	LogicalXor: func(x, y float64) float64 { return choose((x != 0) != (y != 0), 1., 0) },
}

func TestHalfFloatsRoundCorrectly(t *testing.T) {
	pools := newValuePools(t)
	for typ, format := range halfFormats {
		for op, exact := range onFloat64 {
			for _, x := range pools[typ] {
				for _, y := range pools[typ] {
					if got, expected := reduceOne[uint16](op.On(typ), x, y),
						format.roundToNearest(exact(format.value(x), format.value(y))); got != expected {
						t.Fatalf("%v of %x and %x is %#x, not %#x", op.On(typ), x, y, got, expected)
					}
				}
			}
		}
	}
}

func checkMinMaxAgainstMath[F float](t *testing.T, f Function, pool [][]byte, nan uint64) {
	for _, x := range pool {
		for _, y := range pool {
			expected := F(onFloat64[f.Op()](float64(raw.Elements[F](x)[0]), float64(raw.Elements[F](y)[0])))
			if got := reduceOne[F](f, x, y); Bits(got) != choose(expected != expected, nan, Bits(expected)) {
				t.Fatalf("%v of %x and %x is %#x, not %v", f, x, y, Bits(got), expected)
			}
		}
	}
}

func TestFloatMinMax(t *testing.T) {
	pools := newValuePools(t)
	for _, op := range []Op{Min, Max} {
		checkMinMaxAgainstMath[float32](t, op.On(Float32), pools[Float32], 0x7fc<<20)
		checkMinMaxAgainstMath[float64](t, op.On(Float64), pools[Float64], 0x7ff8<<48)

		// Float80 is what C gives, but for NaNs and pairs of zeros.
		all := newCases(combination{Updating, op.On(Float80)}, pools[Float80])
		expectedValues, rights := raw.Elements[x87.Float](all.expected), raw.Elements[x87.Float](all.operand)
		for i, x := range raw.Elements[x87.Float](all.target) {
			if y := rights[i]; x.IsNaN() || y.IsNaN() {
				expectedValues[i] = x87.NaN()
			} else if x.Significand|y.Significand == 0 && x.Unpadded() != y.Unpadded() {
				expectedValues[i] = choose(op == Min, x87.Float{}.Neg(), x87.Float{})
			}
		}
		all.checkReduceAliasing(t, "scalar", 0, len(all.expected))
	}
}

// checkLocatedAssociative checks the reduction of three values, grouped either way, against the first of them when sorted.
func checkLocatedAssociative[T integer | float](t *testing.T, f Function, pool [][]byte) {
	order := func(a, b []byte) int {
		x, y := raw.Elements[located[T]](a)[0], raw.Elements[located[T]](b)[0]
		switch xNaN, yNaN := x.value != x.value, y.value != y.value; {
		case xNaN != yNaN:
			return choose(xNaN, -1, 1)
		case xNaN || x.value == y.value:
			return int(x.index - y.index)
		}
		return choose((x.value < y.value) == (f.Op() == Min), -1, 1)
	}
	random := rand.New(rand.NewPCG(3, 4))
	for range 5000 {
		three := [][]byte{pool[random.IntN(len(pool))], pool[random.IntN(len(pool))], pool[random.IntN(len(pool))]}
		best := raw.Elements[located[T]](slices.MinFunc(three, order))[0]
		expected := located[uint64]{Bits(best.value), best.index}
		left, right := reduceOne[[16]byte](f, three[0], three[1]), reduceOne[[16]byte](f, three[1], three[2])
		if a, b := reduceOne[located[uint64]](f, left[:], three[2]),
			reduceOne[located[uint64]](f, three[0], right[:]); a != expected || b != expected {
			t.Fatalf("%v of %x is %x or %x, not %x", f, three, a, b, expected)
		}
	}
}

func TestLocatedMinMax(t *testing.T) {
	pools := newValuePools(t)
	for typ, check := range map[Type]func(*testing.T, Function, [][]byte){
		LocatedInt32: checkLocatedAssociative[int32], LocatedInt64: checkLocatedAssociative[int64],
		LocatedUint32: checkLocatedAssociative[uint32], LocatedUint64: checkLocatedAssociative[uint64],
		LocatedFloat32: checkLocatedAssociative[float32], LocatedFloat64: checkLocatedAssociative[float64],
	} {
		check(t, Min.On(typ), pools[typ])
		check(t, Max.On(typ), pools[typ])
	}
}
