//go:build libfabric

package ofi

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"runtime"
	"testing"
	"weak"

	"github.com/weft/weft"
	"github.com/weft/weft/internal/memory"
	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/ofi/internal/fabric"
)

// sendUntil repeats a message of data from rank 0 to rank 1, which checks it, until done returns true there.
func sendUntil(ctx context.Context, world *weft.Team, data []byte, done func() bool) (err error) {
	for round, isDone := 0, []bool{false}; !isDone[0] && err == nil; round++ {
		expected := newRandomBytes(len(data), byte(round))
		if world.Rank() == 0 {
			copy(data, expected)
			err = weft.Send(ctx, world.Peer(1), 0, data)
		} else if _, err = weft.Recv(ctx, world.Peer(0), 0, data); err == nil && !bytes.Equal(data, expected) {
			err = fmt.Errorf("message %d differs", round)
		}
		isDone[0] = world.Rank() == 1 && done()
		err = errors.Join(err, weft.Broadcast(ctx, world, isDone, 1))
	}
	return err
}

func TestMockOrdinarySlicesAreReadWithNoCopy(t *testing.T) {
	for _, name := range []string{"efa-direct", "opx"} {
		t.Run(name, func(t *testing.T) {
			m := newMock(t, profiles[name])
			m.run(t, func(ctx context.Context, world *weft.Team) error {
				// It ends with a message that the reader has read whole.
				var copiedReads, directReads int64
				return sendUntil(ctx, world, make([]byte, 2*maxDirectSize), func() bool {
					lastCopied, lastDirect := copiedReads, directReads
					directReads = m.get("sibling_reads")
					copiedReads = m.get("reads") - directReads
					return copiedReads == lastCopied && directReads == lastDirect+2
				})
			})
		})
	}
}

func TestMockReadsAreCopiedWithoutAReader(t *testing.T) {
	refusing := settings{"refuses_siblings": 1, "has_descriptor": 1}
	for name, profile := range map[string]settings{"cxi": profiles["cxi"], "strictest": strictest, "refusing": refusing} {
		t.Run(name, func(t *testing.T) {
			m := newMock(t, profile)
			m.run(t, func(ctx context.Context, world *weft.Team) error {
				return sendUntil(ctx, world, make([]byte, longFragmentSize), func() bool { return m.get("reads") >= 4 })
			})
			if count := m.get("siblings"); count != 0 {
				t.Errorf("%d readers were opened", count)
			}
		})
	}
}

func TestMockRegisteredSliceIsCollected(t *testing.T) {
	m := newMock(t, profiles["efa-direct"])
	m.run(t, func(ctx context.Context, world *weft.Team) error {
		data := make([]byte, maxDirectSize)
		pointer := weak.Make(&data[0])
		err := sendUntil(ctx, world, data, func() bool { return m.get("sibling_reads") > 0 })
		waitUntil(t, "the slice is collected and its region closed", func() bool {
			runtime.GC()
			return pointer.Value() == nil && m.get("remote_regions") == 0
		})
		return err
	})
}

// readPair is a link whose origin gets from the memory of its target.
type readPair struct {
	t              *testing.T
	origin, target *fabricLink
	source, dst    []byte
	request        transport.RMAOp
}

// newReadPair returns once gets into dst are direct, if the provider allows that.
func newReadPair(t *testing.T, origin, target *fabricLink, size int) *readPair {
	p := &readPair{t: t, origin: origin, target: target, source: newRandomBytes(size, 1), dst: make([]byte, size)}
	remote := requireValue(target.provider.Register(p.source, 0, memory.Mappable))
	local := requireValue(origin.provider.Register(p.dst, 0, memory.LocallyWritable))
	p.request.Remote.Regions, p.request.Registered.Regions = remote.Regions, local.Regions
	waitUntil(t, "a get is direct", func() bool {
		p.start(p.dst)
		isDirect := evaluateLocked(origin, func() bool { return origin.direct.inFlightCount > 0 || !origin.domain.reader.isAvailable })
		requireNoError(t, p.wait())
		return isDirect
	})
	return p
}

func (p *readPair) start(dst []byte) (context uint64) {
	p.request.Context++
	p.request.Local = dst
	requireNoError(p.t, p.origin.StartRMA(p.request))
	return p.request.Context
}

// wait returns the result of the next get to end.
func (p *readPair) wait() (err error) {
	pollUntil(p.t, "a get ends", p.origin, p.target, func() bool {
		var context uint64
		context, err = p.origin.PollRMA()
		return context != 0
	})
	return err
}

// verifyCanceled checks that the canceled get into dst writes no more, and that the link still works.
func (p *readPair) verifyCanceled(resume func()) {
	overwritten := newRandomBytes(len(p.dst), 2)
	copy(p.dst, overwritten)
	resume()
	_ = p.wait() // a canceled get may have any result
	p.request.Registered = transport.RMAAddress{}
	for range 3 {
		other := make([]byte, len(p.dst))
		p.start(other)
		if err := p.wait(); err != nil || !bytes.Equal(other, p.source) {
			p.t.Errorf("a later get returned %v, or differs", err)
		}
	}
	if !bytes.Equal(p.dst, overwritten) {
		p.t.Error("the canceled get wrote to its buffer")
	}
}

// The target makes no call of its provider while the get is canceled, as if it were stopped.
func TestCanceledGetStopsUsingItsBuffer(t *testing.T) {
	a, b := openLinks(t, fabric.SystemLibrary)
	p := newReadPair(t, a, b, 2*maxDirectSize)
	b.provider.mu.Lock()
	a.CancelRMA(p.start(p.dst))
	p.verifyCanceled(b.provider.mu.Unlock)
}

func TestMockCancelingFailsTheOtherDirectReads(t *testing.T) {
	m := newMock(t, profiles["efa-direct"])
	a, b := openLinks(t, m.path)
	p := newReadPair(t, a, b, maxDirectSize)
	m.set("holds_rma", 1)
	p.start(p.dst)
	a.CancelRMA(p.start(p.dst))
	if err, count := p.wait(), m.get("discarded_sibling_reads"); !errors.Is(err, errReaderClosed) || count != 2 {
		t.Errorf("the other get returned %v with %d reads discarded, expected %v and 2", err, count, errReaderClosed)
	}
	p.verifyCanceled(func() { m.set("holds_rma", 0) })
	newReadPair(t, a, b, maxDirectSize)
	if count := m.get("siblings"); count != 2 {
		t.Errorf("%d readers were opened, expected 2", count)
	}
}

func TestMockClosingALinkEndsItsDirectReads(t *testing.T) {
	m := newMock(t, profiles["opx"])
	a, b := openLinks(t, m.path)
	p := newReadPair(t, a, b, maxDirectSize)
	m.set("holds_rma", 1)
	p.start(p.dst)
	requireNoError(t, a.Close())
	if count := m.get("discarded_sibling_reads"); count != 1 {
		t.Errorf("%d reads were discarded, expected 1", count)
	}
}
