package engine

import (
	"context"

	"github.com/weft/weft/internal/device"
	"github.com/weft/weft/internal/memory"
	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/internal/wire"
)

// A long message from a device to another host offers its registered source in the RTS, as one from the host does. A receive
// on a device reads such a source as a get would, and then sends ATS. If the NIC cannot read it, the message is staged.

// canOfferDeviceSource is false for a peer outside the job, since a remote key outlives its message.
func (m *Member) canOfferDeviceSource() bool {
	return m.canOffloadBlocks(true) && m.conn.rma.features.LocalOnDevice && !m.conn.isExternal()
}

// registerSource returns the address of src, which has no regions if it cannot be registered. It must be called without the lock.
func registerSource(src device.Span) transport.RMAAddress {
	if src.Region.Acquire() != nil {
		return transport.RMAAddress{}
	}
	defer src.Region.Release()
	return transport.RMAAddress{Regions: src.Region.GetLocalRegions(), Offset: uint64(src.Offset)}
}

// readByNIC reads the payload that a receive on a device has claimed, or reports false. It releases the lock meanwhile.
func (e *Engine) readByNIC(ctx context.Context, o *op) (isRead bool, err error) {
	transfer, p := o.transfer, o.pipeline
	if transfer.source.Size&wire.Registered == 0 {
		return false, nil
	}
	p.sourceRegions, _ = memory.ParseRegions(p.sourceRegions[:0], transfer.sourceRegions) // splitSource has checked the length
	source := Location{Offset: transfer.source.Offset, Flags: memory.Registered, Regions: p.sourceRegions}
	p.read = transfer.member.newSpanAccess(NewAccess(source, p.Span, false))
	p.read.rewind()
	err = e.runUnlocked(func() (err error) {
		isRead, err = p.read.moveByNIC(ctx)
		return err
	})
	p.read.recycle()
	p.read = nil
	return isRead, err
}
