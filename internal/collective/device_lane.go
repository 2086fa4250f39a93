package collective

import (
	"context"
	"slices"

	"github.com/weft/weft/internal/device"
	"github.com/weft/weft/internal/engine"
	"github.com/weft/weft/internal/raw"
	"github.com/weft/weft/internal/wire"
)

// lane runs algorithms for a call on buffers, with its own messages and scratch memory. It is their algorithm.Network and
// algorithm.Memory. Where a buffer is on a device they get a proxy (device.Span.Proxy), which the lane translates back.
type lane struct {
	dispatcher
	teamNetwork
	index int
	// start is runChunks, bound once so that starting it does not allocate.
	start func()
	// spans has the call's buffers, and from bufferCount on the lane's scratch memory.
	spans       []ProxiedSpan
	bufferCount int
	// counts is scratch space for sliceCall.
	counts []int
	// The latest receive is started only if another follows it. Otherwise WaitAll makes it, which takes no goroutine.
	deferredReceive deferredReceive
	deferredCopy    deferredCopy
	reduction       fusedReduction
}

type deferredReceive struct {
	isSet bool
	from  int
	dst   []byte
}

// prepareLane returns the lane with an index, for a call that has begun.
func (g *Group) prepareLane(ctx context.Context, index int, buffers ...ProxiedSpan) *lane {
	d := &g.deviceCall
	if index == len(d.lanes) {
		l := &lane{index: index}
		l.init(l, g.Buffers, g.all.Rank, g.all.Size)
		l.teamNetwork, l.Memory, l.start = teamNetwork{group: g, team: g.team, state: &l.State}, l, l.runChunks
		d.lanes = append(d.lanes, l)
	}
	l := d.lanes[index]
	if l.hierarchy == nil && g.hierarchy != nil {
		l.setHosts(g.hierarchy.Hosts, g.ownHost)
	}
	l.stopMinimizingMessages() // A step costs more than a connection.
	l.Ctx, l.Err, l.Tag = ctx, nil, g.Tag|uint64(index)<<laneShift
	l.spans, l.bufferCount = append(l.spans, buffers...), len(buffers)
	return l
}

// run makes a call on slices that stand for the buffers.
func (l *lane) run(c *Call) {
	l.dispatch(c)
	l.makeDeferredCopy()
}

// reset follows a call. One that was revoked may have left scratch memory.
func (l *lane) reset() {
	for _, s := range l.spans[l.bufferCount:] {
		s.Region.Device.PutScratch(s.Region)
	}
	clear(l.spans)
	l.spans, l.bufferCount, l.Ctx = l.spans[:0], 0, nil
	l.deferredReceive, l.deferredCopy, l.reduction = deferredReceive{}, deferredCopy{}, fusedReduction{}
}

// translate returns the memory that buf stands for.
func (l *lane) translate(buf []byte) device.Span {
	for _, s := range l.spans {
		if offset, isInside := findOffset(buf, s.Proxy); isInside && s.Region != nil {
			return s.Slice(offset, offset+len(buf))
		}
	}
	return device.HostSpan(buf)
}

func findOffset(part, whole []byte) (offset int, isInside bool) {
	offset = int(raw.Address(part) - raw.Address(whole))
	return offset, offset >= 0 && offset+len(part) <= len(whole)
}

// StartSend is synchronous on a device, so that the data is not buffered in host memory while its receiver waits for another rank.
func (l *lane) StartSend(to int, src []byte) {
	if offset, isInside := findOffset(src, l.deferredCopy.dst); isInside {
		src = l.deferredCopy.src[offset:][:len(src)]
	} else if !l.prepareAccess(src) {
		return
	}
	if span := l.translate(src); span.Region != nil {
		l.sends = append(l.sends, l.team.Member(to).StartSendSpan(wire.CollectiveChannel, l.Tag, span, 0, true))
	} else {
		l.teamNetwork.StartSend(to, src)
	}
}

// getLaneSource matches, with the lane's tag, a rank's next message for this lane.
func (l *lane) getLaneSource(from int) engine.Source {
	source := l.getSource(from)
	source.Mask |= laneMask
	return source
}

func (l *lane) StartReceive(from int, dst []byte) {
	l.startDeferredReceive()
	if l.prepareAccess(dst) {
		l.deferredReceive = deferredReceive{true, from, dst}
	}
}

func (l *lane) startDeferredReceive() {
	if r := l.deferredReceive; r.isSet {
		l.deferredReceive.isSet = false
		l.startReceive(r.from, r.dst, nil)
	}
}

func (l *lane) startReceive(from int, dst []byte, fetcher engine.Fetcher) {
	source := l.getLaneSource(from)
	l.receives = append(l.receives, postedReceive{source.StartRecvSpan(l.Tag, l.translate(dst), 1, fetcher), from, len(dst)})
}

func (l *lane) Receive(ctx context.Context, from int, dst []byte) error {
	l.startDeferredReceive()
	if !l.prepareAccess(dst) {
		return l.Err
	}
	return l.receive(ctx, from, dst, &l.deferredCopy)
}

func (l *lane) WaitAll(ctx context.Context, err error) error {
	r := l.deferredReceive
	l.deferredReceive.isSet = false
	if r.isSet && err == nil {
		err = l.Receive(ctx, r.from, r.dst)
	}
	return l.teamNetwork.WaitAll(ctx, err)
}

func (l *lane) receive(ctx context.Context, from int, dst []byte, fetcher engine.Fetcher) error {
	if l.group.bufferLock.inUse {
		l.startReceive(from, dst, fetcher)
		return l.waitForReceives(ctx, nil)
	}
	l.group.armWatchdog()
	source := l.getLaneSource(from)
	result, err := source.RecvSpan(ctx, l.Tag, l.translate(dst), 1, fetcher)
	return l.checkReceived(from, len(dst), result, err)
}

func (l *lane) GetScratch(size int) []byte {
	scratchDevice := l.group.deviceCall.scratchDevice
	if scratchDevice == nil || size == 0 {
		return nil
	}
	r := scratchDevice.GetScratch(size)
	if r == nil {
		return nil
	}
	span := r.Span().Slice(0, size)
	proxy, err := span.Proxy()
	if err != nil {
		scratchDevice.PutScratch(r)
		return nil
	}
	l.spans = append(l.spans, ProxiedSpan{span, proxy})
	return proxy
}

func (l *lane) ReleaseScratch(scratch []byte) {
	r := l.translate(scratch).Region
	l.spans = slices.DeleteFunc(l.spans, func(s ProxiedSpan) bool { return s.Region == r })
	r.Device.PutScratch(r)
}
