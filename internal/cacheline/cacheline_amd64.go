//go:build !race

package cacheline

import (
	"golang.org/x/sys/cpu"

	"github.com/weft/weft/internal/raw"
)

// Pause tells the CPU that this is a spin loop, which leaves a polled line with its writer for longer.
func Pause()

// PrefetchForWrite starts to fetch the lines of b for writing.
//
//go:noescape
func PrefetchForWrite(b []byte)

// Prefetch starts to fetch the lines of b for reading.
//
//go:noescape
func Prefetch(b []byte)

//go:noescape
func repMovsb(dst, src *byte, n int)

const (
	// minRepMovsbSize is the length from which REP MOVSB outweighs its start-up cost.
	minRepMovsbSize = 256
	// maxAssemblyCopySize bounds how long one assembly call can delay the garbage collector.
	maxAssemblyCopySize = 256 << 10
)

// Copy is copy for a destination that another core has read. REP MOVSB
// overwrites whole lines without first fetching them from that core, which the
// vector loop that Go uses on AMD cannot do.
func Copy(dst, src []byte) {
	if len(src) < minRepMovsbSize {
		copy(dst, src)
	} else {
		copyLong(dst[:len(src)], src)
	}
}

func copyLong(dst, src []byte) {
	distance := raw.Address(dst) - raw.Address(src)
	overlaps := distance < uintptr(len(src)) || -distance < uintptr(len(src))
	// Some CPUs move byte by byte when the addresses are nearly the same within a page.
	if !cpu.X86.HasERMS || overlaps || distance%4096-1 < 63 {
		copy(dst, src)
		return
	}
	for len(src) > 0 {
		n := min(len(src), maxAssemblyCopySize)
		repMovsb(&dst[0], &src[0], n)
		dst, src = dst[n:], src[n:]
	}
}

// storeLinesNonTemporal copies whole lines, at least one, to a line-aligned dst.
//
//go:noescape
func storeLinesNonTemporal(dst, src *byte, n int)

// CopyNonTemporal is copy with non-temporal stores, which bypass the caches. The slices must not overlap.
func CopyNonTemporal(dst, src []byte) {
	done := copy(dst[:min(len(src), int(-raw.Address(dst)%64))], src)
	for len(src)-done >= 64 {
		n := min(len(src)-done, maxAssemblyCopySize) &^ 63
		storeLinesNonTemporal(&dst[done:][:n][0], &src[done], n)
		done += n
	}
	copy(dst[done:], src[done:])
}
