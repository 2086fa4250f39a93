package multipath

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/internal/wire"
)

const (
	step          = time.Millisecond
	socketBuffer  = 256 << 10
	testKeepAlive = 5 * time.Second
)

// mockPath carries rate bytes in each step and direction, and at most flowCap of them for one link.
type mockPath struct {
	rate, flowCap int
	isDown        bool
	links         []*mockLink
	carriedBytes  int
}

// advance moves the bytes of one step. Each link gets an equal share of what the others leave.
func (p *mockPath) advance() {
	const quantum = 1 << 10
	p.links = slices.DeleteFunc(p.links, func(l *mockLink) bool { return l.isClosed && l.peer.isClosed })
	for _, l := range p.links {
		l.silence += step
		if !p.isDown {
			l.silence, l.stepBytes = 0, 0
		} else if l.silence >= testKeepAlive && l.err == nil {
			l.err = transport.PathError{Cause: fmt.Errorf("%w: keep-alive", transport.ErrDisconnected), Silence: testKeepAlive}
		}
	}
	for side := range 2 {
		for left, hasMoved := p.rate, !p.isDown; left > 0 && hasMoved; {
			hasMoved = false
			for _, l := range p.links {
				if l.side == side && (p.flowCap == 0 || l.stepBytes < p.flowCap) {
					size := l.move(quantum)
					l.stepBytes += size
					left, p.carriedBytes, hasMoved = left-size, p.carriedBytes+size, hasMoved || size > 0
				}
			}
		}
	}
}

type mockFrame struct {
	header wire.Header
	body   []byte
	// arrived counts its bytes, with the header's, that have reached the peer, and taken those of the body that it has read.
	arrived, taken int
}

// mockLink is a reliable link, like a TCP connection. It panics on a call that breaks the contract of transport.Link.
type mockLink struct {
	peer      *mockLink
	side, nic int
	network   *network
	// frames have been sent by peer, and frames[:arrivedCount] have arrived in full.
	frames                           []*mockFrame
	arrivedCount, bufferedBytes      int
	stepBytes, pollCount             int
	silence                          time.Duration
	isClosed, isBlocked, hasReceived bool
	// hasEOF is set once the end of the connection has arrived. mayFill is set while a Data frame is partly returned.
	hasEOF, mayFill bool
	err             error
	lastBody        []byte
	sentKinds       map[wire.Kind]int
	mockNIC
}

func (l *mockLink) move(limit int) int {
	to := l.peer
	if to.arrivedCount == len(to.frames) {
		to.hasEOF = l.isClosed
		return l.moveRMA(limit)
	}
	f := to.frames[to.arrivedCount]
	size := min(limit, wire.HeaderSize+len(f.body)-f.arrived)
	f.arrived += size
	if f.arrived == wire.HeaderSize+len(f.body) {
		to.arrivedCount++
	}
	return size
}

func (l *mockLink) Capabilities() transport.Capabilities {
	c := transport.Capabilities{Transport: "mock", Interface: l.network.ends[l.side], MaxChunkSize: l.network.chunkSize, NIC: l.nic}
	if l.network.hasBuffers {
		c.Buffers = l
	}
	return c
}

func (l *mockLink) checkOpen() {
	if l.isClosed {
		panic("a member was used after Close")
	}
}

func (l *mockLink) Send(h wire.Header, body []byte) transport.SendResult {
	l.checkOpen()
	if len(body) > l.network.chunkSize || h.Kind() != wire.Data && len(body) > wire.MaxBody {
		panic(fmt.Sprintf("a frame of kind %d has a body of %d bytes", h.Kind(), len(body)))
	}
	if l.peer.bufferedBytes >= socketBuffer {
		l.isBlocked = true
		return transport.WouldBlock
	}
	l.sentKinds[h.Kind()]++
	l.peer.frames = append(l.peer.frames, &mockFrame{header: h, body: bytes.Clone(body)})
	l.peer.bufferedBytes += wire.HeaderSize + len(body)
	return transport.Sent
}

func (l *mockLink) Append(h wire.Header, body []byte) transport.SendResult { return l.Send(h, body) }

// getReadable returns the unread part of the first frame that has arrived, and reports whether Next has it.
func (l *mockLink) getReadable() ([]byte, bool) {
	if len(l.frames) == 0 {
		return nil, false
	}
	f := l.frames[0]
	if l.arrivedCount > 0 {
		return f.body[f.taken:], true
	}
	part := f.body[f.taken:max(f.arrived-wire.HeaderSize, f.taken)]
	return part, f.header.Kind() == wire.Data && len(part) > 0
}

func (l *mockLink) consume(size int) {
	f := l.frames[0]
	f.taken += size
	l.mayFill = f.taken < len(f.body)
	if !l.mayFill {
		l.frames, l.arrivedCount, l.bufferedBytes = l.frames[1:], l.arrivedCount-1, l.bufferedBytes-wire.HeaderSize-len(f.body)
	}
}

func (l *mockLink) Next() (wire.Header, []byte) {
	l.checkOpen()
	l.pollCount++
	// A body is valid only until the next call.
	clear(l.lastBody)
	l.lastBody, l.mayFill, l.hasReceived = nil, false, false
	body, isReadable := l.getReadable()
	switch {
	case l.hasCompletion:
		l.hasCompletion = false
		return wire.Header{Meta: uint64(wire.RMACompletion)}, nil
	case isReadable:
		h := l.frames[0].header
		if h.Kind() == wire.Data && l.network.random.IntN(3) == 0 {
			body = body[:l.network.random.IntN(len(body))]
		}
		l.consume(len(body))
		l.lastBody = body
		return h.WithSize(len(body)), body
	case l.Err() != nil:
		return wire.Header{Meta: uint64(wire.LinkFailed)}, nil
	}
	return wire.Header{}, nil
}

