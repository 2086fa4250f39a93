//go:build softroce

package rdma

import (
	"errors"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weft/weft/internal/memory"
	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/internal/transport/shm"
	"github.com/weft/weft/internal/wire"
	"github.com/weft/weft/rdma/internal/verbs"
)

// These run on the real CPU, and need gcc and the headers of libibverbs, but no device.

func buildIdleLibrary(tb testing.TB) string { return installLibrary(tb, "testdata/idle.c") }

func newIdleLink(tb testing.TB, library string) *verbsLink {
	rdmaProvider := &provider{library: library}
	requireNoError(rdmaProvider.Start())
	l := requireValue(rdmaProvider.newLink(linkSettings{port: rdmaProvider.ports[0]}))
	l.rma[dataQueue].err, l.control = nil, requireValue(shm.NewLoopback())
	tb.Cleanup(func() { requireNoError(l.Close(), rdmaProvider.Close()) })
	return l
}

var idleAddress = transport.RMAAddress{Regions: make([]memory.Region, 1)}

// steps prepares a link for one step of each kind, foreign calls included. A step reports whether it did its work.
var steps = map[string]func(l *verbsLink) func() bool{
	"empty-poll": func(l *verbsLink) func() bool {
		return func() bool {
			h, _ := l.Next()
			return h.Kind() == wire.None
		}
	},
	"poll-and-repost": func(l *verbsLink) func() bool {
		for slot := range poolSlots {
			wire.Header{Meta: uint64(wire.Short)}.WithSize(8).Append(l.receiver.pools[sharedPool].slotBytes(slot)[:0])
		}
		requireNoError(l.connectQP(frameQP, verbs.QPInfo{}))
		return func() bool {
			_, body := l.Next()
			return len(body) == 8
		}
	},
	"post-frame": func(l *verbsLink) func() bool {
		body := make([]byte, 8)
		return func() bool { return l.Send(wire.Header{Meta: uint64(wire.Short)}, body) == transport.Sent && l.Flush() }
	},
	"post-and-poll-put": func(l *verbsLink) func() bool {
		put := transport.RMAOp{Local: make([]byte, 8), Remote: idleAddress, Put: true}
		return func() bool {
			put.Context++
			startErr := l.StartRMA(put)
			h, _ := l.Next()
			context, err := l.PollRMA()
			return startErr == nil && h.Kind() == wire.RMACompletion && context == put.Context && err == nil
		}
	},
}

func BenchmarkOwnCost(b *testing.B) {
	library := buildIdleLibrary(b)
	for name, prepare := range steps {
		b.Run(name, func(b *testing.B) {
			b.ReportAllocs()
			for step := prepare(newIdleLink(b, library)); b.Loop(); {
				if !step() {
					b.Fatal("the step failed")
				}
			}
		})
	}
}

func TestOwnCostHasNoAllocation(t *testing.T) {
	library := buildIdleLibrary(t)
	for name, prepare := range steps {
		t.Run(name, func(t *testing.T) {
			step := prepare(newIdleLink(t, library))
			// AllocsPerRun rounds down, so one run takes enough steps to wrap every ring.
			if n := testing.AllocsPerRun(1, func() {
				for range 10_000 {
					if !step() {
						t.Fatal("the step failed")
					}
				}
			}); n > 0 {
				t.Errorf("%v allocations", n)
			}
		})
	}
}

func TestMockLinkNamesWhyQPRecoveryFailed(t *testing.T) {
	l, put := newIdleLink(t, buildIdleLibrary(t)), transport.RMAOp{Context: 1, Local: []byte{1}, Remote: idleAddress, Put: true}
	requireNoError(l.StartRMA(put))
	accessErr, q := errors.New("remote access error"), &l.rma[dataQueue]
	q.fail(accessErr, true)
	put.Context++
	if context, _ := l.PollRMA(); context != 0 || !errors.Is(l.StartRMA(put), accessErr) {
		t.Errorf("before the peer's reply, PollRMA returned %d and StartRMA %v, expected 0 and %v", context, l.StartRMA(put), accessErr)
	}
	l.handleControlFrame(wire.Header{Meta: uint64(declineQP)})
	if _, err := l.PollRMA(); !errors.Is(err, accessErr) {
		t.Errorf("after the peer's reply, PollRMA returned %v, expected %v", err, accessErr)
	}
	if err := l.StartRMA(put); err == nil || !strings.Contains(err.Error(), "the peer could not") || q.awaitsReply {
		t.Errorf("after the peer has declined, StartRMA returned %v, and has asked again: %t", err, q.awaitsReply)
	}
	q.nextSetup = time.Now()
	if _ = l.StartRMA(put); !q.awaitsReply {
		t.Error("StartRMA did not ask again after the retry interval")
	}
}

// The race detector checks this.
func TestMockLinkRunsHalvesAndRMAConcurrently(t *testing.T) {
	const stepCount = 10_000
	l := newIdleLink(t, buildIdleLibrary(t))
	var halves sync.WaitGroup
	var isFinished atomic.Bool
	halves.Go(func() {
		for !isFinished.Load() {
			l.Send(wire.Header{Meta: uint64(wire.Short)}, []byte{1})
			l.Flush()
			runtime.Gosched()
		}
	})
	halves.Go(func() {
		for !isFinished.Load() && l.Err() == nil {
			l.Receive()
			l.Next()
			runtime.Gosched()
		}
	})
	for context := uint64(1); context <= stepCount && !t.Failed(); context++ {
		requireNoError(l.StartRMA(transport.RMAOp{Context: context, Local: make([]byte, 8), Remote: idleAddress, Put: context%2 == 0}))
		if context%3 == 0 {
			l.CancelRMA(context)
		}
		ended, err := l.PollRMA()
		for ; ended == 0; ended, err = l.PollRMA() {
			runtime.Gosched()
		}
		if ended != context || err != nil {
			t.Errorf("PollRMA returned %d, %v, expected %d", ended, err, context)
		}
	}
	isFinished.Store(true)
	halves.Wait()
}
