package wire

import (
	"bytes"
	"testing"
)

func TestHeaderLayout(t *testing.T) {
	h := Header{Meta(RTS, AMChannel, 0x0403) | Sync, Route(0x0c0b0a09, 0x100f0e0d), 0x1817161514131211}.WithSize(0x08070605)
	expected := []byte{byte(RTS), 0x22, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24}
	if got := h.Append(nil); !bytes.Equal(got, expected) {
		t.Fatalf("got % x, expected % x", got, expected)
	}
	got := ParseHeader(expected)
	if got.Kind() != RTS || got.Channel() != AMChannel || got.Aux() != 0x0403 ||
		got.Size() != 0x08070605 || got.Team() != 0x0c0b0a09 || got.Rank() != 0x100f0e0d {
		t.Fatalf("parsed %+v", got)
	}
}

// Every input that a parser accepts encodes back to the same bytes.
func FuzzParsers(f *testing.F) {
	for _, size := range []int{0, 8, 16, 24, HelloSize} {
		f.Add(make([]byte, size))
		f.Add(bytes.Repeat([]byte{0xff}, size))
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		checkEqual := func(name string, encoded, expected []byte) {
			if !bytes.Equal(encoded, expected) {
				t.Errorf("%s: % x became % x", name, expected, encoded)
			}
		}
		if transfer, rest, ok := ParseTransfer(b); ok {
			checkEqual("transfer", append(transfer.Append(nil), rest...), b)
		}
		if remote, rest, ok := ParseRemoteRange(b); ok {
			checkEqual("remote range", append(remote.Append(nil), rest...), b)
		}
		if cause, ok := ParseCause(b); ok {
			checkEqual("cause", cause.Append(nil), b[:min(len(b), 8+maxCauseText)])
		}
		if len(b) >= HelloSize {
			checkEqual("hello", ParseHello((*[HelloSize]byte)(b)).Append(nil), b[:HelloSize])
			checkEqual("signal", ParseSignal((*[SignalSize]byte)(b)).Append(nil), b[:SignalSize])
			checkEqual("header", ParseHeader(b).Append(nil), b[:HeaderSize])
		}
	})
}