func (l *mockLink) Take() (wire.Header, []byte) {
	if !l.hasReceived {
		return wire.Header{}, nil
	}
	return l.Next()
}

func (l *mockLink) Fill(dst []byte) int {
	body, _ := l.getReadable()
	if !l.mayFill || len(body) == 0 {
		return 0
	}
	size := copy(dst, body)
	l.consume(size)
	return size
}

func (l *mockLink) Err() error {
	if l.hasEOF {
		return transport.ErrDisconnected
	}
	return l.err
}

func (l *mockLink) Receive() bool {
	l.hasReceived = l.hasWork()
	return l.hasReceived
}

func (l *mockLink) hasWork() bool {
	_, isReadable := l.getReadable()
	return isReadable || l.Err() != nil || l.hasCompletion
}

func (l *mockLink) hasEvent() bool {
	return l.hasWork() || l.isBlocked && l.peer.bufferedBytes < socketBuffer
}

func (l *mockLink) Arm() transport.ArmResult {
	l.checkOpen()
	if l.hasEvent() {
		l.isBlocked = l.peer.bufferedBytes >= socketBuffer
		return transport.NotArmed
	}
	return transport.ArmedForRead
}

func (l *mockLink) Close() error {
	l.checkOpen()
	l.isClosed, l.operations = true, nil
	return nil
}

func (l *mockLink) IsPathUp() bool { return l.network.hasMonitor && l.silence == 0 }

func (*mockLink) Flush() bool                    { return true }
func (*mockLink) SetOwner(transport.Owner) error { return nil }
func (*mockLink) Disarm(bool)                    {}
func (*mockLink) RingDoorbell()                  {}

// mockNIC is the RMA of a mockLink. Offsets are into network.memory.
type mockNIC struct {
	operations    []*mockOperation
	completions   []*mockOperation
	lastContext   uint64
	hasCompletion bool
	// startErr is returned by StartRMA.
	startErr error
}

type mockOperation struct {
	transport.RMAOp
	movedBytes int
	err        error
}

var errOutOfRange = errors.New("remote access error")

func (l *mockLink) moveRMA(limit int) int {
	if len(l.operations) == 0 || l.peer.isClosed {
		return 0
	}
	o := l.operations[0]
	size := min(limit, len(o.Local)-o.movedBytes)
	if start := int(o.Remote.Offset) + o.movedBytes; start+size > len(l.network.memory) {
		o.err = errOutOfRange
	} else if local, remote := o.Local[o.movedBytes:][:size], l.network.memory[start:][:size]; o.Put {
		copy(remote, local)
	} else {
		copy(local, remote)
	}
	o.movedBytes += size
	if o.err != nil || o.movedBytes == len(o.Local) {
		l.complete(0)
	}
	return size
}

func (n *mockNIC) complete(index int) {
	n.completions, n.hasCompletion = append(n.completions, n.operations[index]), true
	n.operations = slices.Delete(n.operations, index, index+1)
}

// mockRMALink adds the methods of transport.RMA.
type mockRMALink struct{ *mockLink }

func (mockRMALink) RMAFeatures() transport.RMAFeatures {
	return transport.RMAFeatures{Blocks: true, Signal: true}
}

func (l mockRMALink) StartRMA(op transport.RMAOp) error {
	l.checkOpen()
	if op.Context <= l.lastContext || len(op.Local) == 0 {
		panic(fmt.Sprintf("an operation of %d bytes has the context %d after %d", len(op.Local), op.Context, l.lastContext))
	}
	l.lastContext = op.Context
	if l.startErr == nil {
		l.operations = append(l.operations, &mockOperation{RMAOp: op})
	}
	return l.startErr
}

func (l mockRMALink) PollRMA() (uint64, error) {
	l.checkOpen()
	if len(l.completions) == 0 {
		return 0, nil
	}
	index := l.network.random.IntN(len(l.completions))
	o := l.completions[index]
	l.completions = slices.Delete(l.completions, index, index+1)
	return o.Context, o.err
}

func (l mockRMALink) CancelRMA(context uint64) {
	l.checkOpen()
	if index := slices.IndexFunc(l.operations, func(o *mockOperation) bool { return o.Context == context }); index >= 0 {
		l.operations[index].err = errors.New("flushed")
		l.complete(index)
	}
}

// network is two ends and the paths between them, on a simulated clock.
type network struct {
	random                         *rand.Rand
	now                            time.Duration
	paths                          []*mockPath
	ends                           [2]*end
	shared                         resources
	chunkSize                      int
	hasBuffers, hasRMA, hasMonitor bool
	memory                         []byte
	dialCount                      int
}

// connect returns a link for the end side, and one for the other.
func (n *network) connect(path, side int) (local, remote transport.Link) {
	var links [2]transport.Link
	pair := [2]*mockLink{{side: side, nic: path}, {side: 1 - side, nic: path}}
	for i, l := range pair {
		l.network, l.peer, l.sentKinds = n, pair[1-i], map[wire.Kind]int{}
		n.paths[path].links = append(n.paths[path].links, l)
		links[i] = l
		if n.hasRMA {
			links[i] = mockRMALink{l}
		}
	}
	return links[0], links[1]
}

func getMock(m *member) *mockLink {
	if l, ok := m.link.(mockRMALink); ok {
		return l.mockLink
	}
	return m.link.(*mockLink)
}
