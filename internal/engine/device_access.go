package engine

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"

	"github.com/weft/weft/internal/device"
	"github.com/weft/weft/internal/layout"
	"github.com/weft/weft/internal/list"
	"github.com/weft/weft/internal/memory"
	"github.com/weft/weft/internal/wire"
)

// Access is a put or get with device memory at either end. It is one copy if this rank can import or map the target's
// segment. Otherwise it is divided into chunks, which travel as ordinary puts and gets of host memory, pipelineDepth at a time.
type Access struct {
	at    Location
	local device.Span
	isPut bool
	// The shapes count elements of unit bytes.
	remoteShape, localShape StridedShape
	unit                    int
	signal                  Signal
	hasSignal               bool
	// Target maps the target's segment, and SignalTarget that of the signal. Either may be nil.
	Target, SignalTarget Mapper
}

// Mapper accesses a segment of host memory through a mapping.
type Mapper interface {
	// Map returns nil if the segment must be accessed through the engine.
	Map(ctx context.Context) (*memory.Mapping, error)
	// FinishAccess follows a copy of size bytes to or from m.
	FinishAccess(m *memory.Mapping, wrote bool, size int) error
	ApplySignal(m *memory.Mapping, signal Signal) error
}

// NewAccess returns a contiguous put from local, or a get to it.
func NewAccess(at Location, local device.Span, isPut bool) Access {
	whole := StridedShape{Length: local.Size}
	return Access{at: at, local: local, isPut: isPut, remoteShape: whole, localShape: whole, unit: 1}
}

// WithShapes returns an access to what validated layouts select.
func (a Access) WithShapes(remote, local StridedShape, unit int) Access {
	a.remoteShape, a.localShape, a.unit = remote, local, unit
	return a
}

// WithSignal returns an access that applies signal, unless that is nil, once the data has been delivered.
func (a Access) WithSignal(signal *Signal) Access {
	if signal != nil {
		a.signal, a.hasSignal = *signal, true
	}
	return a
}

// needsAccess reports whether a contiguous put or get of size bytes is too long for one request.
func (at Location) needsAccess(size int) bool {
	return at.Flags&memory.OnDevice != 0 && size > device.ChunkSize
}

// isOnDevice reports false of a nil signal.
func (s *Signal) isOnDevice() bool { return s != nil && s.At.Flags&memory.OnDevice != 0 }

// spanAccess is an Access in progress. It is reused.
type spanAccess struct {
	Access
	member *Member
	// The offsets of remoteBytes are from Access.at.
	localBytes, remoteBytes device.Selection
	parts                   [pipelineDepth]accessPart
	operand                 [8]byte
	// isLocalContiguous is set if the local bytes are one run of host memory, which needs no staging.
	isLocalContiguous bool
	// id is nonzero while node is in the member's startedAccesses.
	id   uint64
	node list.Node[spanAccess]
}

// accessPart is one chunk of an access.
type accessPart struct {
	request Request
	// data is part of chunk, unless the access isLocalContiguous.
	data   []byte
	chunk  device.Chunk
	blocks []layout.Span
}

func (m *Member) newSpanAccess(access Access) *spanAccess {
	a, _ := m.e.devices.accesses.Get().(*spanAccess)
	if a == nil {
		a = new(spanAccess)
		a.node.Item = a
	}
	a.Access, a.member = access, m
	return a
}

// RunAccess makes an access, and returns once it has taken effect.
func (m *Member) RunAccess(ctx context.Context, access Access) error {
	_, err := m.newSpanAccess(access).run(ctx, ctx)
	return err
}

// StartAccess is the non-blocking form of RunAccess. A flush waits for it.
func (m *Member) StartAccess(access Access) Request {
	a := m.newSpanAccess(access)
	m.e.RunLocked(func() {
		a.id = m.e.requests.newID()
		m.startedAccesses.PushBack(&a.node)
		m.markUnflushed()
		m.team.markRMAPending()
	})
	return m.e.startDeviceTask(a)
}

// waitForAccesses waits for the accesses that have been started so far.
func (m *Member) waitForAccesses(ctx context.Context, scope Scope) error {
	lastID := m.e.requests.lastID
	return m.e.wait(ctx, &waitCondition{}, func() bool {
		return m.startedAccesses.Empty() || m.startedAccesses.Front().Item.id > lastID || m.team.checkRevoked(scope) != nil
	})
}

func (a *spanAccess) run(ctx, _ context.Context) (Result, error) {
	m, e := a.member, a.member.e
	err := a.waitUntilReady(ctx)
	if err == nil {
		err = a.moveData(ctx)
	}
	if err == nil && a.hasSignal {
		err = a.applySignal(ctx)
	}
	if a.id != 0 {
		e.mu.lock()
		m.startedAccesses.Remove(&a.node)
		e.waiters.signalChange()
		e.unlockAndHandOff()
	}
	a.recycle()
	return Result{}, err
}

