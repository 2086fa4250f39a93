package engine

import (
	"context"

	"github.com/weft/weft/internal/device"
)

// A short copy takes less time than the wait for it. So a receive that copies from a node-local peer's device also makes the
// copies of that peer's other claimed messages, and waits once. If that fails, each receive makes its own copy.

// maxBatchedSize bounds a copy, and so the time for which a canceled receive waits for its batch.
const maxBatchedSize = 1 << 20

// fetchBatch is the receives whose copies share a wait. The first one's goroutine makes them.
type fetchBatch struct {
	receives []*pipeline
	dst, src []device.Span
}

// offerToBatch lets another receive make the copy of one that has claimed a transfer, until leaveBatch.
func (e *Engine) offerToBatch(p *pipeline, transfer *inboundTransfer) {
	if transfer.isOnPeerDevice() && transfer.size <= maxBatchedSize && p.fetcher == nil {
		p.isOffered, p.offerNode.Item = true, p
		e.devices.offered.PushBack(&p.offerNode)
	}
}

func (e *Engine) withdrawOffer(p *pipeline) {
	if p.isOffered {
		p.isOffered = false
		e.devices.offered.Remove(&p.offerNode)
	}
}

// leaveBatch returns once no other receive will access the span of p. It may release the lock.
func (e *Engine) leaveBatch(p *pipeline) {
	e.withdrawOffer(p)
	if p.isBatched {
		p.isBatched = false
		e.unlockAndHandOff()
		p.batchCopy.Wait()
		e.mu.lock()
	}
}

// fetchInBatch copies from src, unless that has been done. It releases the lock meanwhile.
func (e *Engine) fetchInBatch(ctx context.Context, p *pipeline, src device.Span) error {
	b := &p.batch
	mayLead := p.isOffered && !p.Overlaps(src)
	e.withdrawOffer(p)
	if mayLead && !e.devices.offered.Empty() {
		e.collectBatch(p, src)
	}
	p.isBatched = false
	return e.runUnlocked(func() error {
		if len(b.receives) > 1 {
			p.batchCopy.Add(1)
			b.run(ctx)
		}
		b.reset()
		p.batchCopy.Wait()
		if p.isFetched {
			return nil
		}
		return p.fetch(ctx, src)
	})
}

func (e *Engine) collectBatch(first *pipeline, firstSrc device.Span) {
	b, c, d := &first.batch, first.op.transfer.conn, first.Region.Device
	b.add(first, first.Span, firstSrc)
	node := e.devices.offered.Front()
	for range device.MaxBatchCount - 1 {
		if node == nil {
			return
		}
		p := node.Item
		node = node.Next()
		transfer := p.op.transfer
		if !p.op.hasClaimedTransfer() || transfer.conn != c || p.Region.Device != d || !p.Ready() {
			continue
		}
		dst, src := p.Slice(0, transfer.size), e.findImport(c, d, transfer.source.Key).getSpan(transfer.source.Offset, transfer.size)
		if src.Region != nil && !dst.Overlaps(src) {
			e.withdrawOffer(p)
			p.isBatched = true
			p.batchCopy.Add(1)
			b.add(p, dst, src)
		}
	}
}

func (b *fetchBatch) add(p *pipeline, dst, src device.Span) {
	b.receives, b.dst, b.src = append(b.receives, p), append(b.dst, dst), append(b.src, src)
}

func (b *fetchBatch) run(ctx context.Context) {
	err := device.CopyBatch(ctx, b.dst, b.src)
	for _, p := range b.receives {
		p.isFetched = err == nil
		p.batchCopy.Done()
	}
}

func (b *fetchBatch) reset() {
	clear(b.receives)
	clear(b.dst)
	clear(b.src)
	b.receives, b.dst, b.src = b.receives[:0], b.dst[:0], b.src[:0]
}
