package layout

import (
	"bytes"
	"math"
	"slices"
	"testing"
)

const memoryLen = 1000

var (
	goodDescriptions = [][]byte{
		nil,
		appendHeader(appendHeader(nil, tagRun, 990, 10), tagRow, -90, 8, 10, -100),
		appendHeader(nil, tagRows, 0, 4, 10, 100, 25, 4),
		append(appendHeader(nil, tagRows+1, 8, 8, 5), 124, 0, 7, 7, 3),
	}
	badDescriptions = map[string][]byte{
		"cut short":       {tagRow, 0, 2},
		"unknown tag":     append(appendHeader(nil, tagRows+maxWidth+1, 1, 1, 1), make([]byte, 9)...),
		"empty run":       appendHeader(nil, tagRun, 0, 0),
		"negative run":    appendHeader(nil, tagRun, 5, -1),
		"negative counts": appendHeader(nil, tagRows, 0, 1, -1, 0, -1, 0),
		"before start":    appendHeader(nil, tagRun, -1, 1),
		"past end":        appendHeader(nil, tagRun, 991, 10),
		"strides under":   appendHeader(nil, tagRow, 899, 8, 10, -100),
		"rows over":       appendHeader(nil, tagRows, 1, 4, 10, 100, 25, 4),
		"stride wraps":    appendHeader(nil, tagRow, 0, 1, 5, 1<<62),
		"least stride":    appendHeader(nil, tagRow, 0, 1, 2, math.MinInt),
		"size wraps":      appendHeader(nil, tagRow, 0, 4, 1<<62+1, 0),
		"sum wraps":       bytes.Repeat(appendHeader(nil, tagRow, 0, 1, 1<<62, 0), 2),
		"no unit":         append(appendHeader(nil, tagRows+1, 0, 1, 1), 0),
		"index over":      append(appendHeader(nil, tagRows+1, 8, 8, 5), 0, 0, 125, 0, 0),
		"index wraps":     append(appendHeader(nil, tagRows+8, 8, 8, 1), 0, 0, 0, 0, 0, 0, 0, 0x80),
		"index missing":   append(appendHeader(nil, tagRows+2, 1, 1, 2), 0, 0, 0),
	}
)

func TestCheck(t *testing.T) {
	for i, expected := range []int{0, 90, 1000, 40} {
		if covered, ok := Check(goodDescriptions[i], memoryLen); !ok || covered != expected {
			t.Errorf("description %d: Check = %d, %v; expected %d", i, covered, ok, expected)
		}
	}
	for name, description := range badDescriptions {
		if _, ok := Check(description, memoryLen); ok {
			t.Errorf("%s: accepted", name)
		}
	}
}

const guard, inMemory, inData = 0xEE, 1, 2

// newGuardedBuffer returns size bytes of fill, and a function that reports whether the bytes around them are intact.
func newGuardedBuffer(size int, fill byte) ([]byte, func() bool) {
	padding := bytes.Repeat([]byte{guard}, 256)
	all := slices.Concat(padding, bytes.Repeat([]byte{fill}, size), padding)
	return all[len(padding):][:size], func() bool { return bytes.HasPrefix(all, padding) && bytes.HasSuffix(all, padding) }
}

// FuzzDescription also executes descriptions that Check rejects, as happens if a peer rewrites a description after the check.
func FuzzDescription(f *testing.F) {
	for _, description := range goodDescriptions {
		f.Add(description, uint16(50))
	}
	for _, description := range badDescriptions {
		f.Add(description, uint16(2000))
	}
	f.Fuzz(func(t *testing.T, description []byte, otherSize uint16) {
		sizes := []int{int(otherSize)}
		covered, ok := Check(description, memoryLen)
		if ok && covered <= 1<<16 {
			sizes = append(sizes, covered)
		}
		for _, size := range sizes {
			memory, memoryIntact := newGuardedBuffer(memoryLen, inMemory)
			data, dataIntact := newGuardedBuffer(size, inData)
			Gather(data, memory, description)
			gathered := bytes.Count(data, []byte{inMemory})
			if gathered+bytes.Count(data, []byte{0}) != size || ok && size == covered && gathered != size {
				t.Fatalf("Gather took %d of %d bytes from memory: %v", gathered, size, data)
			}
			Scatter(memory, description, data)
			if !memoryIntact() || !dataIntact() || slices.Contains(memory, guard) {
				t.Fatal("a guard byte was read or written")
			}
		}
	})
}
