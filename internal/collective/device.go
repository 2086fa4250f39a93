package collective

import (
	"cmp"
	"context"
	"errors"
	"sync"

	"github.com/weft/weft/internal/collective/algorithm"
	"github.com/weft/weft/internal/device"
	"github.com/weft/weft/internal/engine"
	"github.com/weft/weft/internal/memory"
)

// A collective on buffers runs the host's algorithms on messages, so it gives the same bits. Any rank may have device memory, so
// none uses the workspace.
//
// Each step of an algorithm waits for the device. So a long broadcast or reduction is divided into chunks, which are collectives
// of their own, and several lanes run those concurrently: one lane's kernel or intra-host step overlaps another's transfer. The
// division depends only on the call's signature and the team, so a chunk has the same lane on every rank.

const (
	maxLaneCount = 1 << laneBits
	// IntraHostChunkSize is the longer, since a chunk must take much longer than the driver calls of a step, and copies within a
	// host are faster than a network.
	IntraHostChunkSize, interHostChunkSize = 16 << 20, 4 << 20
)

// Spans is the memory that the Dst and Src of a call on buffers stand for.
type Spans struct{ Dst, Src ProxiedSpan }

// ProxiedSpan is a span and the slice that stands for it.
type ProxiedSpan struct {
	device.Span
	Proxy []byte
}

// NewSpans returns a Spans that the call which takes it recycles.
func (g *Group) NewSpans() *Spans {
	if s, ok := g.deviceCall.freeSpans.Get().(*Spans); ok {
		return s
	}
	return new(Spans)
}

// deviceCall is a group's current call on buffers. Its lanes only read the fields up to the blank line.
type deviceCall struct {
	// call is the form on slices.
	call Call
	// scratchDevice is nil if scratch memory is on the host.
	scratchDevice *device.Device
	// chunks divides the vector, and blocks is the division of a reduce-scatter among the ranks.
	chunks, blocks        algorithm.Blocks
	chunkCount, laneCount int
	// cancel ends the waits of the lanes, if there are several.
	cancel context.CancelFunc

	// lanes grows on demand, and is kept for later calls.
	lanes     []*lane
	running   sync.WaitGroup
	freeSpans sync.Pool
	// errMu guards the group's Err while several lanes run.
	errMu sync.Mutex
}

func (g *Group) runOnBuffers(c *Call) {
	d, dst, src := &g.deviceCall, c.Spans.Dst, c.Spans.Src
	*c.Spans = Spans{}
	d.freeSpans.Put(c.Spans)
	g.waitUntilReady(dst.Span)
	g.waitUntilReady(src.Span)
	if g.Err != nil {
		return
	}
	d.call, d.scratchDevice = *c, nil
	d.call.Kind = c.Kind.OnSlices()
	if r := cmp.Or(dst.Region, src.Region); r != nil && (!c.Kind.Reduces() || r.Device.CanReduce(c.Function)) {
		d.scratchDevice = r.Device
	}
	g.divideIntoChunks()
	defer d.end()
	first := g.prepareLane(g.Ctx, 0, dst, src)
	if d.chunkCount > 1 {
		g.runPipelined(first)
		return
	}
	first.run(&d.call)
	g.Err = first.Err
}

func (g *Group) waitUntilReady(s device.Span) {
	if g.Err == nil && !s.Ready() {
		err := g.waitUntil(g.Ctx, nil, func() bool { return s.Resolved() || g.sequencer.Err() != nil })
		g.Err = cmp.Or(err, g.sequencer.Err(), s.Region.Err())
	}
}

func (g *Group) divideIntoChunks() {
	d, c := &g.deviceCall, &g.deviceCall.call
	size, elementSize := 0, 1
	if c.Kind.Reduces() {
		size, elementSize = len(c.Src), c.ElementSize
	} else if c.Kind == Broadcast && g.all.Size > 2 { // Between two ranks it has one step.
		size = len(c.Dst)
	}
	chunkSize := interHostChunkSize
	if g.hostCount == 1 {
		chunkSize = IntraHostChunkSize
	}
	chunkSize = cmp.Or(g.resources.DeviceChunkSize, max(chunkSize, minPartSize*g.all.Size))
	d.chunkCount = max((size+chunkSize-1)/chunkSize, 1)
	d.chunks, d.laneCount = algorithm.DivideIntoBlocks(size, elementSize, d.chunkCount), min(d.chunkCount, maxLaneCount)
}

