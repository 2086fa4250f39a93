package exchange

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"

	"github.com/weft/weft/internal/cacheline"
	"github.com/weft/weft/internal/engine"
	"github.com/weft/weft/internal/memory"
	"github.com/weft/weft/internal/ordered"
)

// A wait for mapped neighbors polls maxSpinCount times, or yields maxYieldCount times if oversubscribed, before it enters the engine.
const maxSpinCount, maxYieldCount = 1024, 32

// completeStep unpacks the parts as they arrive, and waits until no send uses its source.
func (x *Exchange) completeStep(ctx context.Context) error {
	for _, n := range x.neighbors {
		n.arrivedCount, n.receivedCount, n.closedOfferCount = 0, 0, 0
	}
	for {
		// Parts from different neighbors may be fused, so all that have arrived are found first.
		for _, n := range x.neighbors {
			if err := x.findArrived(n); err != nil {
				return err
			}
		}
		// What Start has packed last is the likeliest to be cached still.
		for _, n := range slices.Backward(x.neighbors) {
			if err := x.unpackArrived(n); err != nil {
				return err
			}
			x.countClosedOffers(n)
		}
		index := slices.IndexFunc(x.neighbors, (*neighbor).isPending)
		if index < 0 {
			return x.waitForPuts(ctx)
		}
		if x.pollBriefly() || x.packUnclaimedOffer() {
			continue
		}
		if err := x.waitInEngine(ctx, x.neighbors[index]); err != nil {
			return err
		}
	}
}

func (n *neighbor) isPending() bool {
	return n.receivedCount < len(n.receives) || n.closedOfferCount < len(n.offers)
}

// loadNextFlag returns the flag of the next batch from n, or 0 if that has not arrived.
func (x *Exchange) loadNextFlag(n *neighbor) uint64 {
	if n.arrivedCount == len(n.receives) {
		return 0
	}
	flag := ordered.LoadAcquire(getWord(x.segment.Bytes, n.local.getFlagOffset(x.step, n.arrivedCount)))
	if !isFlagOfStep(flag, x.step) || flag&offeredBit != 0 && n.receives[n.arrivedCount].missedOfferStep == x.step {
		return 0
	}
	return flag
}

var (
	errMalformedFlag = errors.New("protocol violation: a flag of the exchange does not describe its parts")
	errSegmentClosed = fmt.Errorf("the peer has %w its endpoint during the step", engine.ErrClosed)
)

// findArrived marks the packed parts from n as due, and reads its offers, up to the first batch that has not arrived.
func (x *Exchange) findArrived(n *neighbor) error {
	for flag := x.loadNextFlag(n); flag != 0; flag = x.loadNextFlag(n) {
		ordered.AnnotateAcquire()
		rest, count := n.receives[n.arrivedCount:], int(flag&maxBatchLength)
		switch {
		case count == 0 || count > len(rest) || flag&offeredBit != 0 && rest[0].sourceMapping == nil:
			return n.newError(errMalformedFlag)
		case flag&offeredBit != 0:
			x.readOffer(rest[0])
		default:
			for _, p := range rest[:count] {
				p.isDue = true
			}
			n.arrivedCount += count
		}
	}
	return nil
}

func (x *Exchange) unpackArrived(n *neighbor) error {
	if n.receivedCount == n.arrivedCount {
		return nil
	}
	x.runDueCopies(n.receives[n.receivedCount:n.arrivedCount])
	n.receivedCount = n.arrivedCount
	if n.mapping != nil && !wasOpen(n.mapping) {
		return n.newError(errSegmentClosed)
	}
	return nil
}

// wasOpen follows a read of a mapping. One that was closed meanwhile has read as zeros.
func wasOpen(m *memory.Mapping) bool {
	ordered.Fence()
	isOpen := m.Control.IsOpen()
	runtime.KeepAlive(m)
	return isOpen
}

// hasEvent reports whether completeStep has work for n.
func (x *Exchange) hasEvent(n *neighbor) bool {
	return x.loadNextFlag(n) != 0 || x.isNextOfferClosed(n)
}

// pollBriefly reports whether an event came soon. It does not poll if a message may bring one, since that needs the engine.
func (x *Exchange) pollBriefly() bool {
	if slices.ContainsFunc(x.neighbors, func(n *neighbor) bool { return n.mapping == nil && n.isPending() }) {
		return false
	}
	e := x.team.Engine()
	for attempt := 0; !slices.ContainsFunc(x.neighbors, x.hasEvent); attempt++ {
		if e.MaySpin() && attempt < maxSpinCount {
			cacheline.Pause()
		} else if attempt >= maxYieldCount || !e.Yield() {
			return false
		}
	}
	return true
}

// waitInEngine waits for an event from any neighbor, of which expected is one that is pending.
func (x *Exchange) waitInEngine(ctx context.Context, expected *neighbor) error {
	var failure error
	err := expected.member.WaitInExchange(ctx, x.segment.Control, func() bool {
		if x.hasEnded.Load() {
			failure = errClosed
			return true
		}
		for _, n := range x.neighbors {
			if !n.isPending() {
				continue
			}
			// What a neighbor wrote before it ended still counts, so its end is read first.
			endErr := cmp.Or(x.checkStatus(n), n.member.CheckAwaitableLocked())
			if x.hasEvent(n) {
				return true
			}
			if endErr != nil {
				failure = endErr
				return true
			}
		}
		return false
	})
	return cmp.Or(failure, err)
}

func (x *Exchange) waitForPuts(ctx context.Context) error {
	for _, n := range x.neighbors {
		for _, p := range n.sends {
			if p.putStep != x.step {
				continue
			}
			// A neighbor that has received the data may close its segment before a NIC has confirmed the put.
			if _, err := p.request.Wait(ctx); err != nil && !errors.Is(err, engine.ErrBadKey) {
				return err
			}
		}
	}
	return nil
}
