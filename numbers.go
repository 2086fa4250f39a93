package weft

import (
	"fmt"
	"math"
	"math/big"
	"reflect"
	"strings"

	"github.com/x448/float16"

	"github.com/weft/weft/internal/arith"
	"github.com/weft/weft/internal/arith/x87"
)

// Number is the types that reductions and atomics take. Types defined on uint8
// and uint16 are left out, so that a small float from another package is never
// summed as an integer. [Float16], [BFloat16] and [Located] are for reductions only.
type Number interface {
	~int8 | ~int16 | ~int32 | ~int64 | ~int | Int128 |
		uint8 | uint16 | ~uint32 | ~uint64 | ~uint | Uint128 |
		~float32 | ~float64 | Float80 | Float16 | BFloat16 |
		~complex64 | ~complex128 | Complex80 |
		Located[int32] | Located[int64] | Located[int] | Located[uint32] | Located[uint64] | Located[uint] |
		Located[float32] | Located[float64]
}

var arithTypes = [32]arith.Type{
	reflect.Int8: arith.Int8, reflect.Int16: arith.Int16, reflect.Int32: arith.Int32, reflect.Int64: arith.Int64,
	reflect.Int: arith.Int64, reflect.Uint: arith.Uint64, reflect.Uintptr: arith.Uint64,
	reflect.Uint8: arith.Uint8, reflect.Uint16: arith.Uint16, reflect.Uint32: arith.Uint32, reflect.Uint64: arith.Uint64,
	reflect.Float32: arith.Float32, reflect.Float64: arith.Float64,
	reflect.Complex64: arith.Complex64, reflect.Complex128: arith.Complex128,
}

func getArithType[T any]() arith.Type {
	if size := sizeOf[T](); size == 2 || size > 8 {
		switch any((*T)(nil)).(type) {
		case *Float16:
			return arith.Float16
		case *BFloat16:
			return arith.BFloat16
		case *Int128:
			return arith.Int128
		case *Uint128:
			return arith.Uint128
		case *Float80:
			return arith.Float80
		case *Complex80:
			return arith.Complex80
		case *Located[int32]:
			return arith.LocatedInt32
		case *Located[int64], *Located[int]:
			return arith.LocatedInt64
		case *Located[uint32]:
			return arith.LocatedUint32
		case *Located[uint64], *Located[uint]:
			return arith.LocatedUint64
		case *Located[float32]:
			return arith.LocatedFloat32
		case *Located[float64]:
			return arith.LocatedFloat64
		}
	}
	return arithTypes[kindOf[T]()]
}

// A Located is a value and where it came from, such as a rank or an index in a distributed array. Reducing it with [Min]
// or [Max] finds the extreme value and its Index. Among equal values the least Index wins, and a NaN beats any number.
type Located[T int32 | int64 | int | uint32 | uint64 | uint | float32 | float64] struct {
	Value T
	Index int
}

// A Float16 is the bits of an IEEE 754 half-precision float. Go's operators and
// conversions see an integer, so use [Float16Of] and the method Float32. Each step
// of a reduction rounds to nearest even.
type Float16 = float16.Float16

// Float16Of returns the Float16 nearest to x, or an infinity if x is too large.
func Float16Of(x float32) Float16 { return float16.Fromfloat32(x) }

// A BFloat16 is the upper 16 bits of a float32. Go's operators and conversions see
// an integer, so use [BFloat16Of] and [BFloat16.Float32]. Each step of a reduction
// rounds to nearest even.
type BFloat16 uint16

// BFloat16Of returns the BFloat16 nearest to x, or an infinity if x is too large.
func BFloat16Of(x float32) BFloat16 { return BFloat16(arith.NarrowBFloat16(x)) }

// Float32 returns x exactly.
func (x BFloat16) Float32() float32 { return arith.WidenBFloat16(uint16(x)) }

// String returns x as its float32 prints.
func (x BFloat16) String() string { return fmt.Sprint(x.Float32()) }

// An Int128 is the signed integer Hi × 2⁶⁴ + Lo. Its 16 bytes are those of C's __int128.
type Int128 struct {
	Lo uint64
	Hi int64
}

