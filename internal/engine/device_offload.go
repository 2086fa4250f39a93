package engine

import (
	"context"
	"errors"

	"github.com/weft/weft/internal/layout"
	"github.com/weft/weft/internal/memory"
	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/internal/wire"
)

// If the memory at both ends is registered, a NIC makes an Access as it does a put or get with layouts (GPUDirect RDMA). Such an
// operation cannot be repeated as a message, so if the NIC fails it, the access starts again with staging.

var errNotOffloaded = errors.New("the NIC has not made the access")

// moveByNIC reports false if the access must be staged.
func (a *spanAccess) moveByNIC(ctx context.Context) (bool, error) {
	m, r := a.member, a.local.Region
	if a.at.Flags&(memory.Registered|memory.RemoteKeyOnRequest) == 0 || (a.at.Flags&memory.OnDevice == 0 && r == nil) {
		return false, nil
	}
	switch link := m.findDeviceRMA(); {
	case link == nil || r != nil && !link.features.LocalOnDevice:
		return false, nil
	case r != nil && link.features.NeedsBounceBuffer:
		return a.moveByBounceBuffers(ctx, &link.bounceSlots)
	}
	local, err := a.local.Proxy()
	if err != nil {
		return false, err
	}
	var deviceAddress transport.RMAAddress
	if r != nil {
		if err := r.Acquire(); err != nil {
			return false, err
		}
		defer r.Release()
		deviceAddress = transport.RMAAddress{Regions: r.GetLocalRegions(), Offset: uint64(a.local.Offset)}
		if deviceAddress.Regions == nil || !hasLongRuns(a.localBytes.Cursor) {
			return false, nil
		}
	}
	// cancelOps finds the request there.
	a.parts[0].request = a.startOffload(local, deviceAddress, a.localBytes.Cursor, a.remoteBytes.Cursor)
	_, err = a.parts[0].request.Wait(ctx)
	a.parts[0].request = Request{}
	if errors.Is(err, errNotOffloaded) {
		return false, nil
	}
	if err == nil && !a.isPut && r != nil && r.Device.HasHeldStream() {
		// CUDA orders a NIC's writes before the work that is submitted later, but a held stream has its work already.
		chunk := r.Device.GetChunk(1)
		defer chunk.Release()
		err = a.local.Slice(0, 1).Download(ctx, chunk.Bytes)
	}
	return true, err
}

// findDeviceRMA returns nil unless the member's link can access device memory. It takes the lock.
func (m *Member) findDeviceRMA() *offloadState {
	m.e.mu.lock()
	defer m.e.unlockAndHandOff()
	if !m.canOffloadBlocks(true) {
		return nil
	}
	return m.conn.rma
}

// startOffload starts to move what the cursors have left.
func (a *spanAccess) startOffload(local []byte, deviceAddress transport.RMAAddress, localCursor, remoteCursor layout.Cursor) Request {
	m, kind := a.member, wire.GetStrided
	if a.isPut {
		kind = wire.PutStrided
	}
	m.e.mu.lock()
	defer m.e.unlockAndHandOff()
	o := m.newFragmented(wire.Meta(kind, wire.RMAChannel, 0), a.at)
	s := o.fragments
	s.local, s.localCursor, s.remoteCursor = local, localCursor, remoteCursor
	s.isOffloadOnly, s.deviceAddress = true, deviceAddress
	if !m.tryOffloadStrided(o) {
		m.e.failOp(o, errNotOffloaded)
	}
	return m.e.requests.newRequest(o)
}
