package arith

import "math"

// Each native type has one loop per operator. Its scalar function runs that loop on one element.

type integer interface {
	int8 | int16 | int32 | int64 | uint8 | uint16 | uint32 | uint64
}

type float interface{ float32 | float64 }

func reduceFloats[T float](op Op, v vectors) {
	dst, left, right := asSlices[T](v)
	switch op {
	case Sum:
		for i := range dst {
			dst[i] = canonicalizeNaN(left[i] + right[i])
		}
	case Prod:
		for i := range dst {
			dst[i] = canonicalizeNaN(left[i] * right[i])
		}
	case Min:
		for i := range dst {
			dst[i] = canonicalizeNaN(min(left[i], right[i]))
		}
	case Max:
		for i := range dst {
			dst[i] = canonicalizeNaN(max(left[i], right[i]))
		}
	default:
		reduceCommon[T](op, v)
	}
}

func reduceIntegers[T integer](op Op, v vectors) {
	if op < And || op > Xor {
		reduceCommon[T](op, v)
		return
	}
	dst, left, right := asSlices[T](v)
	switch op {
	case And:
		for i := range dst {
			dst[i] = left[i] & right[i]
		}
	case Or:
		for i := range dst {
			dst[i] = left[i] | right[i]
		}
	case Xor:
		for i := range dst {
			dst[i] = left[i] ^ right[i]
		}
	}
}

// reduceCommon implements the operators that integers and floats share. Min and Max keep the left value unless the right
// one compares as more extreme, so they ignore a NaN on the right.
func reduceCommon[T integer | float](op Op, v vectors) {
	dst, left, right := asSlices[T](v)
	switch op {
	case Sum:
		for i := range dst {
			dst[i] = left[i] + right[i]
		}
	case Prod:
		for i := range dst {
			dst[i] = left[i] * right[i]
		}
	case Min:
		for i := range dst {
			dst[i] = choose(right[i] < left[i], right[i], left[i])
		}
	case Max:
		for i := range dst {
			dst[i] = choose(right[i] > left[i], right[i], left[i])
		}
	case LogicalAnd:
		for i := range dst {
			dst[i] = choose[T](left[i] != 0 && right[i] != 0, 1, 0)
		}
	case LogicalOr:
		for i := range dst {
			dst[i] = choose[T](left[i] != 0 || right[i] != 0, 1, 0)
		}
	case LogicalXor:
		for i := range dst {
			dst[i] = choose[T]((left[i] != 0) != (right[i] != 0), 1, 0)
		}
	case Read:
		copy(dst, left)
	case Write:
		copy(dst, right)
	}
}

func choose[T any](condition bool, yes, no T) T {
	if condition {
		return yes
	}
	return no
}

func applyInteger[T integer](op Op, target, operand, compare T) T {
	if op == SwapMasked {
		return operand&compare | target&^compare
	}
	reduceIntegers[T](resolveSwap(op, compare, target), scalarVectors(&target, &operand))
	return target
}

func applyFloat[F float](op Op, target, operand, compare F) F {
	reduceCommon[F](resolveSwap(op, compare, target), scalarVectors(&target, &operand))
	if op == Sum || op == Prod {
		return canonicalizeNaN(target)
	}
	return target
}

// canonicalizeNaN replaces any NaN with the positive quiet one that has no payload.
func canonicalizeNaN[F float](x F) F {
	if x != x {
		return F(math.Float64frombits(0x7ff8 << 48))
	}
	return x
}

// resolveSwap turns a conditional swap into Read or Write.
func resolveSwap[T integer | float](op Op, compare, target T) Op {
	if op < SwapIfEqual {
		return op
	}
	return choose(op.shouldSwap(compare < target, compare == target, compare > target), Write, Read)
}

// shouldSwap reports whether a conditional swap happens, given the order of the compare operand and the target. With a
// NaN, all three arguments are false.
func (op Op) shouldSwap(less, equal, greater bool) bool {
	switch op {
	case SwapIfEqual:
		return equal
	case SwapIfNotEqual:
		return !equal
	case SwapIfLessEqual:
		return less || equal
	case SwapIfLess:
		return less
	case SwapIfGreaterEqual:
		return greater || equal
	}
	return greater
}
