//go:build !race

package simulator

import (
	"bytes"
	"cmp"
	"fmt"
	"slices"

	"github.com/weft/weft/internal/engine"
	"github.com/weft/weft/internal/wire"
)

// sizeClasses has a range of sizes for each protocol. A tag is a size class, on which receives match, and a message's id.
var sizeClasses = [...]struct{ minSize, maxSize int }{
	{8, 8}, {0, 300}, {wire.MaxInline - 1, wire.MaxInline + 2}, {20_000, engine.EagerLimit}, {engine.EagerLimit + 1, 100_000},
}

const classShift = 32

// taggedState records the tagged messages sent to a rank.
type taggedState struct {
	sent []*message
	// releasedBuffers holds the zeroed buffers of completed operations.
	releasedBuffers [][]byte
	// canceledBytes is the size of the receives that have been canceled, whose messages may exceed the buffer limit.
	canceledBytes int
	// mayReorder is set for a size class once one of its receives has failed, which may let a message be overtaken.
	mayReorder [len(sizeClasses)]bool
}

type message struct {
	id, class, size int
	from            *rank
	failed          bool
	// receive is the id of the receive that got it, or zero.
	receive int
}

func (w *world) pickSize() (class, size int) {
	class = pick(w, 0, 0, 1, 1, 2, 3, 3, 4)
	return class, sizeClasses[class].minSize + w.rng.IntN(sizeClasses[class].maxSize-sizeClasses[class].minSize+1)
}

func (r *rank) startSend() {
	to, m, sync := r.pickPeer(), &message{id: r.w.newID(), from: r}, r.w.isOneIn(6)
	m.class, m.size = r.w.pickSize()
	to.sent = append(to.sent, m)
	src, tag, member := r.cloneToBuffer(getPayload(m.id, m.size), to), uint64(m.class<<classShift|m.id), r.team.Member(to.index)
	name := fmt.Sprintf("a send of %d bytes with tag %#x to rank %d", m.size, tag, to.index)
	o := r.addOperation(&operation{name: name, onComplete: func(_ engine.Result, err error) {
		m.failed = err != nil
		clear(src)
	}})
	if !sync {
		o.request = member.TrySendShort(wire.TaggedChannel, tag, src, 0)
	}
	if !o.request.Started() {
		o.request = member.StartSend(wire.TaggedChannel, tag, src, 0, sync)
	}
}

func (r *rank) startRandomReceive() {
	class, _ := r.w.pickSize()
	r.startReceive(class, pick(r.w, r.pickPeer(), r.pickPeer(), nil))
}

func (r *rank) startReceive(class int, from *rank) {
	id, dst := r.w.newID(), make([]byte, sizeClasses[class].maxSize)
	source := engine.Source{Team: r.team, Mask: 0xff << classShift, Channel: wire.TaggedChannel}
	if from != nil {
		source.Member = r.team.Member(from.index)
	}
	name := fmt.Sprintf("receive %d, of size class %d", id, class)
	o := r.addOperation(&operation{name: name, optional: true, onComplete: func(actual engine.Result, err error) {
		if err == nil {
			r.checkReceived(id, class, from, actual, dst)
		} else {
			r.mayReorder[class] = true
		}
		clear(dst)
		r.releasedBuffers = append(r.releasedBuffers, dst)
	}})
	o.receiveSize = len(dst)
	o.request = source.StartRecv(uint64(class<<classShift), dst, len(dst), 1)
}

func (r *rank) checkReceived(receive, class int, from *rank, actual engine.Result, dst []byte) {
	i := slices.IndexFunc(r.sent, func(m *message) bool { return uint64(m.class<<classShift|m.id) == actual.Tag })
	r.w.check(i >= 0, "rank %d received %+v, which was not sent to it", r.index, actual)
	if i < 0 {
		return
	}
	m := r.sent[i]
	r.w.check(m.receive == 0, "rank %d received message %#x twice", r.index, actual.Tag)
	r.w.check(m.class == class && m.from.index == actual.From && cmp.Or(from, m.from) == m.from,
		"rank %d: %+v does not match its receive", r.index, actual)
	r.w.check(bytes.Equal(dst[:actual.Len], getPayload(m.id, m.size)), "rank %d received message %#x with wrong bytes", r.index, actual.Tag)
	m.receive = receive
}

// receiveRemaining starts a receive for each message that has not been received.
func (r *rank) receiveRemaining() {
	for _, m := range r.sent {
		if m.receive == 0 {
			r.startReceive(m.class, m.from)
		}
	}
}

func (r *rank) countMissingMessages() (missing int) {
	for _, m := range r.sent {
		if m.receive == 0 && !m.failed && !m.from.killed {
			missing++
		}
	}
	return missing
}

func (r *rank) checkMessages() {
	latest := map[[2]int]int{}
	for _, m := range r.sent {
		if stream := [2]int{m.from.index, m.class}; m.receive != 0 && !r.mayReorder[m.class] {
			r.w.check(m.receive > latest[stream], "rank %d: message %#x overtook an earlier one from rank %d", r.index, m.id, m.from.index)
			latest[stream] = m.receive
		}
	}
	for _, dst := range r.releasedBuffers {
		r.w.check(bytes.Count(dst, []byte{0}) == len(dst), "rank %d: a buffer was written after its operation had ended", r.index)
	}
}
