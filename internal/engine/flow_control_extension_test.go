package engine

import (
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/internal/wire"
)

func TestLongMessagesAreEagerOnlyWithinAnExtension(t *testing.T) {
	const size = 2 * EagerLimit
	var kinds []wire.Kind
	peer := &stoppingPeer{}
	peer.onSend = func(h wire.Header, _ []byte) {
		switch h.Kind() {
		case wire.WindowRequest:
			if len(kinds) == 0 {
				peer.script = append(peer.script, frame{Header: newHeader(wire.WindowGrant, wire.ControlChannel, h.Aux(), 3*size)})
			}
		case wire.Eager, wire.RTS:
			kinds = append(kinds, h.Kind())
		}
	}
	e := newEngineWithStoppingPeer(t, peer)
	member := e.World().Member(1)
	if err := member.Send(t.Context(), wire.TaggedChannel, 0, nil, 0, false); err != nil {
		t.Fatal(err)
	}
	e.RunLocked(func() { member.conn.caps.RoundTripTime = time.Minute })
	for range 4 {
		// Test polls the link.
		_, _, _ = member.StartSend(wire.TaggedChannel, 0, make([]byte, size), 0, false).Test()
	}
	e.RunLocked(func() {
		if expected := []wire.Kind{wire.RTS, wire.Eager, wire.Eager, wire.RTS}; !slices.Equal(kinds, expected) {
			t.Errorf("the messages had kinds %v, expected %v", kinds, expected)
		}
	})
}

func TestAPeerThatMisreportsAnExtensionIsDropped(t *testing.T) {
	for _, kind := range []wire.Kind{wire.WindowGrant, wire.WindowRelease} {
		_, _, peerErr := runScript(t, func(uint64) []frame { return []frame{{Header: newHeader(kind, wire.ControlChannel, 0, 1)}} })
		if errors.Is(peerErr, transport.ErrDisconnected) {
			t.Errorf("a frame of kind %d was accepted with no request or grant before it", kind)
		}
	}
}
