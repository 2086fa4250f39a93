package arith

import (
	"math/bits"

	"github.com/weft/weft/internal/arith/x87"
)

// composite is a type that the CPU does not compute with directly. Its zero value is 0.
type composite[T any] interface {
	Add(T) T
	Mul(T) T
	Equal(T) bool
	Less(T) bool
	// One returns 1, whatever the receiver.
	One() T
}

// applyComposite implements every operator except Read and the bitwise ones.
func applyComposite[T composite[T]](op Op, target, operand, compare T) T {
	var zero T
	switch op {
	case Sum:
		return target.Add(operand)
	case Prod:
		return target.Mul(operand)
	case Min:
		return choose(operand.Less(target), operand, target)
	case Max:
		return choose(target.Less(operand), operand, target)
	case LogicalAnd, LogicalOr, LogicalXor:
		truth := applyInteger(op, choose[uint8](target.Equal(zero), 0, 1), choose[uint8](operand.Equal(zero), 0, 1), 0)
		return choose(truth != 0, zero.One(), zero)
	case Write:
		return operand
	}
	return choose(op.shouldSwap(compare.Less(target), compare.Equal(target), target.Less(compare)), operand, target)
}

func applyFloat80(op Op, target, operand, compare x87.Float) x87.Float {
	return applyComposite(op, target, operand, compare).Unpadded()
}

func reduceFloat80(op Op, left, right, zero x87.Float) x87.Float {
	if op == Min || op == Max {
		if left.IsNaN() || right.IsNaN() {
			return x87.NaN()
		}
		if left.Equal(zero) && right.Equal(zero) {
			return x87.Float{Top: choose(op == Min, left.Top|right.Top, left.Top&right.Top)}.Unpadded()
		}
	}
	return applyFloat80(op, left, right, zero)
}

// integer128 is signed if its high half is.
type integer128[H int64 | uint64] struct {
	low  uint64
	high H
}

func (x integer128[H]) Add(y integer128[H]) integer128[H] {
	low, carry := bits.Add64(x.low, y.low, 0)
	return integer128[H]{low, x.high + y.high + H(carry)}
}

func (x integer128[H]) Mul(y integer128[H]) integer128[H] {
	carry, low := bits.Mul64(x.low, y.low)
	return integer128[H]{low, x.high*H(y.low) + H(x.low)*y.high + H(carry)}
}

func (x integer128[H]) Equal(y integer128[H]) bool { return x == y }

func (x integer128[H]) Less(y integer128[H]) bool {
	return x.high < y.high || x.high == y.high && x.low < y.low
}

func (integer128[H]) One() integer128[H] { return integer128[H]{low: 1} }

func applyInt128[H int64 | uint64](op Op, target, operand, compare integer128[H]) integer128[H] {
	switch op {
	case And, Or, Xor, SwapMasked:
		return integer128[H]{applyInteger(op, target.low, operand.low, compare.low),
			applyInteger(op, target.high, operand.high, compare.high)}
	}
	return applyComposite(op, target, operand, compare)
}
