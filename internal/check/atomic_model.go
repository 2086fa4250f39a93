package check

import (
	"context"
	"math/big"
	"math/rand/v2"
	"time"

	"github.com/weft/weft"
)

// The reference model uses integers so small that every type represents them, and their sums and
// products, exactly. So complex128 serves as the model of every type.

// An operator computes a target's new value.
type operator struct {
	name           string
	op             weft.Op
	requiredTraits traits
	apply          func(target, operand, compare complex128) complex128
}

// traits are the properties of an element type.
type traits uint8

const (
	ordered traits = 1 << iota
	integral
	signed
)

var operators = []operator{
	{"min", weft.Min, ordered, onIntegers(func(t, o, _ int) int { return min(t, o) })},
	{"max", weft.Max, ordered, onIntegers(func(t, o, _ int) int { return max(t, o) })},
	{"sum", weft.Sum, 0, func(t, o, _ complex128) complex128 { return t + o }},
	{"prod", weft.Prod, 0, func(t, o, _ complex128) complex128 { return t * o }},
	{"lor", weft.LogicalOr, 0, onBooleans(func(t, o bool) bool { return t || o })},
	{"land", weft.LogicalAnd, 0, onBooleans(func(t, o bool) bool { return t && o })},
	{"bor", weft.Or, integral, onIntegers(func(t, o, _ int) int { return t | o })},
	{"band", weft.And, integral, onIntegers(func(t, o, _ int) int { return t & o })},
	{"lxor", weft.LogicalXor, 0, onBooleans(func(t, o bool) bool { return t != o })},
	{"bxor", weft.Xor, integral, onIntegers(func(t, o, _ int) int { return t ^ o })},
	{"read", weft.Read, 0, func(t, _, _ complex128) complex128 { return t }},
	{"write", weft.Write, 0, func(_, o, _ complex128) complex128 { return o }},
	{"cswap", weft.SwapIfEqual, 0, swapIf(func(c, t complex128) bool { return c == t })},
	{"cswap_ne", weft.SwapIfNotEqual, 0, swapIf(func(c, t complex128) bool { return c != t })},
	{"cswap_le", weft.SwapIfLessEqual, ordered, swapIf(func(c, t complex128) bool { return real(c) <= real(t) })},
	{"cswap_lt", weft.SwapIfLess, ordered, swapIf(func(c, t complex128) bool { return real(c) < real(t) })},
	{"cswap_ge", weft.SwapIfGreaterEqual, ordered, swapIf(func(c, t complex128) bool { return real(c) >= real(t) })},
	{"cswap_gt", weft.SwapIfGreater, ordered, swapIf(func(c, t complex128) bool { return real(c) > real(t) })},
	{"mswap", weft.SwapMasked, integral, onIntegers(func(t, o, mask int) int { return o&mask | t&^mask })},
}

func onIntegers(f func(target, operand, compare int) int) func(t, o, c complex128) complex128 {
	return func(t, o, c complex128) complex128 {
		return complex(float64(f(int(real(t)), int(real(o)), int(real(c)))), 0)
	}
}

func onBooleans(f func(target, operand bool) bool) func(t, o, c complex128) complex128 {
	return func(t, o, _ complex128) complex128 {
		if f(t != 0, o != 0) {
			return 1
		}
		return 0
	}
}

func swapIf(condition func(compare, target complex128) bool) func(t, o, c complex128) complex128 {
	return func(t, o, c complex128) complex128 {
		if condition(c, t) {
			return o
		}
		return t
	}
}

// supports reports whether the operator is defined for an atomic class and a type.
func (o operator) supports(class weft.AtomicClass, flags traits) bool {
	compares := o.op >= weft.SwapIfEqual
	return flags&o.requiredTraits == o.requiredTraits && compares == (class == weft.Comparing) &&
		(o.op != weft.Read || class == weft.Fetching)
}

// randomValue returns a random value of the model, biased toward zero.
func (flags traits) randomValue(random *rand.Rand) complex128 {
	part := func() float64 {
		if flags&signed != 0 {
			return float64(random.IntN(23) - 11)
		}
		return float64(random.IntN(16))
	}
	switch {
	case random.IntN(5) == 0:
		return 0
	case flags&ordered == 0:
		return complex(part(), part())
	}
	return complex(part(), 0)
}

// An elementType is a numberType with its type parameter erased.
type elementType struct {
	name string
	traits
	runAtomics func(context.Context, atomicTest) (limit int, elapsed time.Duration, err error)
}

func (n numberType[T]) withName(name string) elementType {
	return elementType{name, n.traits, n.runAtomics}
}

var elementTypes = []elementType{
	realType[int8](integral | signed).withName("int8"),
	realType[uint8](integral).withName("uint8"),
	realType[int16](integral | signed).withName("int16"),
	realType[uint16](integral).withName("uint16"),
	realType[int32](integral | signed).withName("int32"),
	realType[uint32](integral).withName("uint32"),
	realType[int64](integral | signed).withName("int64"),
	realType[uint64](integral).withName("uint64"),
	wideIntegerType(signed, func(x float64) weft.Int128 { return weft.Int128Of(int64(x)) }, weft.Int128.Big).withName("int128"),
	wideIntegerType(0, func(x float64) weft.Uint128 { return weft.Uint128Of(uint64(x)) }, weft.Uint128.Big).withName("uint128"),
	realType[float32](signed).withName("float"),
	realType[float64](signed).withName("double"),
	complexType[complex64]().withName("float_complex"),
	complexType[complex128]().withName("double_complex"),
	orderedType(signed, weft.Float80Of, weft.Float80.Float64).withName("long_double"),
	numberType[weft.Complex80]{signed, weft.Complex80Of, weft.Complex80.Complex128}.withName("long_double_complex"),
}

// A numberType converts between T and the model.
type numberType[T weft.Number] struct {
	traits
	fromModel func(complex128) T
	toModel   func(T) complex128
}

func orderedType[T weft.Number](flags traits, of func(float64) T, value func(T) float64) numberType[T] {
	return numberType[T]{flags | ordered, func(z complex128) T { return of(real(z)) },
		func(x T) complex128 { return complex(value(x), 0) }}
}

func realType[T int8 | uint8 | int16 | uint16 | int32 | uint32 | int64 | uint64 | float32 | float64](flags traits) numberType[T] {
	return orderedType(flags, func(x float64) T { return T(x) }, func(x T) float64 { return float64(x) })
}

func wideIntegerType[T weft.Number](flags traits, of func(float64) T, exact func(T) *big.Int) numberType[T] {
	return orderedType(flags|integral, of, func(x T) float64 {
		nearest, _ := exact(x).Float64()
		return nearest
	})
}

func complexType[T complex64 | complex128]() numberType[T] {
	return numberType[T]{signed, func(z complex128) T { return T(z) }, func(z T) complex128 { return complex128(z) }}
}
