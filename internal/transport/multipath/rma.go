package multipath

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/weft/weft/internal/list"
	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/internal/wire"
)

const (
	// An operation of at least 2*minPieceSize bytes is striped. A piece takes an average member about stripeDuration.
	minPieceSize, maxPieceSize = 64 << 10, 1 << 20
	// maxFreeItems bounds the operations, and the pieces, that a link keeps for reuse.
	maxFreeItems = 256
)

// rmaLink is a Link whose members implement transport.RMA. An operation completes when all its pieces have, so a put is then
// in the peer's memory whichever NICs have carried it.
type rmaLink struct {
	*Link
	features transport.RMAFeatures
	// bulkBytes counts the bytes of striped pieces since the last tick.
	bulkBytes atomic.Int64
	// Each of these is set until Next has returned an RMACompletion for it.
	hasCompletion, needsProgress atomic.Bool

	// mu guards the rest and each memberRMA. It is also held to change Link.members and to close a member.
	mu sync.Mutex
	// Each operation that PollRMA has not returned is in active or in done.
	active, done list.List[operation]
	// waiting has the pieces that no member has.
	waiting        list.List[piece]
	lastContext    uint64
	freeOperations freeList[operation]
	freePieces     freeList[piece]
}

// memberRMA is a member's part of an rmaLink.
type memberRMA struct {
	rma               transport.RMA
	pieces            list.List[piece]
	pieceCount        atomic.Int32
	hasCompletedPiece atomic.Bool
	rmaLoad           load
}

type operation struct {
	node list.Node[operation]
	transport.RMAOp
	pieceCount int
	// err is that of the first piece to fail. No further piece starts then.
	err error
}

func (o *operation) isStriped() bool { return len(o.Local) >= 2*minPieceSize && len(o.Blocks) == 0 }

// piece is the part Local[start:end] of an operation.
type piece struct {
	node       list.Node[piece]
	op         *operation
	start, end int
	// member has started it with context, unless it is waiting.
	member  *member
	context uint64
}

type freeList[T any] []*T

func (f *freeList[T]) get() *T {
	if len(*f) == 0 {
		return new(T)
	}
	item := (*f)[len(*f)-1]
	*f = (*f)[:len(*f)-1]
	return item
}

func (f *freeList[T]) put(item *T) {
	if len(*f) < maxFreeItems {
		*item = *new(T)
		*f = append(*f, item)
	}
}

var rmaScheduler scheduler = func(m *member) *load {
	if !m.isHealthy() {
		return nil
	}
	return &m.rmaLoad
}

// newRMALink leaves out RMAFeatures.Signal: after a path has failed, nobody knows whether a signal was written.
func newRMALink(l *Link, first transport.RMA) *rmaLink {
	features := first.RMAFeatures()
	features.Signal = false
	return &rmaLink{Link: l, features: features}
}

// RMAFeatures implements transport.RMA.
func (r *rmaLink) RMAFeatures() transport.RMAFeatures { return r.features }

func (r *rmaLink) isBusy() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return !r.active.Empty()
}

// StartRMA implements transport.RMA.
func (r *rmaLink) StartRMA(request transport.RMAOp) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.members) == 0 {
		return transport.ErrDisconnected
	}
	defer r.signalIfDone()
	o := r.freeOperations.get()
	o.node.Item, o.RMAOp = o, request.FlattenBlock() // so that it can be striped
	r.active.PushBack(&o.node)
	whole := r.newPiece(o, 0, len(o.Local))
	if o.isStriped() {
		r.waiting.PushBack(&whole.node)
		r.startWaitingPieces()
	} else {
		r.startPiece(whole, selectPrimary(r.members))
	}
	if o.pieceCount == 0 {
		return r.removeDone(o)
	}
	r.requestTick()
	return nil
}

func (r *rmaLink) newPiece(o *operation, start, end int) *piece {
	p := r.freePieces.get()
	p.node.Item, p.op, p.start, p.end = p, o, start, end
	o.pieceCount++
	return p
}

// startWaitingPieces keeps each member's queue short, so that the rest of an operation can go to those that turn out faster.
func (r *rmaLink) startWaitingPieces() {
	for !r.waiting.Empty() && len(r.members) > 0 {
		p := r.waiting.Front().Item
		size, m := p.end-p.start, selectPrimary(r.members)
		if p.op.isStriped() && p.op.err == nil {
			size = min(size, r.getPieceSize(p.op))
			m = cmp.Or(rmaScheduler.selectMember(r.members, size), m)
			if m.rmaLoad.isFull(size, r.getMaxDelay()) {
				return
			}
		}
		if size < p.end-p.start {
			p.start += size
			p = r.newPiece(p.op, p.start-size, p.start)
		} else {
			r.waiting.RemoveFront()
		}
		r.startPiece(p, m)
	}
}

func (r *rmaLink) getPieceSize(o *operation) int {
	const pageSize = 4 << 10
	size := min(int(rmaScheduler.sumRates(r.members)*float64(stripeDuration)), len(o.Local)) / len(r.members)
	return (min(max(size, minPieceSize), maxPieceSize) + pageSize - 1) &^ (pageSize - 1)
}

