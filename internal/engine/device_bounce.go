package engine

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/weft/weft/internal/device"
	"github.com/weft/weft/internal/layout"
	"github.com/weft/weft/internal/transport"
)

// If a link cannot stop its NIC, the origin's side of an Access is a pair of bounce buffers on the device. The device packs
// or unpacks one while the NIC moves the other. A canceled operation then touches only memory that weft owns.

const (
	bounceDepth = 2
	// maxPeerBounceBuffers bounds a connection's bounce buffers, so that a slow peer leaves some for the others.
	maxPeerBounceBuffers = 4 * bounceDepth
)

// bounceSlots counts a connection's accesses that have bounce buffers, and queues the others.
type bounceSlots struct {
	usedCount int
	// canceledCount counts the canceled parts that the link has not reported. Each still occupies a buffer.
	canceledCount int
	waiters       []*waiter
}

func (s *bounceSlots) hasFreeSlot() bool {
	return (s.usedCount+1)*bounceDepth+s.canceledCount <= maxPeerBounceBuffers
}

// acquireBounceSlot takes the lock.
func (m *Member) acquireBounceSlot(ctx context.Context, s *bounceSlots) (err error) {
	e := m.e
	e.mu.lock()
	defer e.unlockAndHandOff()
	w := e.waiters.allocate()
	s.waiters = append(s.waiters, w)
	for err == nil && !s.hasFreeSlot() {
		err = e.wait(ctx, &waitCondition{waiter: w, expectedConn: m.conn}, s.hasFreeSlot)
	}
	index := slices.Index(s.waiters, w)
	s.waiters = slices.Delete(s.waiters, index, index+1)
	e.waiters.release(w)
	if err == nil {
		s.usedCount++
	}
	e.offerBounceSlot(s)
	return err
}

func (e *Engine) offerBounceSlot(s *bounceSlots) {
	if len(s.waiters) > 0 && s.hasFreeSlot() {
		e.waiters.wake(s.waiters[0])
	}
}

// moveByBounceBuffers is moveByNIC for a link that needs them.
func (a *spanAccess) moveByBounceBuffers(ctx context.Context, slots *bounceSlots) (bool, error) {
	e, d := a.member.e, a.local.Region.Device
	if !hasLongRuns(a.remoteBytes.Cursor) {
		return false, nil
	}
	if err := a.member.acquireBounceSlot(ctx, slots); err != nil {
		return false, err
	}
	defer e.RunLocked(func() {
		slots.usedCount--
		e.offerBounceSlot(slots)
	})
	buffers := make([]*device.Region, 0, bounceDepth)
	for len(buffers) < bounceDepth && len(buffers)*device.BounceBufferSize < a.remoteBytes.Cursor.Left() {
		buffer := d.GetBounceBuffer()
		if buffer == nil {
			break
		}
		buffers = append(buffers, buffer)
	}
	if len(buffers) == 0 {
		return false, nil
	}
	err := a.moveBouncedParts(ctx, buffers)
	for _, buffer := range buffers {
		d.PutBounceBuffer(buffer)
	}
	if errors.Is(err, errNotOffloaded) {
		a.rewind()
		return false, nil
	}
	return true, err
}

// moveBouncedParts keeps a part in flight for each of buffers. cancelOps finds their requests in a.parts.
func (a *spanAccess) moveBouncedParts(ctx context.Context, buffers []*device.Region) (err error) {
	var spans [bounceDepth]device.Span
	startedCount, remote := 0, &a.remoteBytes.Cursor
	for finishedCount := 0; finishedCount < startedCount || err == nil && remote.Left() > 0; {
		if i := startedCount % len(buffers); err == nil && startedCount-finishedCount < len(buffers) && remote.Left() > 0 {
			spans[i] = buffers[i].Span().Slice(0, min(remote.Left(), device.BounceBufferSize))
			a.parts[i].request, err = a.startBouncedPart(ctx, spans[i])
			startedCount++
		} else {
			i = finishedCount % len(buffers)
			err = a.finishBouncedPart(ctx, &a.parts[i], spans[i], err)
			finishedCount++
		}
	}
	return err
}

func (a *spanAccess) startBouncedPart(ctx context.Context, bounce device.Span) (Request, error) {
	proxy, err := bounce.Proxy()
	if err == nil && a.isPut {
		err = a.copyBounced(ctx, bounce)
	}
	if err != nil {
		return Request{}, err
	}
	address := transport.RMAAddress{Regions: bounce.Region.GetLocalRegions()}
	return a.startOffload(proxy, address, selectWhole(bounce).Cursor, takeBytes(&a.remoteBytes.Cursor, bounce.Size)), nil
}

// finishBouncedPart is finishPart. Before the access is repeated with staging, a part must end, and not only be canceled:
// its data could otherwise arrive after that of a later put.
func (a *spanAccess) finishBouncedPart(ctx context.Context, part *accessPart, bounce device.Span, err error) error {
	isRepeated := errors.Is(err, errNotOffloaded)
	if err != nil && !isRepeated {
		part.request.Cancel()
	}
	_, partErr := part.request.Wait(ctx)
	part.request = Request{}
	if isRepeated {
		return cmp.Or(partErr, err)
	}
	if err = cmp.Or(err, partErr); err != nil || a.isPut {
		return err
	}
	return a.copyBounced(ctx, bounce)
}

// copyBounced copies between bounce and the next local bytes.
func (a *spanAccess) copyBounced(ctx context.Context, bounce device.Span) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	packed := selectWhole(bounce)
	local := device.Selection{Span: a.local, Cursor: takeBytes(&a.localBytes.Cursor, bounce.Size)}
	if a.isPut {
		return device.CopySelection(ctx, &packed, &local)
	}
	return device.CopySelection(ctx, &local, &packed)
}

func selectWhole(span device.Span) (s device.Selection) {
	s.Span = span
	s.Cursor.Reset(&layout.Layout{}, span.Size, 1)
	return s
}

// takeBytes advances cursor by size bytes, and returns a cursor over those.
func takeBytes(cursor *layout.Cursor, size int) layout.Cursor {
	taken := *cursor
	taken.Limit(size)
	for size > 0 {
		_, run := cursor.PeekRun()
		cursor.SkipRun(min(run, size))
		size -= min(run, size)
	}
	return taken
}
