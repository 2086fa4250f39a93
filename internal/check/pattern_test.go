package check

import (
	"bytes"
	"fmt"
	"strings"
	"testing"

	"pgregory.net/rapid"
)

func TestVerifyFindsAnyChangedByte(t *testing.T) {
	data := newRandomPattern(1)
	rapid.Check(t, func(t *rapid.T) {
		l := messageID{
			from: rapid.IntRange(0, 1000).Draw(t, "from"),
			seq:  rapid.IntRange(0, maxIters).Draw(t, "seq"),
			size: rapid.IntRange(1, 4*period).Draw(t, "size"),
		}
		message := bytes.Clone(data.contents(l))
		if err := data.verify(message, l); err != nil {
			t.Fatalf("an intact message: %v", err)
		}
		at := rapid.IntRange(0, l.size-1).Draw(t, "at")
		message[at] ^= 1 << rapid.IntRange(0, 7).Draw(t, "bit")
		if err := data.verify(message, l); err == nil || !strings.Contains(err.Error(), fmt.Sprintf("byte %d of", at)) {
			t.Fatalf("with byte %d changed: %v", at, err)
		}
	})
}

func TestVerifyRejectsTheWrongMessage(t *testing.T) {
	const block = 64 << 10
	data, l := newRandomPattern(1), messageID{from: 2, seq: 3, size: 2 * block}
	message := data.contents(l)
	for name, got := range map[string][]byte{
		"too short":      message[:l.size-1],
		"too long":       data.contents(messageID{l.from, l.seq, l.size + 1}),
		"never written":  make([]byte, l.size),
		"blocks swapped": append(bytes.Clone(message[block:]), message[:block]...),
		"another sender": data.contents(messageID{l.from + 1, l.seq, l.size}),
		"the next one":   data.contents(messageID{l.from, l.seq + 1, l.size}),
		"another seed":   newRandomPattern(2).contents(l),
	} {
		if data.verify(got, l) == nil {
			t.Errorf("%s: verified", name)
		}
	}
}
