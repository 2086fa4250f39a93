package arith

import (
	"math"

	"github.com/x448/float16"
)

func reduce(f Function, v vectors) {
	switch {
	// The sum of one element is the most common reduction, and dispatching to its loop would double its time.
	case v.n == 8 && f == Sum.On(Float64):
		*firstElement[float64](v.dst) = canonicalizeNaN(*firstElement[float64](v.left) + *firstElement[float64](v.right))
	case v.n == 8 && f == Sum.On(Int64):
		*firstElement[int64](v.dst) = *firstElement[int64](v.left) + *firstElement[int64](v.right)
	case v.n >= minKernelSize && kernels[f.Type()][f.Op()] != nil:
		kernels[f.Type()][f.Op()].run(v)
	default:
		reducers[f.Type()](f.Op(), v)
	}
}

// reducers has the scalar loops.
var reducers = [typeEnd]func(op Op, v vectors){
	Int8:       reduceIntegers[int8],
	Int16:      reduceIntegers[int16],
	Int32:      reduceIntegers[int32],
	Int64:      reduceIntegers[int64],
	Uint8:      reduceIntegers[uint8],
	Uint16:     reduceIntegers[uint16],
	Uint32:     reduceIntegers[uint32],
	Uint64:     reduceIntegers[uint64],
	Float32:    reduceFloats[float32],
	Float64:    reduceFloats[float64],
	Complex64:  reduceComplex[float32],
	Int128:     newReducer(applyInt128[int64]),
	Uint128:    newReducer(applyInt128[uint64]),
	Float80:    newReducer(reduceFloat80),
	Complex128: reduceComplex[float64],
	Complex80:  newReducer(applyComplex80),

	Float16:        reduceFloat16,
	BFloat16:       reduceBFloat16,
	LocatedInt32:   reduceLocated[int32],
	LocatedInt64:   reduceLocated[int64],
	LocatedUint32:  reduceLocated[uint32],
	LocatedUint64:  reduceLocated[uint64],
	LocatedFloat32: reduceLocated[float32],
	LocatedFloat64: reduceLocated[float64],
}

func newReducer[T any](apply scalarFunc[T]) func(op Op, v vectors) {
	return func(op Op, v vectors) {
		var zero T
		results, lefts, rights := asSlices[T](v)
		for i := range results {
			results[i] = apply(op, lefts[i], rights[i], zero)
		}
	}
}

// The 16-bit floats are computed as float32. It has over twice their precision, so double rounding of a sum or product
// is still correct.

func reduceFloat16(op Op, v vectors) {
	dst, left, right := asSlices[float16.Float16](v)
	for i := range dst {
		x, y := left[i].Float32(), right[i].Float32()
		reduceFloats[float32](op, scalarVectors(&x, &y))
		dst[i] = float16.Fromfloat32(x)
	}
}

func reduceBFloat16(op Op, v vectors) {
	dst, left, right := asSlices[uint16](v)
	for i := range dst {
		x, y := WidenBFloat16(left[i]), WidenBFloat16(right[i])
		reduceFloats[float32](op, scalarVectors(&x, &y))
		dst[i] = NarrowBFloat16(x)
	}
}

// WidenBFloat16 returns the value of a bfloat16, which is the upper half of a float32.
func WidenBFloat16(bits uint16) float32 { return math.Float32frombits(uint32(bits) << 16) }

// NarrowBFloat16 rounds x to nearest even.
func NarrowBFloat16(x float32) uint16 {
	bits := math.Float32bits(canonicalizeNaN(x))
	return uint16((bits + 0x7fff + bits>>16&1) >> 16)
}

// located is a value, padded to 8 bytes, and its index, as in MPI_MINLOC and MPI_MAXLOC.
type located[T integer | float] struct {
	value T
	index int64
}

func reduceLocated[T integer | float](op Op, v vectors) {
	_, lefts, rights := asSlices[located[T]](v)
	// Results are stored as words, which clears the padding.
	results, _, _ := asSlices[located[uint64]](v)
	for i := range results {
		best, other := lefts[i], rights[i]
		if isMoreExtreme(op, other.value, best.value) || other.index < best.index && !isMoreExtreme(op, best.value, other.value) {
			best = other
		}
		results[i] = located[uint64]{Bits(best.value), best.index}
	}
}

// isMoreExtreme reports whether op prefers x to y. A NaN is preferred to any number.
func isMoreExtreme[T integer | float](op Op, x, y T) bool {
	return choose(op == Min, x < y, x > y) || x != x && y == y
}
