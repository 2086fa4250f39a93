package check

import (
	"bytes"
	"fmt"
	"math/rand/v2"
)

// period is prime, so that a block misplaced by any power of two is detected.
const period = 65537

// A pattern is a periodic byte sequence. Each message is a window on it, so creating one
// needs no copy and verifying one is a memory comparison.
type pattern struct {
	cycle    []byte // constant, so verify may run on any goroutine
	repeated []byte // grown by contents, which only one goroutine may call at a time
}

// A messageID identifies a message and determines its contents.
type messageID struct{ from, seq, size int }

func (l messageID) String() string { return fmt.Sprintf("message %d from rank %d", l.seq, l.from) }

// offset is where in the cycle the message starts.
func (l messageID) offset() int { return (l.from*7919 + l.seq*263) % period }

func newRandomPattern(seed uint64) *pattern {
	random := rand.NewPCG(seed, 0)
	cycle := make([]byte, period)
	for i := range cycle {
		cycle[i] = byte(random.Uint64())
	}
	return &pattern{cycle: cycle}
}

func newConstantPattern(value byte) *pattern {
	return &pattern{cycle: bytes.Repeat([]byte{value}, period)}
}

// contents returns the contents of a message. They stay valid and are read-only.
func (p *pattern) contents(l messageID) []byte {
	start, end := l.offset(), l.offset()+l.size
	if end > len(p.repeated) || p.repeated == nil {
		// Sizes increase during a sweep, so allocate enough for the next few.
		p.repeated = bytes.Repeat(p.cycle, max(l.size, min(4*l.size, largestSize))/period+2)
	}
	return p.repeated[start:end:end]
}

// verify reports the first difference between got and the contents of a message.
func (p *pattern) verify(got []byte, l messageID) error {
	if len(got) != l.size {
		return fmt.Errorf("%v has %d bytes, expected %d", l, len(got), l.size)
	}
	expected := p.cycle[l.offset():]
	for done := 0; done < len(got); expected = p.cycle {
		n := min(len(expected), len(got)-done)
		if chunk := got[done : done+n]; !bytes.Equal(chunk, expected[:n]) {
			i := 0
			for chunk[i] == expected[i] {
				i++
			}
			return fmt.Errorf("%v: byte %d of %d is %#02x, expected %#02x", l, done+i, l.size, chunk[i], expected[i])
		}
		done += n
	}
	return nil
}
