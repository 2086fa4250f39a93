// Package cacheline has copy, prefetch and spin primitives for memory that cores access alternately.
package cacheline

// CopyShort is copy for equally long slices that are often one word, which then costs no call.
func CopyShort(dst, src []byte) {
	if len(src) == 8 {
		*(*[8]byte)(dst) = [8]byte(src)
	} else {
		copy(dst, src)
	}
}
