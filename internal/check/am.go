package check

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/weft/weft"
)

var activeMessageCases = []testCase{
	{"payloads of 0 B to 64 MiB arrive intact", checkPayloadSizes},
	{"a handler replies to the sender", checkReplies},
	{"retained payloads outlive their handlers", checkRetain},
	{"a payload is gathered from two buffers", checkGatheredPayloads},
	{"added and replaced handlers get every size", checkHandlerChanges},
	{"HandleInto delivers into the destination buffer", checkHandleInto},
	{"StartPost keeps messages of mixed sizes in order", checkStartPost},
	{"TryPost sends all or nothing", checkTryPost},
}

// sendSweep sends this rank's sweepSizes to the next rank, and waits until in has verified the previous rank's.
func (t *caseRun) sendSweep(ctx context.Context, in *verifier) error {
	for seq, size := range sweepSizes(t.team.Rank()) {
		if err := t.next.Post(ctx, requestID, encodeHeader(seq, size), t.makePayload(seq, size)); err != nil {
			return err
		}
	}
	return in.waitForCount(ctx, len(sweepSizes(t.previous.Rank())))
}

func checkPayloadSizes(ctx context.Context, t *caseRun) error {
	in := t.newVerifier()
	t.team.Handle(requestID, in.handleRequest)
	return t.sendSweep(ctx, in)
}

func checkReplies(ctx context.Context, t *caseRun) error {
	requests, echoes := t.newVerifier(), t.newVerifier()
	t.team.Handle(requestID, requests.handleAndEcho)
	t.team.Handle(replyID, echoes.handleReply)
	if err := t.sendSweep(ctx, requests); err != nil {
		return err
	}
	return echoes.waitForCount(ctx, len(sweepSizes(t.team.Rank())))
}

func checkRetain(ctx context.Context, t *caseRun) error {
	var retained []*weft.Message
	onArrival := t.newVerifier()
	t.team.Handle(requestID, func(m *weft.Message) {
		retained = append(retained, m.Retain())
		onArrival.handleRequest(m)
	})
	if err := t.sendSweep(ctx, onArrival); err != nil {
		return err
	}
	afterReturn := t.newVerifier()
	for _, m := range retained {
		afterReturn.handleRequest(m)
		m.Release()
	}
	return nil
}

func checkGatheredPayloads(ctx context.Context, t *caseRun) error {
	in := t.newVerifier()
	t.team.Handle(requestID, in.handleRequest)
	seq := 0
	for _, first := range powersOfTwo(4096) {
		for _, second := range powersOfTwo(4096) {
			payload := t.makePayload(seq, first+second)
			head, tail := bytes.Clone(payload[:first]), bytes.Clone(payload[first:])
			if err := t.next.Post(ctx, requestID, encodeHeader(seq, len(payload)), head, tail); err != nil {
				return err
			}
			// Post has returned, so the target must not see these writes.
			clear(head)
			clear(tail)
			seq++
		}
	}
	return in.waitForCount(ctx, seq)
}

func checkHandlerChanges(ctx context.Context, t *caseRun) error {
	// The sizes cover every protocol.
	shortMessage, sweep := []int{100}, append([]int{0}, powersOfTwo(1<<20)...)
	type route struct {
		in   *verifier
		sent int
	}
	routes := map[weft.HandlerID]*route{}
	send := func(id weft.HandlerID, r *route, sizes []int) error {
		for _, size := range sizes {
			if err := t.next.Post(ctx, id, encodeHeader(r.sent, size), t.makePayload(r.sent, size)); err != nil {
				return err
			}
			r.sent++
		}
		return nil
	}

	// Each round adds a handler (the last replaces one), sends it every size, and then sends to all of them. A misrouted
	// message has the wrong sequence number.
	for _, id := range []weft.HandlerID{0, 1000, 1, 1000} {
		routes[id] = &route{in: t.newVerifier()}
		t.team.Handle(id, routes[id].in.handleRequest)
		if err := t.team.Barrier(ctx); err != nil {
			return err
		}
		if err := send(id, routes[id], sweep); err != nil {
			return err
		}
		for id, r := range routes {
			if err := send(id, r, shortMessage); err != nil {
				return err
			}
		}
		for _, r := range routes {
			if err := r.in.waitForCount(ctx, r.sent); err != nil {
				return err
			}
		}
	}

	// A message for a removed handler is queued until its replacement is registered.
	t.team.Handle(1, nil)
	replacement := &route{in: t.newVerifier()}
	if err := errors.Join(t.team.Barrier(ctx), send(1, replacement, shortMessage), t.team.Barrier(ctx)); err != nil {
		return err
	}
	t.team.Handle(1, replacement.in.handleRequest)
	return replacement.in.waitForCount(ctx, 1)
}