// Int128Of returns x as an Int128.
func Int128Of(x int64) Int128 { return Int128{uint64(x), x >> 63} }

// Big returns x as a new [big.Int].
func (x Int128) Big() *big.Int { return joinHalves(big.NewInt(x.Hi), x.Lo) }

// String returns x in decimal.
func (x Int128) String() string { return x.Big().String() }

// A Uint128 is the unsigned integer Hi × 2⁶⁴ + Lo. Its 16 bytes are those of C's unsigned __int128.
type Uint128 struct{ Lo, Hi uint64 }

// Uint128Of returns x as a Uint128.
func Uint128Of(x uint64) Uint128 { return Uint128{Lo: x} }

// Big returns x as a new [big.Int].
func (x Uint128) Big() *big.Int { return joinHalves(new(big.Int).SetUint64(x.Hi), x.Lo) }

// String returns x in decimal.
func (x Uint128) String() string { return x.Big().String() }

func joinHalves(hi *big.Int, lo uint64) *big.Int {
	return hi.Add(hi.Lsh(hi, 64), new(big.Int).SetUint64(lo))
}

// A Float80 is an x87 extended-precision float. Its 16 bytes are those of C's long double on x86-64,
// and operators give what that hardware does, on every platform: they round to nearest even, and treat
// invalid encodings as NaN. They ignore the last 6 bytes and store zeros there. The zero value is 0.
//
// Go's == compares encodings, unlike the operators, which compare values.
type Float80 struct {
	// Significand has the integer bit as its highest.
	Significand uint64
	// SignExponent is the sign bit above 15 bits of exponent, biased by 16383.
	SignExponent uint16
	_            [3]uint16
}

// Float80Of returns x as a Float80, exactly, except that a NaN loses its sign and payload.
func Float80Of(x float64) Float80 {
	var f x87.Float
	switch {
	case math.IsNaN(x):
		f = x87.NaN()
	case math.IsInf(x, 0):
		f = f.Inf()
	case x != 0:
		fraction, exponent := math.Frexp(math.Abs(x))
		f = x87.Float{Significand: uint64(math.Ldexp(fraction, 64)), Top: uint64(exponent - 1 + x87.Bias)}
	}
	if math.Signbit(x) && !math.IsNaN(x) {
		f = f.Neg()
	}
	return Float80{Significand: f.Significand, SignExponent: uint16(f.Top)}
}

// Big returns x exactly, as a new [big.Float] with 64 bits of precision, or nil if x is NaN.
func (x Float80) Big() *big.Float {
	f := x87.Float{Significand: x.Significand, Top: uint64(x.SignExponent)}
	value := new(big.Float).SetUint64(x.Significand)
	switch {
	case f.IsNaN():
		return nil
	case f.IsInf():
		value.SetInf(false)
	default:
		value.SetMantExp(value, f.Scale())
	}
	if x.SignExponent&x87.SignBit != 0 {
		value.Neg(value)
	}
	return value
}

// Float64 returns the float64 nearest to x, or an infinity if x is too large.
func (x Float80) Float64() float64 {
	value := x.Big()
	if value == nil {
		return math.NaN()
	}
	nearest, _ := value.Float64()
	return nearest
}

// String returns x in the format %.21g, which distinguishes any two values.
func (x Float80) String() string {
	if value := x.Big(); value != nil {
		return value.Text('g', 21)
	}
	return "NaN"
}

// A Complex80 is a complex number of two [Float80]. Its 32 bytes are those of
// C's long double complex on x86-64.
type Complex80 struct{ Real, Imag Float80 }

// Complex80Of returns z as a Complex80, each part as by [Float80Of].
func Complex80Of(z complex128) Complex80 { return Complex80{Float80Of(real(z)), Float80Of(imag(z))} }

// Complex128 returns z with each part rounded as by [Float80.Float64].
func (z Complex80) Complex128() complex128 { return complex(z.Real.Float64(), z.Imag.Float64()) }

// String returns z in the form (1.5-2i).
func (z Complex80) String() string {
	imaginary := z.Imag.String()
	if !strings.ContainsAny(imaginary[:1], "+-") {
		imaginary = "+" + imaginary
	}
	return "(" + z.Real.String() + imaginary + "i)"
}
