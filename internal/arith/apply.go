package arith

import "github.com/weft/weft/internal/raw"

// A scalarFunc returns the new value of one target element. Every type has one.
type scalarFunc[T any] func(op Op, target, operand, compare T) T

// Apply applies a valid f to each element of target, not atomically, and copies
// what was there to old. The slices are equally long and at any alignment, but
// compare is nil unless f is Comparing, old may be nil, and operand may be nil
// for Read, which never writes to target. old may be operand or compare.
func Apply(f Function, target, operand, compare, old []byte) {
	op := f.Op()
	if op == Read {
		copy(old, target)
		return
	}
	// Through a table of functions, the caller's slices would escape to the heap.
	switch f.Type() {
	case Int8:
		applyToEach(applyInteger[int8], op, target, operand, compare, old)
	case Int16:
		applyToEach(applyInteger[int16], op, target, operand, compare, old)
	case Int32:
		applyToEach(applyInteger[int32], op, target, operand, compare, old)
	case Int64:
		applyToEach(applyInteger[int64], op, target, operand, compare, old)
	case Uint8:
		applyToEach(applyInteger[uint8], op, target, operand, compare, old)
	case Uint16:
		applyToEach(applyInteger[uint16], op, target, operand, compare, old)
	case Uint32:
		applyToEach(applyInteger[uint32], op, target, operand, compare, old)
	case Uint64:
		applyToEach(applyInteger[uint64], op, target, operand, compare, old)
	case Float32:
		applyToEach(applyFloat[float32], op, target, operand, compare, old)
	case Float64:
		applyToEach(applyFloat[float64], op, target, operand, compare, old)
	case Complex64:
		applyToEach(applyComplex[float32], op, target, operand, compare, old)
	case Int128:
		applyToEach(applyInt128[int64], op, target, operand, compare, old)
	case Uint128:
		applyToEach(applyInt128[uint64], op, target, operand, compare, old)
	case Float80:
		applyToEach(applyFloat80, op, target, operand, compare, old)
	case Complex128:
		applyToEach(applyComplex[float64], op, target, operand, compare, old)
	case Complex80:
		applyToEach(applyComplex80, op, target, operand, compare, old)
	}
}

func applyToEach[T any](apply scalarFunc[T], op Op, target, operand, compare, old []byte) {
	targets, olds := raw.Elements[T](target), raw.Elements[T](old)
	operands, compares := raw.Elements[T](operand), raw.Elements[T](compare)
	for i, before := range targets {
		targets[i] = apply(op, before, operands[i], getOptional(compares, i))
		if len(olds) > 0 {
			olds[i] = before
		}
	}
}

// getOptional returns element i of s, or zero if s is empty.
func getOptional[T any](s []T, i int) (element T) {
	if len(s) > 0 {
		return s[i]
	}
	return element
}