// runPipelined runs the first lane on this goroutine, and each other one on its own.
func (g *Group) runPipelined(first *lane) {
	d, c := &g.deviceCall, &g.deviceCall.call
	if memory.Overlap(c.Dst, c.Src) && !g.isInPlace(c) {
		// One chunk's result could overwrite another's source.
		copied := first.State.GetScratch(len(c.Src))
		defer copied.Release()
		first.State.Copy(copied.Bytes, c.Src)
		if first.Err != nil {
			g.Err = first.Err
			return
		}
		c.Src = copied.Bytes
	}
	d.blocks = g.getBlocks(c)
	first.Ctx, d.cancel = context.WithCancel(g.Ctx)
	defer d.cancel()
	d.running.Add(d.laneCount)
	for index := 1; index < d.laneCount; index++ {
		go g.prepareLane(first.Ctx, index, first.spans...).start()
	}
	g.bufferLock.unlock()
	first.runChunks()
	d.running.Wait()
	g.bufferLock.relock()
}

// runChunks runs a lane's share of the chunks. Those are consecutive, so that the lanes of a reduce-scatter have different receivers.
func (l *lane) runChunks() {
	d, lock := &l.group.deviceCall, &l.group.bufferLock
	defer d.running.Done()
	defer lock.unlock()
	defer lock.recoverIfRevoked()
	lock.relock()
	for i := l.index * d.chunkCount / d.laneCount; i < (l.index+1)*d.chunkCount/d.laneCount && l.Err == nil; i++ {
		chunk := l.sliceCall(d.chunks.At(i))
		l.run(&chunk)
	}
	if l.Err != nil {
		l.group.failLanes(l.Err)
	}
}

// sliceCall returns the call that covers one chunk of the vector.
func (l *lane) sliceCall(chunk algorithm.Range) Call {
	d := &l.group.deviceCall
	c, dstRange := d.call, chunk
	if c.Kind == ReduceScatter || c.Kind == ReduceScatterV {
		l.counts = l.counts[:0]
		for rank := range l.all.Size {
			l.counts = append(l.counts, chunk.Intersect(d.blocks.At(rank)).Size()/c.ElementSize)
		}
		own := d.blocks.At(l.all.Rank)
		c.Counts, dstRange = l.counts, chunk.Intersect(own).RelativeTo(own.Start)
	}
	if len(c.Dst) > 0 {
		c.Dst = dstRange.Of(c.Dst)
	}
	if len(c.Src) > 0 {
		c.Src = chunk.Of(c.Src)
	}
	return c
}

// failLanes stops the other lanes after one has failed with err. The call's error is the first that cannot be the effect
// of another: a peer may react to the abort of one lane's message before that lane gets here.
func (g *Group) failLanes(err error) {
	isEffect := func(err error) bool {
		_, isRevoked := errors.AsType[*revokedError](err)
		_, isFromPeer := errors.AsType[*engine.PeerError](err)
		return isRevoked || isFromPeer || errors.Is(err, context.Canceled) && g.Ctx.Err() == nil
	}
	d := &g.deviceCall
	d.errMu.Lock()
	if g.Err == nil || isEffect(g.Err) && !isEffect(err) {
		g.Err = err
	}
	d.errMu.Unlock()
	g.sequencer.revoke(err)
	// Revoking is not enough in a handler, which keeps other goroutines from seeing the end of their waits.
	d.cancel()
}

func (d *deviceCall) end() {
	for _, l := range d.lanes {
		l.reset()
	}
	d.call, d.cancel = Call{}, nil
}

// allNetworks ranges over the networks in which the current call may have requests.
func (g *Group) allNetworks(yield func(*teamNetwork) bool) {
	for _, l := range g.deviceCall.lanes {
		if !yield(&l.teamNetwork) {
			return
		}
	}
	yield(&g.network)
}
