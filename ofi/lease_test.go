//go:build libfabric

package ofi

import (
	"errors"
	"runtime"
	"testing"
	"time"
	"weak"

	"github.com/weft/weft/internal/memory"
	"github.com/weft/weft/internal/transport"
)

// leaseMemory registers bytes at target, and returns once origin has a lease on them.
func leaseMemory(t *testing.T, origin, target *fabricLink, bytes []byte) (*readPair, *memory.Registration) {
	registration := requireValue(target.provider.Register(bytes, 0, memory.Mappable))
	p := &readPair{t: t, origin: origin, target: target, dst: make([]byte, len(bytes))}
	p.request.Remote = transport.RMAAddress{Regions: registration.Regions}
	p.start(p.dst)
	requireNoError(t, p.wait())
	return p, registration
}

func TestMockAGetAfterARecallDoesNotReleaseTheLeaseOfAnother(t *testing.T) {
	m := newMock(t, strictest)
	a, b := openLinks(t, m.path)
	p, registration := leaseMemory(t, a, b, make([]byte, 64))
	m.set("holds_rma", 1)
	p.start(p.dst)
	requireNoError(t, registration.Close())
	pollUntil(t, "the recall arrives", a, b, func() bool { return evaluateLocked(a, func() bool { return a.receiver.arrived > 2 }) })
	p.start(p.dst)
	if err := p.wait(); !errors.Is(err, errNotLeased) {
		t.Errorf("the second get returned %v, expected %v", err, errNotLeased)
	}
	sent := evaluateLocked(a, func() uint32 { return a.sender.sent })
	pollUntil(t, "every packet arrives", a, b, func() bool { return evaluateLocked(b, func() bool { return b.receiver.arrived >= sent }) })
	m.set("holds_rma", 0)
	if err := p.wait(); err != nil {
		t.Errorf("the first get returned %v", err)
	}
	pollUntil(t, "the region is closed", a, b, func() bool { return m.get("remote_regions") == 0 })
}

func TestMockMemoryOutlivesTheLastPutOfALinkThatHasEnded(t *testing.T) {
	a, b := openLinks(t, newMock(t, strictest).path)
	bytes := make([]byte, 64)
	pointer := weak.Make(&bytes[0])
	_, registration := leaseMemory(t, a, b, bytes)
	requireNoError(t, a.Close())
	pollUntil(t, "the link ends", b, b, func() bool { return b.Err() != nil })
	requireNoError(t, errors.Join(b.Close(), registration.Close()))
	isAliveAfter := func(duration time.Duration) bool {
		b.provider.mu.Lock()
		defer b.provider.mu.Unlock()
		b.provider.expireRetained(time.Now().Add(duration))
		runtime.GC()
		return pointer.Value() != nil
	}
	if !isAliveAfter(retentionTimeout/2) || isAliveAfter(2*retentionTimeout) {
		t.Errorf("the memory was not collected between half and twice the timeout of %v", retentionTimeout)
	}
}

func TestMockHeldLeasesAreBounded(t *testing.T) {
	a, _ := openLinks(t, newMock(t, strictest).path)
	a.provider.mu.Lock()
	defer a.provider.mu.Unlock()
	for handle := range uint64(2 * maxHeldLeases) {
		a.getLease(handle)
		grant := leaseMessage{kind: grantMessage, handle: handle}.encode()
		a.onLeasePacket(grant[:])
	}
	if count := len(a.leases.held); count > maxHeldLeases {
		t.Errorf("the link holds %d leases, over the limit of %d", count, maxHeldLeases)
	}
}