func (a *spanAccess) recycle() {
	e := a.member.e
	a.Access, a.member, a.id, a.localBytes, a.remoteBytes = Access{}, nil, 0, device.Selection{}, device.Selection{}
	e.devices.accesses.Put(a)
}

// getTargetErr returns why the target cannot be accessed, as a message to it would. It needs no lock.
func (a *spanAccess) getTargetErr() error {
	if err := a.member.team.endErr.Load(); err != nil {
		return *err
	}
	return a.member.Err()
}

// waitUntilReady waits for the work that the local span is ordered after, unless the target becomes inaccessible first.
func (a *spanAccess) waitUntilReady(ctx context.Context) error {
	if a.local.Ready() {
		return a.getTargetErr()
	}
	e := a.member.e
	err := e.WaitUntil(ctx, nil, func() bool { return a.local.Resolved() || a.getTargetErr() != nil })
	if err = cmp.Or(err, a.getTargetErr()); err != nil {
		return err
	}
	return e.WaitReady(ctx, a.local)
}

func (a *spanAccess) cancelOps() {
	for i := range a.parts {
		a.parts[i].request.Cancel()
	}
}

func (a *spanAccess) rewind() {
	a.localBytes.Span = a.local
	a.localBytes.Cursor.Reset(&a.localShape.Layout, a.localShape.Length, a.unit)
	a.remoteBytes.Cursor.Reset(&a.remoteShape.Layout, a.remoteShape.Length, a.unit)
}

func (a *spanAccess) getRemoteSize() int { return a.remoteShape.Length * a.unit }

func (a *spanAccess) moveData(ctx context.Context) error {
	a.rewind()
	size := a.localBytes.Cursor.Left()
	if size == 0 {
		return nil
	}
	if a.local.Region != nil && a.at.Flags&memory.Importable != 0 {
		if isCopied, err := a.copyImported(ctx); isCopied || err != nil {
			return err
		}
		a.rewind()
	}
	mapping, err := mapSegment(ctx, a.Target)
	switch {
	case err != nil:
		return err
	case mapping == nil:
		if isMoved, err := a.moveByNIC(ctx); isMoved || err != nil {
			return err
		}
		return a.moveChunks(ctx)
	}
	err = a.copyDirectly(ctx, device.HostSpan(mapping.Bytes[a.at.Offset:][:a.getRemoteSize()]))
	return cmp.Or(err, a.Target.FinishAccess(mapping, a.isPut, size))
}

func mapSegment(ctx context.Context, mapper Mapper) (*memory.Mapping, error) {
	if mapper == nil {
		return nil, nil
	}
	return mapper.Map(ctx)
}

func (a *spanAccess) copyDirectly(ctx context.Context, remote device.Span) error {
	a.remoteBytes.Span = remote
	if a.isPut {
		return device.CopySelection(ctx, &a.remoteBytes, &a.localBytes)
	}
	return device.CopySelection(ctx, &a.localBytes, &a.remoteBytes)
}

// copyImported copies between devices, and reports false if it cannot.
func (a *spanAccess) copyImported(ctx context.Context) (bool, error) {
	m, e, local := a.member, a.member.e, a.local.Region
	e.mu.lock()
	found := e.findImport(m.conn, local.Device, a.at.Key)
	err := e.wait(ctx, &waitCondition{}, func() bool { return found.isResolved() || local.CachedErr() != nil || a.getTargetErr() != nil })
	e.unlockAndHandOff()
	err = cmp.Or(err, a.getTargetErr())
	remote := found.getSpan(a.at.Offset, a.getRemoteSize())
	_, remoteRun := a.remoteBytes.Cursor.PeekRun()
	if err != nil || remote.Region == nil || remote.Region.IsCopyOnly && remoteRun < a.remoteBytes.Cursor.Left() {
		return false, err
	}
	err = a.copyDirectly(ctx, remote)
	if errors.Is(err, device.ErrRegionClosed) {
		// If it is the member's segment that has closed, its engine reports that.
		return false, local.CachedErr()
	}
	return true, cmp.Or(err, m.Err())
}

func (a *spanAccess) moveChunks(ctx context.Context) (err error) {
	_, localRun := a.localBytes.Cursor.PeekRun()
	a.isLocalContiguous = a.local.Region == nil && localRun == a.localBytes.Cursor.Left()
	startedCount := 0
	for finishedCount := 0; finishedCount < startedCount || err == nil && a.remoteBytes.Cursor.Left() > 0; {
		if err == nil && startedCount-finishedCount < pipelineDepth && a.remoteBytes.Cursor.Left() > 0 {
			err = a.startPart(ctx, &a.parts[startedCount%pipelineDepth])
			startedCount++
		} else {
			err = a.finishPart(ctx, &a.parts[finishedCount%pipelineDepth], err)
			finishedCount++
		}
	}
	for i := range a.parts {
		a.parts[i].chunk.Release()
		a.parts[i].data, a.parts[i].request = nil, Request{}
	}
	return err
}

