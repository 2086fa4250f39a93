//go:build !race

package simulator

import (
	"bytes"
	"context"
	"encoding/binary"
	"fmt"
	"slices"

	"github.com/weft/weft/internal/engine"
)

// The handler IDs. A rank registers the handler of lateID after a random delay.
const (
	plainID = iota
	lateID
	getBufferID
	echoID
	replyID
)

// amState records the active messages that a rank has sent, and the last message and reply that it handled from each rank.
type amState struct {
	sentAMs           []*activeMessage
	lastAM, lastReply []int
	// suspendCount counts the Suspend frames that it has sent.
	suspendCount int
}

type activeMessage struct {
	id, size  int
	to        *rank
	operation *operation
	handled   bool
}

func (r *rank) setUpAMs(size int) {
	r.lastAM, r.lastReply = make([]int, size), make([]int, size)
	r.team.Handle(plainID, &engine.Handler{Run: r.onAM})
	getBuffer := func(_ int, _ []byte, size int) []byte { return make([]byte, size) }
	r.team.Handle(getBufferID, &engine.Handler{Run: r.onAM, GetBuffer: getBuffer})
	r.team.Handle(replyID, &engine.Handler{Run: func(_ engine.HandlerCall, from int, header, data []byte) {
		r.checkAM(r, header, data, &r.lastReply[from])
	}})
	r.team.Handle(echoID, &engine.Handler{Run: func(call engine.HandlerCall, from int, header, data []byte) {
		r.onAM(call, from, header, data)
		err := r.engine.Reply(call, engine.Envelope{ID: replyID}, header, [][]byte{data})
		r.w.check(r.isExpectedError(err, false), "rank %d cannot reply: %v", r.index, err)
	}})
}

func (r *rank) registerLateHandler() { r.team.Handle(lateID, &engine.Handler{Run: r.onAM}) }

func (r *rank) onAM(_ engine.HandlerCall, from int, header, data []byte) {
	if p := r.checkAM(r.w.ranks[from], header, data, &r.lastAM[from]); p != nil {
		p.handled = true
	}
}

// checkAM checks an active message from origin, or its echo, and updates last.
func (r *rank) checkAM(origin *rank, header, data []byte, last *int) *activeMessage {
	id := int(binary.LittleEndian.Uint32(header))
	i := slices.IndexFunc(origin.sentAMs, func(p *activeMessage) bool { return p.id == id })
	r.w.check(i >= 0 && id > *last, "rank %d handles active message %d after %d", r.index, id, *last)
	if i < 0 {
		return nil
	}
	*last = id
	r.w.check(bytes.Equal(data, getPayload(id, origin.sentAMs[i].size)), "rank %d handles active message %d with wrong bytes", r.index, id)
	return origin.sentAMs[i]
}

func (r *rank) startRandomAM() {
	handler := pick[uint16](r.w, plainID, lateID, getBufferID, echoID)
	_, size := r.w.pickSize()
	if handler == echoID {
		size = min(size, engine.EagerLimit)
	}
	r.startAM(r.pickPeer(), handler, size)
}

func (r *rank) startAM(to *rank, handler uint16, size int) *activeMessage {
	p := &activeMessage{id: r.w.newID(), to: to, size: size}
	src, split := bytes.Clone(getPayload(p.id, p.size)), r.w.rng.IntN(p.size+1)
	r.sentAMs = append(r.sentAMs, p)
	name := fmt.Sprintf("active message %d of %d bytes to handler %d of rank %d", p.id, p.size, handler, p.to.index)
	header := binary.LittleEndian.AppendUint32(nil, uint32(p.id))
	p.operation = r.addOperation(&operation{name: name, onComplete: func(engine.Result, error) { clear(src) }})
	p.operation.request = r.team.Member(p.to.index).StartAM(engine.Envelope{ID: handler}, header, [][]byte{src[:split], src[split:]})
	return p
}

// startFlush checks that every earlier active message to a live rank has been handled when Flush returns.
func (r *rank) startFlush() {
	earlier := r.sentAMs
	r.w.spawn(r, "Flush", func(ctx context.Context) {
		err := r.team.Flush(ctx, nil, engine.ScopeAll)
		r.w.check(r.isExpectedError(err, false), "rank %d: Flush failed unexpectedly: %v", r.index, err)
		for _, p := range earlier {
			r.w.check(p.handled || p.operation.canceled || p.to.killed || r.killed,
				"rank %d: Flush returned before active message %d was handled", r.index, p.id)
		}
	})
}
