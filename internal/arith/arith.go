// Package arith applies every operator to every type, for reductions and
// atomics alike. The results are those of C on x86-64, on every platform.
//
// A NaN result of Sum or Prod is always the canonical NaN (positive, quiet, no payload), because CPUs differ in which
// they produce. Other atomics preserve a NaN's bits. Padding is ignored on input, and stored as zero.
//
// Reduce differs from the atomics only in Min and Max of floats. C's comparisons are not associative with NaNs: in a
// reduction tree, a NaN would discard other values and then be discarded itself. So Reduce returns the canonical NaN if
// either operand is NaN, and orders -0 below +0, as Go's min and max do.
package arith

import "fmt"

// Op is an operator. It combines a target, on the left, with an operand.
type Op uint8

// The operators. Those up to LogicalXor can reduce. Those from SwapIfEqual on
// take a compare operand, which is the left side of the comparison with the target.
const (
	Sum Op = iota + 1
	Prod
	Min
	Max
	And
	Or
	Xor
	LogicalAnd
	LogicalOr
	LogicalXor
	Read
	Write
	SwapIfEqual
	SwapIfNotEqual
	SwapIfLessEqual
	SwapIfLess
	SwapIfGreaterEqual
	SwapIfGreater
	SwapMasked
	opEnd
)

var opNames = [opEnd]string{
	Sum: "Sum", Prod: "Prod", Min: "Min", Max: "Max", And: "And", Or: "Or", Xor: "Xor",
	LogicalAnd: "LogicalAnd", LogicalOr: "LogicalOr", LogicalXor: "LogicalXor",
	Read: "Read", Write: "Write",
	SwapIfEqual: "SwapIfEqual", SwapIfNotEqual: "SwapIfNotEqual",
	SwapIfLessEqual: "SwapIfLessEqual", SwapIfLess: "SwapIfLess",
	SwapIfGreaterEqual: "SwapIfGreaterEqual", SwapIfGreater: "SwapIfGreater",
	SwapMasked: "SwapMasked",
}

func (op Op) String() string {
	if op == 0 || op >= opEnd {
		return fmt.Sprintf("Op(%d)", uint8(op))
	}
	return opNames[op]
}

// Type is an element type.
type Type uint8

// The types. Those from Int128 to Complex80 are Wide. Later ones only reduce.
const (
	Int8 Type = iota + 1
	Int16
	Int32
	Int64
	Uint8
	Uint16
	Uint32
	Uint64
	Float32
	Float64
	Complex64
	Int128
	Uint128
	Float80
	Complex128
	Complex80
	Float16
	BFloat16
	LocatedInt32
	LocatedInt64
	LocatedUint32
	LocatedUint64
	LocatedFloat32
	LocatedFloat64
	typeEnd

	atomicEnd = Complex80 + 1
)

// Sets of operators, one bit each.
const (
	complexOps = 1<<Sum | 1<<Prod | 1<<LogicalAnd | 1<<LogicalOr | 1<<LogicalXor | 1<<Read | 1<<Write | 1<<SwapIfEqual |
		1<<SwapIfNotEqual
	floatOps   = complexOps | 1<<Min | 1<<Max | 1<<SwapIfLessEqual | 1<<SwapIfLess | 1<<SwapIfGreaterEqual | 1<<SwapIfGreater
	integerOps = floatOps | 1<<And | 1<<Or | 1<<Xor | 1<<SwapMasked
	locatedOps = 1<<Min | 1<<Max

	reducingOps  = 1<<Read - 1<<Sum
	fetchingOps  = 1<<SwapIfEqual - 1<<Sum
	updatingOps  = fetchingOps &^ (1 << Read)
	comparingOps = 1<<opEnd - 1<<SwapIfEqual
)

var types = [typeEnd]struct {
	name string
	size int
	ops  uint32
}{
	Int8:       {"int8", 1, integerOps},
	Int16:      {"int16", 2, integerOps},
	Int32:      {"int32", 4, integerOps},
	Int64:      {"int64", 8, integerOps},
	Uint8:      {"uint8", 1, integerOps},
	Uint16:     {"uint16", 2, integerOps},
	Uint32:     {"uint32", 4, integerOps},
	Uint64:     {"uint64", 8, integerOps},
	Float32:    {"float32", 4, floatOps},
	Float64:    {"float64", 8, floatOps},
	Complex64:  {"complex64", 8, complexOps},
	Int128:     {"Int128", 16, integerOps},
	Uint128:    {"Uint128", 16, integerOps},
	Float80:    {"Float80", 16, floatOps},
	Complex128: {"complex128", 16, complexOps},
	Complex80:  {"Complex80", 32, complexOps},

	Float16:        {"Float16", 2, floatOps},
	BFloat16:       {"BFloat16", 2, floatOps},
	LocatedInt32:   {"Located[int32]", 16, locatedOps},
	LocatedInt64:   {"Located[int64]", 16, locatedOps},
	LocatedUint32:  {"Located[uint32]", 16, locatedOps},
	LocatedUint64:  {"Located[uint64]", 16, locatedOps},
	LocatedFloat32: {"Located[float32]", 16, locatedOps},
	LocatedFloat64: {"Located[float64]", 16, locatedOps},
}

func (t Type) String() string {
	if t == 0 || t >= typeEnd {
		return fmt.Sprintf("Type(%d)", uint8(t))
	}
	return types[t].name
}

// Size returns the bytes in an element of a valid type.
func (t Type) Size() int { return types[t].size }

// Wide reports whether a type of the atomics has more than 8 bytes, and so no CPU atomic.
func (t Type) Wide() bool { return t >= Int128 }

// Class is a kind of atomic call.
type Class uint8

// The classes. Updating returns nothing, Fetching returns the old values, and
// Comparing does so too and takes compare operands.
const (
	Updating Class = iota
	Fetching
	Comparing
	classEnd
)

var (
	classNames = [classEnd]string{Updating: "Updating", Fetching: "Fetching", Comparing: "Comparing"}
	classOps   = [classEnd]uint32{Updating: updatingOps, Fetching: fetchingOps, Comparing: comparingOps}
)

func (c Class) String() string {
	if c >= classEnd {
		return fmt.Sprintf("Class(%d)", uint8(c))
	}
	return classNames[c]
}

// Function is an operator on a type, small enough for a frame header. Its
// methods accept invalid values.
type Function uint16

// On returns op on elements of type t.
func (op Op) On(t Type) Function { return Function(op) | Function(t)<<8 }

// Op returns the operator.
func (f Function) Op() Op { return Op(f) }

// Type returns the type.
func (f Function) Type() Type { return Type(f >> 8) }

func (f Function) String() string { return fmt.Sprintf("%v on %v", f.Op(), f.Type()) }

// In reports whether the operator belongs to the class and is an atomic on the type.
func (f Function) In(class Class) bool {
	return class < classEnd && f.Type() < atomicEnd && (types[f.Type()].ops&classOps[class])>>f.Op()&1 != 0
}

// Reduces reports whether Reduce takes f.
func (f Function) Reduces() bool {
	return f.Type() < typeEnd && (types[f.Type()].ops&reducingOps)>>f.Op()&1 != 0
}
