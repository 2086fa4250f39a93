package arith

import "unsafe"

// vectors are the arguments of a loop, each n bytes long. Three slices would not
// fit in the registers of a call, which doubles the time of a short one.
type vectors struct {
	dst, left, right *byte
	n                int
}

// Reduce sets each element of dst to that of left combined with that of right.
// The three are equally long. dst may be either of the others. The bits of an
// element depend on its two inputs alone, on every CPU.
func Reduce(f Function, dst, left, right []byte) {
	reduce(f, vectors{unsafe.SliceData(dst), unsafe.SliceData(left[:len(dst)]), unsafe.SliceData(right[:len(dst)]), len(dst)})
}

// scalarVectors returns one-element vectors that combine operand into target.
func scalarVectors[T any](target, operand *T) vectors {
	dst := (*byte)(unsafe.Pointer(target))
	return vectors{dst, dst, (*byte)(unsafe.Pointer(operand)), int(unsafe.Sizeof(*target))}
}

func firstElement[T any](vector *byte) *T { return (*T)(unsafe.Pointer(vector)) }

func asSlices[T any](v vectors) (dst, left, right []T) {
	n := uintptr(v.n) / unsafe.Sizeof(*new(T))
	return unsafe.Slice(firstElement[T](v.dst), n), unsafe.Slice(firstElement[T](v.left), n),
		unsafe.Slice(firstElement[T](v.right), n)
}
