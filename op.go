package weft

import (
	"errors"
	"fmt"
	"math"

	"github.com/weft/weft/internal/arith"
)

// An Op combines two values: a target, or the lower ranks' value, with an operand. If it does not
// apply to a type or a call, the error wraps [errors.ErrUnsupported].
//
// Results are those of C on x86-64, on every platform. Floats compare by value:
// the two zeros are equal, and a NaN is neither equal to, less nor greater than
// anything. Complex numbers have no order.
type Op uint8

// The operators.
const (
	// Sum and Prod wrap around on integers. A complex product recovers infinities
	// as C does and Go does not. A NaN that either gives is the positive quiet one
	// with no payload.
	Sum  = Op(arith.Sum)
	Prod = Op(arith.Prod)
	// In a reduction, Min and Max are Go's min and max: a NaN on any rank gives NaN, and -0
	// is below +0. An atomic keeps the target unless the operand is less, or greater.
	Min = Op(arith.Min)
	Max = Op(arith.Max)
	// And, Or and Xor work on the bits of integers.
	And = Op(arith.And)
	Or  = Op(arith.Or)
	Xor = Op(arith.Xor)
	// The logical operators treat any nonzero value as true, and give 1 or 0.
	LogicalAnd = Op(arith.LogicalAnd)
	LogicalOr  = Op(arith.LogicalOr)
	LogicalXor = Op(arith.LogicalXor)
	// Read keeps the target and Write replaces it. They are for atomics only.
	Read  = Op(arith.Read)
	Write = Op(arith.Write)
)

// The operators of the class [Comparing]. Each replaces the target with the
// operand if its condition holds, with the compare operand on the left.
const (
	SwapIfEqual        = Op(arith.SwapIfEqual)        // compare == target
	SwapIfNotEqual     = Op(arith.SwapIfNotEqual)     // compare != target
	SwapIfLessEqual    = Op(arith.SwapIfLessEqual)    // compare <= target
	SwapIfLess         = Op(arith.SwapIfLess)         // compare < target
	SwapIfGreaterEqual = Op(arith.SwapIfGreaterEqual) // compare >= target
	SwapIfGreater      = Op(arith.SwapIfGreater)      // compare > target
	// SwapMasked replaces just those bits of an integer that are set in the compare operand.
	SwapMasked = Op(arith.SwapMasked)
)

// String returns the operator's name.
func (op Op) String() string { return arith.Op(op).String() }

// An AtomicClass is a kind of atomic call, with its own set of operators.
type AtomicClass uint8

// The classes.
const (
	// Updating calls return no value. They take Sum to LogicalXor, and Write.
	Updating = AtomicClass(arith.Updating)
	// Fetching calls return the old values. They take Read as well.
	Fetching = AtomicClass(arith.Fetching)
	// Comparing calls have compare operands, and return the old values. They take the Swap operators.
	Comparing = AtomicClass(arith.Comparing)
)

// String returns the class's name.
func (c AtomicClass) String() string { return arith.Class(c).String() }

// AtomicLimit returns the maximum number of elements of type T that one atomic call of the class takes with op,
// or 0 if op does not apply to the class or the type. The answer is the same on every transport and platform.
func AtomicLimit[T Number](class AtomicClass, op Op) int {
	if !getFunction[T](op).In(arith.Class(class)) {
		return 0
	}
	return math.MaxInt / sizeOf[T]()
}

func getFunction[T Number](op Op) arith.Function { return arith.Op(op).On(getArithType[T]()) }

func newUnsupportedError(f arith.Function) error {
	return fmt.Errorf("%v: %w", f, errors.ErrUnsupported)
}
