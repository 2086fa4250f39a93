package multipath

import (
	"bytes"
	"context"
	"errors"
	"testing"
	"time"

	"github.com/weft/weft/internal/transport"
)

func newRMANetwork(seed uint64, rates ...int) *network {
	n := newNetwork(seed, rates...)
	n.hasRMA, n.hasBuffers, n.memory = true, false, make([]byte, 4<<20)
	return n
}

func (e *end) startRMA(local []byte, offset int, isPut bool) uint64 {
	e.sentCount++
	e.isArmed = false
	op := transport.RMAOp{Context: e.sentCount, Local: local, Remote: transport.RMAAddress{Offset: uint64(offset)}, Put: isPut}
	if err := e.link.rma.StartRMA(op); err != nil {
		e.t.Fatal(err)
	}
	return op.Context
}

func (e *end) hasCompleted(context uint64) bool {
	_, isDone := e.rmaResults[context]
	return isDone
}

// runRMA returns the time and the error of an operation.
func (e *end) runRMA(local []byte, offset int, isPut bool) (time.Duration, error) {
	context := e.startRMA(local, offset, isPut)
	elapsed := e.network.runUntil(3*time.Second, func() bool { return e.hasCompleted(context) })
	return elapsed, e.rmaResults[context]
}

// openPathsByRMA returns the listener, which must open the paths itself.
func (n *network) openPathsByRMA(t *testing.T) *end {
	_, e := n.open(t, nil)
	for range 3 {
		if _, err := e.runRMA(getPayload()[:len(n.memory)], 0, true); err != nil {
			t.Fatal(err)
		}
	}
	return e
}

func TestRMAIsStripedBySpeed(t *testing.T) {
	n := newRMANetwork(1, 16, 32, 16)
	e := n.openPathsByRMA(t)
	local := make([]byte, len(n.memory))
	elapsed, err := e.runRMA(local, 0, false)
	if ideal := time.Duration(len(local)/(64<<10)) * step; err != nil || !bytes.Equal(local, n.memory) || elapsed > ideal*9/8 {
		t.Errorf("a get took %v, expected %v, with the error %v", elapsed, ideal, err)
	}
}

// Each range is written again as soon as its put has completed, so a late write of an earlier put would show.
func TestRandomFailuresCorruptNoRMA(t *testing.T) {
	runSeeds(t, func(t *testing.T, seed uint64) {
		n := newRMANetwork(seed, []int{16, 4, 8}[:2+seed%2]...)
		_, e := n.open(t, nil)
		e.link.bulkTotal = minBulkTotal
		for n.now < 2*time.Second {
			source := getPayload()[n.random.IntN(4096):][:1+n.random.IntN([]int{100, 1 << 20}[n.random.IntN(2)])]
			readBack := make([]byte, len(source))
			for index, local := range [][]byte{source, readBack} {
				context := e.startRMA(local, 0, index == 0)
				deadline := n.now + time.Second
				n.runUntil(4*time.Second, func() bool {
					n.toggleRandomPath()
					if n.now > deadline {
						n.setAllPathsDown(false)
					}
					return e.hasCompleted(context)
				})
				if err := e.rmaResults[context]; err != nil || !bytes.Equal(local, source) || !bytes.HasPrefix(n.memory, source) {
					t.Fatalf("at %v, operation %d has the error %v, or wrong bytes", n.now, context, err)
				}
			}
		}
	})
}

func TestFailedPieceFailsItsOperationOnly(t *testing.T) {
	n := newRMANetwork(1, 64, 64)
	e := n.openPathsByRMA(t)
	failing := e.startRMA(make([]byte, 1<<20), len(n.memory)-512<<10, false)
	if _, err := e.runRMA(make([]byte, 2<<20), 0, false); err != nil || !errors.Is(e.rmaResults[failing], errOutOfRange) {
		t.Errorf("got the errors %v and %v, expected %v and none", e.rmaResults[failing], err, errOutOfRange)
	}
}

func TestRMAAvoidsMembersWithoutAKey(t *testing.T) {
	n := newRMANetwork(1, 64, 64)
	e := n.openPathsByRMA(t)
	getMock(e.link.members[0]).startErr = transport.ErrNoRemoteKey
	for _, size := range []int{8, 1 << 20} {
		if _, err := e.runRMA(make([]byte, size), 0, true); err != nil {
			t.Error(err)
		}
	}
	getMock(e.link.members[1]).startErr = transport.ErrNoRemoteKey
	for _, size := range []int{8, 1 << 20} {
		if err := e.link.rma.StartRMA(transport.RMAOp{Context: 100, Local: make([]byte, size)}); !errors.Is(err, transport.ErrNoRemoteKey) {
			t.Errorf("got the error %v, expected ErrNoRemoteKey", err)
		}
	}
}

func TestCanceledGetWritesNoMore(t *testing.T) {
	for _, isPathDown := range []bool{false, true} {
		n := newRMANetwork(1, 16, 16)
		e := n.openPathsByRMA(t)
		local := make([]byte, len(n.memory))
		get := e.startRMA(local, 0, false)
		n.paths[1].isDown = isPathDown
		n.runUntil(time.Second, func() bool { return !isPathDown || len(e.link.closing) > 0 })
		e.link.rma.CancelRMA(get)
		e.isArmed = false
		clear(local)
		n.runFor(time.Second)
		if err := e.rmaResults[get]; !errors.Is(err, context.Canceled) || !bytes.Equal(local, make([]byte, len(local))) {
			t.Errorf("a canceled get has the error %v, or has written its buffer", err)
		}
	}
}