func checkHandleInto(ctx context.Context, t *caseRun) error {
	in := t.newVerifier()
	destination := make([]byte, slices.Max(sweepSizes(t.previous.Rank())))
	allocate := func(from int, gotHeader []byte, size int) []byte {
		if from != t.previous.Rank() || len(gotHeader) != headerSize || size > len(destination) {
			t.fail(fmt.Errorf("unexpected destination request: %d bytes from rank %d, with a %d-byte header", size, from, len(gotHeader)))
		}
		return destination
	}
	t.team.HandleInto(requestID, allocate, func(m *weft.Message) {
		if len(m.Payload) > 0 && &m.Payload[0] != &destination[0] {
			t.fail(fmt.Errorf("a payload of %d bytes is not in its destination buffer", len(m.Payload)))
		}
		in.handleRequest(m)
	})
	return t.sendSweep(ctx, in)
}

// mixedSizes puts small messages behind large ones, which they could overtake.
var mixedSizes = []int{150_000, 8, 65537, 0, 65536, 1, 4095, 70_000, 24}

func checkStartPost(ctx context.Context, t *caseRun) error {
	in := t.newVerifier()
	t.team.Handle(requestID, in.handleRequest)
	var sends []weft.Request
	for seq, size := range mixedSizes {
		sends = append(sends, t.next.StartPost(requestID, encodeHeader(seq, size), t.makePayload(seq, size)))
	}
	if err := weft.WaitAll(ctx, sends...); err != nil {
		return err
	}
	return in.waitForCount(ctx, len(mixedSizes))
}

// checkTryPost has rank 0 send to a rank with no handler until TryPost reports false.
// Exactly the accepted messages must then arrive.
func checkTryPost(ctx context.Context, t *caseRun) error {
	accepted := []int{0}
	if t.team.Rank() == 0 {
		var err error
		if accepted[0], err = t.sendUntilRejected(ctx); err != nil {
			return err
		}
	}
	if err := weft.Broadcast(ctx, t.team, accepted, 0); err != nil {
		return err
	}
	in := t.newVerifier()
	t.team.Handle(requestID, in.handleRequest)
	if err := flushAndBarrier(ctx, t.team); err != nil || t.previous.Rank() != 0 {
		return err
	}
	return in.waitForCount(ctx, accepted[0])
}

func (t *caseRun) sendUntilRejected(ctx context.Context) (accepted int, err error) {
	const size, aboveBufferLimit = 4096, 512 << 20
	try := func() (bool, error) {
		return t.next.TryPost(requestID, encodeHeader(accepted, size), t.makePayload(accepted, size))
	}
	// The first message may be rejected until the connection is established.
	if err := pollUntil(ctx, try); err != nil {
		return 0, err
	}
	for accepted = 1; accepted*size < aboveBufferLimit; accepted++ {
		if sent, err := try(); !sent || err != nil {
			return accepted, err
		}
	}
	return 0, fmt.Errorf("TryPost accepted %d bytes for a rank with no handler", aboveBufferLimit)
}
