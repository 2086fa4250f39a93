package exchange

import (
	"testing"

	"github.com/weft/weft/internal/layout"
	"github.com/weft/weft/internal/raw"
)

// FuzzSegment reads any bytes as the segment of rank 1, whose table has one record. It sends 8 bytes to rank 0.
func FuzzSegment(f *testing.F) {
	const size, memorySize = 8, 32
	valid := make([]byte, 512)
	copy(valid, raw.Bytes([]record{{size: size, isSend: 1, inboxOffset: 128, source: sourceRecord{key: 1, offset: 384, runCount: 2}}}))
	copy(valid[384+lineSize:], raw.Bytes([]layout.Span{{Index: 1, Len: 3}, {Index: 27, Len: 5}}))
	if _, ok := raw.Elements[record](valid)[0].source.parseLayout(valid, memorySize, size); !ok {
		f.Fatal("the valid source is rejected")
	}
	f.Add(valid)
	f.Fuzz(func(t *testing.T, segment []byte) {
		table := raw.Elements[record](segment)
		if len(table) == 0 || checkAgreement(0, []record{{peer: 1, size: size}}, 1, table[:1]) != nil {
			return
		}
		if r := table[0]; r.peer != 0 || r.size != size || r.isSend == 0 {
			t.Fatalf("%+v agrees with a receive of %d bytes", r, size)
		}
		if isValidRange(table[0].inboxOffset, 2*lineSize, len(segment)) {
			_ = segment[table[0].inboxOffset+2*lineSize-1]
		}
		if source, ok := table[0].source.parseLayout(segment, memorySize, size); ok {
			newCursor(&source, memorySize, 1).Pack(make([]byte, size), make([]byte, memorySize))
		}
	})
}