// startPiece starts p on preferred, or else on any healthy member, or fails it.
func (r *rmaLink) startPiece(p *piece, preferred *member) {
	err := p.op.err
	if err == nil {
		err = r.startOnMember(p, preferred)
	}
	for _, m := range r.members {
		if err != nil && p.op.err == nil && m != preferred && m.isHealthy() && r.startOnMember(p, m) == nil {
			err = nil
		}
	}
	if err != nil {
		r.finishPiece(p, err)
	}
}

func (r *rmaLink) startOnMember(p *piece, m *member) error {
	request := p.op.RMAOp
	if p.op.isStriped() {
		request = request.Slice(p.start, p.end)
	}
	r.lastContext++
	request.Context = r.lastContext
	if err := m.rma.StartRMA(request); err != nil {
		return err
	}
	p.member, p.context = m, request.Context
	m.pieces.PushBack(&p.node)
	m.pieceCount.Add(1)
	if p.op.isStriped() {
		rmaScheduler.assign(r.members, &m.rmaLoad, p.end-p.start, r.env.readClock())
		r.bulkBytes.Add(int64(p.end - p.start))
	}
	return nil
}

// finishPiece frees a piece that is in no list.
func (r *rmaLink) finishPiece(p *piece, err error) {
	o := p.op
	r.freePieces.put(p)
	o.err = cmp.Or(o.err, err)
	o.pieceCount--
	if o.pieceCount == 0 {
		r.active.Remove(&o.node)
		r.done.PushBack(&o.node)
	}
}

// signalIfDone has Next report the operations that have ended outside PollRMA.
func (r *rmaLink) signalIfDone() {
	if !r.done.Empty() {
		r.hasCompletion.Store(true)
	}
}

// noteCompletion records a member's frame of kind RMACompletion.
func (r *rmaLink) noteCompletion(h wire.Header) {
	if h.Aux() == wire.NeedsProgress {
		r.needsProgress.Store(true)
	} else {
		r.hasCompletion.Store(true)
	}
}

func (r *rmaLink) hasCompletionFrame() bool {
	return r != nil && (r.hasCompletion.Load() || r.needsProgress.Load())
}

// takeCompletionFrame may be called if hasCompletionFrame returns true.
func (r *rmaLink) takeCompletionFrame() wire.Header {
	if r.hasCompletion.Swap(false) {
		return wire.Header{Meta: uint64(wire.RMACompletion)}
	}
	r.needsProgress.Store(false)
	return wire.Header{Meta: wire.Meta(wire.RMACompletion, 0, wire.NeedsProgress)}
}

func (r *rmaLink) removeDone(o *operation) error {
	err := o.err
	r.done.Remove(&o.node)
	r.freeOperations.put(o)
	return err
}

// PollRMA implements transport.RMA.
func (r *rmaLink) PollRMA() (context uint64, err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.done.Empty() {
		for _, m := range r.members {
			r.pollPieces(m)
		}
		r.startWaitingPieces()
	}
	if r.done.Empty() {
		return 0, nil
	}
	o := r.done.Front().Item
	context = o.Context
	return context, r.removeDone(o)
}

func (r *rmaLink) pollPieces(m *member) {
	for !m.pieces.Empty() {
		context, err := m.rma.PollRMA()
		if context == 0 {
			return
		}
		for p := range m.pieces.All {
			if p.context == context {
				r.completePiece(p, err)
				break
			}
		}
	}
}

func (r *rmaLink) completePiece(p *piece, err error) {
	m := p.member
	m.pieces.Remove(&p.node)
	m.pieceCount.Add(-1)
	if err == nil {
		m.hasCompletedPiece.Store(true)
	}
	if p.op.isStriped() {
		m.rmaLoad.complete(p.end-p.start, r.env.readClock())
	}
	r.finishPiece(p, err)
}

// restartPieces moves the pieces of a member that has been closed to the others. The peer has closed its end first, so
// a late packet of a put cannot overwrite what is written after the put has completed. The caller holds r.mu.
func (r *rmaLink) restartPieces(m *member) {
	for p := range m.pieces.All {
		m.pieces.Remove(&p.node)
		r.waiting.InsertBefore(&p.node, r.waiting.Front())
	}
	r.startWaitingPieces()
	r.signalIfDone()
}

// CancelRMA implements transport.RMA.
func (r *rmaLink) CancelRMA(opContext uint64) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for o := range r.active.All {
		if o.Context == opContext {
			r.cancelOperation(o)
			r.signalIfDone()
			return
		}
	}
}

func (r *rmaLink) cancelOperation(o *operation) {
	o.err = cmp.Or(o.err, context.Canceled)
	for _, m := range slices.Concat(r.members, r.closing) {
		for p := range m.pieces.All {
			if p.op == o {
				m.rma.CancelRMA(p.context)
			}
		}
	}
	for p := range r.waiting.All {
		if p.op == o {
			r.waiting.Remove(&p.node)
			r.finishPiece(p, nil)
		}
	}
}
