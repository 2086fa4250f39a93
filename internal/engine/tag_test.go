package engine

import (
	"errors"
	"runtime"
	"testing"

	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/internal/wire"
)

func readLiveHeap() int {
	var stats runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return int(stats.HeapAlloc)
}

// Ops are pooled, and so would be any copy in them.
func TestSynchronousSendsKeepNoCopyOfTheirPayload(t *testing.T) {
	const sends = 2000
	member := newEngineWithStoppingPeer(t, new(stoppingPeer)).World().Member(1)
	payload, requests, before := make([]byte, wire.MaxInline), make([]Request, sends), readLiveHeap()
	for i := range requests {
		requests[i] = member.StartSend(wire.TaggedChannel, 1, payload, 0, true)
	}
	if grown := readLiveHeap() - before; grown > sends*len(payload)/4 {
		t.Errorf("%d sends of one buffer took %d bytes", sends, grown)
	}
	for _, r := range requests {
		r.Cancel()
	}
}

func TestAPayloadInAnRTSIsValidated(t *testing.T) {
	rts := func(channel wire.Channel, id uint64, size, inlineSize int) frame {
		h := newHeader(wire.RTS, channel, uint16(inlineSize), 9)
		h.Meta |= wire.Sync
		return frame{h, append(wire.Transfer{ID: id, Size: size}.Append(nil), make([]byte, inlineSize)...)}
	}
	good := rts(wire.TaggedChannel, 1, 0, wire.MaxInline)
	var flood []frame
	for id := range uint64(100) {
		flood = append(flood, rts(wire.TaggedChannel, id+1, 0, wire.MaxInline))
	}
	for name, script := range map[string][]frame{
		"good":                 {good},
		"too long":             {rts(wire.TaggedChannel, 1, 0, wire.MaxInline+1)},
		"with a size":          {rts(wire.TaggedChannel, 1, 1, wire.MaxInline)},
		"in an active message": {rts(wire.AMChannel, 1, 0, wire.MaxInline)},
		"with more data":       {good, {newHeader(wire.Data, wire.TaggedChannel, 0, 1), []byte{1}}},
		"twice":                {good, good},
		"with no credit":       flood,
	} {
		_, _, peerErr := runScript(t, func(uint64) []frame { return script })
		if errors.Is(peerErr, transport.ErrDisconnected) != (name == "good") {
			t.Errorf("%s: the connection failed with %v", name, peerErr)
		}
	}
}
