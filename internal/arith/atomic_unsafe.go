package arith

import (
	"runtime"
	"sync/atomic"
	"unsafe"

	"github.com/weft/weft/internal/raw"
)

// failedCASIsFence is false on arm64, where a compare-and-swap that fails is only a load.
const failedCASIsFence = runtime.GOARCH == "amd64"

// Atomic is [Apply] with each element done by [AtomicOne]. The type is not Wide,
// and target is aligned to its size.
func Atomic(f Function, target, operand, compare, old []byte) {
	switch f.Type().Size() {
	case 1:
		atomicEach[uint8](f, target, operand, compare, old)
	case 2:
		atomicEach[uint16](f, target, operand, compare, old)
	case 4:
		atomicEach[uint32](f, target, operand, compare, old)
	case 8:
		atomicEach[uint64](f, target, operand, compare, old)
	default:
		panic("arith: no CPU atomic for " + f.String())
	}
}

func atomicEach[T integer](f Function, target, operand, compare, old []byte) {
	targets, olds := raw.Elements[T](target), raw.Elements[T](old)
	operands, compares := raw.Elements[T](operand), raw.Elements[T](compare)
	for i := range targets {
		before := AtomicOne(f, unsafe.Pointer(&targets[i]), uint64(getOptional(operands, i)), uint64(getOptional(compares, i)))
		if len(olds) > 0 {
			olds[i] = T(before)
		}
	}
}

// AtomicOne applies a valid f to one element, atomically with every CPU that
// shares the memory, and returns the old value. Values are encoded by Bits.
// The type is not Wide, and target is aligned to its size. An element of 1 or 2
// bytes is updated through the enclosing aligned 4 bytes, which must exist.
//
// Read only loads. Every other operator is a full fence, even if it changes nothing.
func AtomicOne(f Function, target unsafe.Pointer, operand, compare uint64) (old uint64) {
	switch t := f.Type(); t {
	case Int64, Uint64:
		if f.Op() == Sum {
			return atomic.AddUint64((*uint64)(target), operand) - operand
		}
		return atomic64(f, (*uint64)(target), operand, compare)
	case Float64, Complex64:
		return atomic64(f, (*uint64)(target), operand, compare)
	case Int32, Uint32, Float32:
		return uint64(atomic32(f, (*uint32)(target), uint32(operand), uint32(compare)))
	}
	return atomicNarrow(f, target, operand, compare)
}

func atomic64(f Function, word *uint64, operand, compare uint64) uint64 {
	switch op := f.Op(); {
	case op == Read:
		return atomic.LoadUint64(word)
	case op == Write:
		return atomic.SwapUint64(word, operand)
	case op == Xor:
		for {
			if old := atomic.LoadUint64(word); atomic.CompareAndSwapUint64(word, old, old^operand) {
				return old
			}
		}
	case op == SwapIfEqual && f.Type() < Float32:
		if atomic.CompareAndSwapUint64(word, compare, operand) {
			return compare
		}
		if old := atomic.LoadUint64(word); old != compare && failedCASIsFence {
			return old
		}
	case op == And:
		return atomic.AndUint64(word, operand)
	case op == Or:
		return atomic.OrUint64(word, operand)
	}
	for apply := bitFuncs[f.Type()]; ; {
		if old := atomic.LoadUint64(word); atomic.CompareAndSwapUint64(word, old, apply(f.Op(), old, operand, compare)) {
			return old
		}
	}
}

func atomic32(f Function, word *uint32, operand, compare uint32) uint32 {
	switch op := f.Op(); {
	case op == Sum && f.Type() < Float32:
		return atomic.AddUint32(word, operand) - operand
	case op == Read:
		return atomic.LoadUint32(word)
	case op == Write:
		return atomic.SwapUint32(word, operand)
	case op == SwapIfEqual && f.Type() < Float32:
		if atomic.CompareAndSwapUint32(word, compare, operand) {
			return compare
		}
		if old := atomic.LoadUint32(word); old != compare && failedCASIsFence {
			return old
		}
	case op == And:
		return atomic.AndUint32(word, operand)
	case op == Or:
		return atomic.OrUint32(word, operand)
	}
	return updateField(f, word, 0, ^uint32(0), uint64(operand), uint64(compare))
}

func atomicNarrow(f Function, target unsafe.Pointer, operand, compare uint64) uint64 {
	skip := uint(uintptr(target) % 4)
	word := (*uint32)(unsafe.Add(target, -int(skip)))
	shift, mask := 8*skip, uint32(1)<<(8*f.Type().Size())-1
	switch f.Op() {
	case Read:
		return uint64(atomic.LoadUint32(word) >> shift & mask)
	case And:
		return uint64(atomic.AndUint32(word, uint32(operand)<<shift|^(mask<<shift)) >> shift & mask)
	case Or:
		return uint64(atomic.OrUint32(word, uint32(operand)&mask<<shift) >> shift & mask)
	}
	return uint64(updateField(f, word, shift, mask, operand, compare))
}

// updateField applies f to the element that is *word >> shift & mask, and returns its old value.
func updateField(f Function, word *uint32, shift uint, mask uint32, operand, compare uint64) uint32 {
	for apply := bitFuncs[f.Type()]; ; {
		before := atomic.LoadUint32(word)
		old := before >> shift & mask
		updated := uint32(apply(f.Op(), uint64(old), operand, compare))
		if atomic.CompareAndSwapUint32(word, before, before&^(mask<<shift)|updated<<shift) {
			return old
		}
	}
}

// bitFuncs has the scalar functions of the types that are not Wide, on values encoded by Bits.
var bitFuncs = [Int128]scalarFunc[uint64]{
	Int8:      applyIntegerBits[int8],
	Int16:     applyIntegerBits[int16],
	Int32:     applyIntegerBits[int32],
	Int64:     applyIntegerBits[int64],
	Uint8:     applyIntegerBits[uint8],
	Uint16:    applyIntegerBits[uint16],
	Uint32:    applyIntegerBits[uint32],
	Uint64:    applyInteger[uint64],
	Float32:   applyFloatBits[float32],
	Float64:   applyFloatBits[float64],
	Complex64: applyComplexBits,
}

func applyIntegerBits[T integer](op Op, target, operand, compare uint64) uint64 {
	return Bits(applyInteger(op, T(target), T(operand), T(compare)))
}

func applyFloatBits[F float](op Op, target, operand, compare uint64) uint64 {
	return Bits(applyFloat(op, FromBits[F](target), FromBits[F](operand), FromBits[F](compare)))
}

func applyComplexBits(op Op, target, operand, compare uint64) uint64 {
	type number = complexOf[ieee[float32]]
	return Bits(applyComplex(op, FromBits[number](target), FromBits[number](operand), FromBits[number](compare)))
}

// Bits returns a value of at most 8 bytes in the low bytes of a word, and 0 for a wider one.
func Bits[T any](v T) uint64 {
	// A load wider than the store before it would stall.
	switch p := unsafe.Pointer(&v); unsafe.Sizeof(v) {
	case 1:
		return uint64(*(*uint8)(p))
	case 2:
		return uint64(*(*uint16)(p))
	case 4:
		return uint64(*(*uint32)(p))
	case 8:
		return *(*uint64)(p)
	}
	return 0
}

// FromBits undoes Bits. It returns the zero value of a type wider than 8 bytes.
func FromBits[T any](bits uint64) (v T) {
	if unsafe.Sizeof(v) > 8 {
		return v
	}
	return *(*T)(unsafe.Pointer(&bits))
}