// takeBlocks sets part.blocks to the next runs of the target that one request can name, and returns their size.
func (a *spanAccess) takeBlocks(part *accessPart) (size int) {
	cursor, maxSize := &a.remoteBytes.Cursor, device.ChunkSize
	if a.isLocalContiguous && a.at.Flags&memory.OnDevice == 0 {
		maxSize = cursor.Left()
	}
	part.blocks = part.blocks[:0]
	for cursor.Left() > 0 && size < maxSize && len(part.blocks) < wire.MaxBlockCount {
		offset, run := cursor.PeekRun()
		run = min(run, maxSize-size)
		cursor.SkipRun(run)
		part.blocks = append(part.blocks, layout.Span{Index: offset, Len: run})
		size += run
	}
	return size
}

func (a *spanAccess) startPart(ctx context.Context, part *accessPart) error {
	m, maxSize := a.member, min(a.remoteBytes.Cursor.Left(), device.ChunkSize)
	size := a.takeBlocks(part)
	part.request = Request{}
	switch {
	case a.isLocalContiguous:
		run, _ := a.localBytes.TakeContiguous(size)
		part.data = run.Host
	case part.chunk.Bytes != nil:
	case a.local.Region == nil:
		part.chunk = device.GetPageableChunk(&m.e.Buffers, maxSize)
	default:
		part.chunk = a.local.Region.Device.GetChunk(maxSize)
	}
	if !a.isLocalContiguous {
		part.data = part.chunk.Bytes[:size]
	}
	err := ctx.Err()
	if err == nil && !a.isLocalContiguous && a.isPut {
		err = a.localBytes.Pack(ctx, part.data)
	}
	if err != nil {
		return err
	}
	start := a.at
	start.Offset += uint64(part.blocks[0].Index)
	switch {
	case len(part.blocks) == 1 && a.isPut:
		part.request = m.StartPut(start, part.data, false, nil)
	case len(part.blocks) == 1:
		part.request = m.StartGet(part.data, start)
	case a.at.Flags&memory.OnDevice != 0:
		part.request = m.startBlocks(a.at, part.blocks, part.data, a.isPut)
	default:
		remote := StridedShape{layout.Vector(part.blocks), a.getRemoteSize()}
		part.request = m.StartStrided(a.at, remote, part.data, StridedShape{Length: size}, 1, !a.isPut, nil)
	}
	return nil
}

// finishPart waits for a part, or cancels it if the access has failed with err. It returns the access's error.
func (a *spanAccess) finishPart(ctx context.Context, part *accessPart, err error) error {
	if err != nil {
		part.request.Cancel()
	}
	_, partErr := part.request.Wait(ctx)
	if err = cmp.Or(err, partErr); err != nil || a.isPut || a.isLocalContiguous {
		return err
	}
	if err = ctx.Err(); err != nil {
		return err
	}
	return a.localBytes.Unpack(ctx, part.data)
}

// startBlocks starts one request for blocks of a device segment, whose offsets are from at.
func (m *Member) startBlocks(at Location, blocks []layout.Span, data []byte, isPut bool) Request {
	m.e.mu.lock()
	defer m.e.unlockAndHandOff()
	var o *op
	if isPut {
		o = m.newRMA(wire.Meta(wire.Put, wire.RMAChannel, wire.HasBlocks)|wire.More, at, len(data))
		o.buf, o.remaining = data, len(data)
	} else {
		o = m.newRMA(wire.Meta(wire.Get, wire.RMAChannel, wire.HasBlocks), at, len(data))
		o.response = data
	}
	for _, block := range blocks {
		o.protocolHeader = wire.AppendBlock(o.protocolHeader, at.Offset+uint64(block.Index), uint32(block.Len))
	}
	return m.e.requests.newRequest(m.submitRMA(o))
}

func (a *spanAccess) applySignal(ctx context.Context) error {
	mapping, err := mapSegment(ctx, a.SignalTarget)
	switch {
	case err != nil:
		return err
	case mapping != nil:
		return a.SignalTarget.ApplySignal(mapping, a.signal)
	}
	binary.NativeEndian.PutUint64(a.operand[:], a.signal.Operand)
	_, err = a.member.StartAtomics(a.signal.At, a.signal.Function, a.operand[:], nil, nil, false).Wait(ctx)
	return err
}
