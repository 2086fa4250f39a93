package bench

import "github.com/weft/weft/internal/raw"

const (
	lineWords = 64 / wordBytes
	pageBytes = 4096
)

// newBuffer returns a page-aligned slice of the Go heap with every page touched.
func newBuffer(words int) []int64 {
	buf := make([]int64, words+pageBytes/wordBytes)
	skip := -raw.Address(raw.Bytes(buf)) % pageBytes / wordBytes
	buf = buf[skip:][:words]
	for i := range buf {
		buf[i] = 0x0101010101010101
	}
	return buf
}

// produce writes one word of each cache line, and consume reads it, so that
// every timed transfer moves the lines between caches. An unsigned index lets the
// compiler drop the bounds check.
func produce(payload []int64) {
	for i := uint(0); i < uint(len(payload)); i += lineWords {
		payload[i] = int64(i)
	}
}

// consume returns a sum that the caller must store, or the loads are optimized away.
func consume(payload []int64) (sum int64) {
	for i := uint(0); i < uint(len(payload)); i += lineWords {
		sum += payload[i]
	}
	return sum
}
