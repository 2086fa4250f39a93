package engine

import (
	"github.com/weft/weft/internal/arith"
	"github.com/weft/weft/internal/device"
	"github.com/weft/weft/internal/flowcontrol"
	"github.com/weft/weft/internal/layout"
	"github.com/weft/weft/internal/memory"
	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/internal/wire"
)

// fragmentedRMA is an RMA operation that takes many frames, each complete in itself: a put or get with layouts, or atomics on an
// array. Frames are made as the link takes them, and the target keeps no state for them.
type fragmentedRMA struct {
	kind wire.Kind
	at   Location
	// frame is the body that is next to be sent, or empty.
	frame []byte

	// For PutStrided and GetStrided: localCursor runs over local, and remoteCursor over the target's memory.
	local                     []byte
	localCursor, remoteCursor layout.Cursor
	localShape, remoteShape   StridedShape
	unit                      int
	// signal is in every frame of a put that has the flag wire.Signals. Its key is then not zero.
	signal wire.Signal
	// If they are offloaded, remote is the address of at, and isPacked is set if local is packed for the NIC.
	remote   transport.RMAAddress
	isPacked bool
	// isOffloadOnly is set if device memory is involved. If local stands for that, deviceAddress is its registration.
	isOffloadOnly bool
	deviceAddress transport.RMAAddress

	// For Atomic: what has not been sent, and where the outstanding responses will go.
	operand, compare, old []byte
}

// StridedShape is memory with the layout that selects from it. Length counts elements.
type StridedShape struct {
	Layout layout.Layout
	Length int
}

// StartStrided starts to copy what localShape selects of local to what remote selects of the member's memory, or with gather
// set, in the other direction. The layouts have been validated. A put with a signal ends once local may be reused.
func (m *Member) StartStrided(
	at Location, remote StridedShape, local []byte, localShape StridedShape, unit int, gather bool, signal *Signal,
) Request {
	if at.Flags&memory.OnDevice != 0 || signal.isOnDevice() {
		return m.StartAccess(NewAccess(at, device.HostSpan(local), !gather).WithShapes(remote, localShape, unit).WithSignal(signal))
	}
	meta := wire.Meta(wire.PutStrided, wire.RMAChannel, 0)
	if gather {
		meta = wire.Meta(wire.GetStrided, wire.RMAChannel, 0)
	} else if signal != nil {
		meta |= wire.NoAck | signal.getFlags()
	}
	m.e.mu.lock()
	defer m.e.unlockAndHandOff()
	o := m.newFragmented(meta, at)
	s := o.fragments
	s.local, s.localShape, s.remoteShape, s.unit = local, localShape, remote, unit
	s.rewind()
	if signal != nil {
		s.signal = signal.encode()
	}
	if signal != nil || !m.tryOffloadStrided(o) {
		m.submitRMA(o)
	}
	return m.e.requests.newRequest(o)
}

// rewind puts the cursors at the start of their layouts.
func (s *fragmentedRMA) rewind() {
	s.localCursor.Reset(&s.localShape.Layout, s.localShape.Length, s.unit)
	s.remoteCursor.Reset(&s.remoteShape.Layout, s.remoteShape.Length, s.unit)
}

// StartAtomics starts to apply f to consecutive elements. compare and old are nil or as long as operand. If noAck is set, the
// request ends once operand may be reused.
func (m *Member) StartAtomics(at Location, f arith.Function, operand, compare, old []byte, noAck bool) Request {
	m.e.mu.lock()
	defer m.e.unlockAndHandOff()
	o := m.newFragmented(wire.Meta(wire.Atomic, wire.RMAChannel, uint16(f))|flagIf(old != nil, wire.Fetches)|flagIf(noAck,
		wire.NoAck), at)
	s := o.fragments
	s.operand, s.compare, s.old = operand, compare, old
	return m.e.requests.newRequest(m.submitRMA(o))
}

func (m *Member) newFragmented(meta uint64, at Location) *op {
	e := m.e
	o := m.newRMA(meta, at, 0)
	o.fragments = e.rma.freeFragments.Get()
	if o.fragments == nil {
		o.fragments = new(fragmentedRMA)
	}
	o.fragments.kind, o.fragments.at = o.header.Kind(), at
	return o
}

func (e *Engine) recycleFragmented(s *fragmentedRMA) {
	const maxKept = 64
	*s = fragmentedRMA{frame: s.frame[:0]}
	e.rma.freeFragments.Put(s, maxKept)
}

// prepareFrame makes the next frame of o, unless it is made, and sets its cost and whether more follow.
func (s *fragmentedRMA) prepareFrame(o *op) {
	if len(s.frame) > 0 {
		return
	}
	if s.frame == nil {
		s.frame = make([]byte, 0, wire.MaxBody)
	}
	var response int
	var more bool
	if s.kind == wire.Atomic {
		response, more = s.nextAtomicFragment()
	} else {
		response, more = s.nextStridedFragment()
	}
	o.cost, o.header.Meta = flowcontrol.FrameCost+response, o.header.Meta&^wire.More|flagIf(more, wire.More)
}

func (s *fragmentedRMA) nextAtomicFragment() (response int, more bool) {
	size := min(len(s.operand), wire.MaxInline/2)
	s.frame = append(wire.RemoteRange{Key: s.at.Key, Offset: s.at.Offset, Size: uint64(size)}.Append(s.frame), s.operand[:size]...)
	s.operand = s.operand[size:]
	s.at.Offset += uint64(size)
	if s.compare != nil {
		s.frame, s.compare = append(s.frame, s.compare[:size]...), s.compare[size:]
	}
	if s.old != nil {
		response = size
	}
	return response, len(s.operand) > 0
}

func (s *fragmentedRMA) nextStridedFragment() (response int, more bool) {
	frame := s.frame[:wire.RemoteRangeSize]
	if s.signal.Key != 0 {
		frame = s.signal.Append(frame)
	}
	frame, covered := s.remoteCursor.Describe(frame, wire.MaxInline)
	wire.RemoteRange{Key: s.at.Key, Offset: s.at.Offset, Size: uint64(covered)}.Append(frame[:0])
	if s.kind == wire.GetStrided {
		s.frame = frame
		return covered, s.remoteCursor.Left() > 0
	}
	s.frame = frame[:len(frame)+covered]
	s.localCursor.Pack(s.frame[len(frame):], s.local)
	return 0, s.remoteCursor.Left() > 0
}

// consumeResponse takes the next part of the response, and reports whether that much was expected.
func (s *fragmentedRMA) consumeResponse(result []byte) bool {
	if s.kind == wire.GetStrided {
		if len(result) > s.localCursor.Left() {
			return false
		}
		s.localCursor.Unpack(s.local, result)
		return true
	}
	n := copy(s.old, result)
	s.old = s.old[n:]
	return n == len(result)
}

func (s *fragmentedRMA) isAnswered() bool {
	return len(s.old) == 0 && (s.kind == wire.Atomic || s.localCursor.Left() == 0)
}
