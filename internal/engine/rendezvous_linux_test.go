package engine

import (
	"testing"

	"github.com/weft/weft/internal/cacheline"
	"github.com/weft/weft/internal/memory"
	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/internal/wire"
)

func TestWhichPayloadsUseASingleCopy(t *testing.T) {
	segment, err := memory.Allocate(2*SingleCopyThreshold, true)
	if err != nil {
		t.Fatal(err)
	}
	segments, ring := new(memory.Table), transport.Capabilities{Copier: new(cacheline.AdaptiveCopier)}
	segments.Bind(segment, memory.Readable|memory.Writable, nil)
	for name, c := range map[string]struct {
		to              *conn
		forceSingleCopy bool
		maxSize         int
	}{
		"a node-local peer":        {&conn{rank: 1, caps: ring}, false, SingleCopyThreshold},
		"a forced node-local peer": {&conn{rank: 1, caps: ring}, true, EagerLimit},
		"this rank":                {&conn{caps: ring}, false, EagerLimit},
		"an RDMA peer":             {&conn{rank: 1}, false, EagerLimit},
	} {
		for _, size := range []int{c.maxSize, c.maxSize + 1} {
			e := &Engine{config: Config{Segments: segments, ForceSingleCopy: c.forceSingleCopy}}
			o := e.newMessage(&Member{conn: c.to}, wire.Meta(wire.None, wire.TaggedChannel, 0), 1, nil, size)
			e.addSourceRange(o, segment.Bytes[:size])
			if o.header.Meta&wire.SingleCopy != 0 != (size > c.maxSize) {
				t.Errorf("%d bytes to %s have the header %#x", size, name, o.header.Meta)
			}
		}
	}
}
