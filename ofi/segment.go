package ofi

import (
	"errors"
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"time"

	"github.com/weft/weft/internal/memory"
	"github.com/weft/weft/ofi/internal/fabric"
)

const (
	// recallTimeout bounds the wait for a holder that is stopped. The region then stays open until that holder responds or exits.
	recallTimeout = 250 * time.Millisecond
	// retentionTimeout is longer than Linux retransmits the data of a TCP connection.
	retentionTimeout = 20 * time.Minute
)

// segment is registered memory at its owner: a segment of the engine, or a slice of its registration cache.
type segment struct {
	size   int
	access fabric.Access
	// writable keeps the heap from reusing memory that peers can write. The cache must be the one to see a slice die.
	writable []byte
	regions  map[*domain]*fabric.Region
	holders  map[*fabricLink]struct{}
	// held is device memory that peers can write. It has been acquired until the regions close.
	held memory.DeviceMemory
	// localUseCount counts this endpoint's fragments in flight that use the regions. It is also read without the lock.
	localUseCount atomic.Int32
	// closed is nil until the leases are recalled. It receives the result of closing the regions.
	closed chan error
}

// selectAccess returns how to register memory with flags, or 0 to decline it. The access of a stopped peer may come after the region
// has closed. That is harmless only in memory that peers may map, and for the source of a message, whose sender confirms each read.
func (p *provider) selectAccess(flags memory.Flags) fabric.Access {
	needsRegion := func(d *domain) bool { return d.reader.isAvailable && d.endpoint.NeedsLocalRegions }
	switch isCached := flags&memory.LocallyWritable != 0; {
	case flags&memory.Mappable != 0:
		return fabric.LocalAccess | fabric.RemoteRead | fabric.RemoteWrite
	case isCached && flags&memory.Readable != 0:
		return fabric.LocalAccess | fabric.RemoteRead
	case isCached && slices.ContainsFunc(p.domains, needsRegion):
		return fabric.LocalAccess
	}
	return 0
}

// Register implements memory.Registrar.
func (p *provider) Register(bytes []byte, _ uint64, flags memory.Flags) (*memory.Registration, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	access := p.selectAccess(flags)
	declined := &memory.Registration{Close: func() error { return nil }}
	if access == 0 {
		return declined, nil
	}
	s := &segment{size: len(bytes), access: access}
	if access&fabric.RemoteWrite != 0 {
		s.writable = bytes
	}
	registration, err := p.addSegment(s, rand.Uint64()&^deviceHandleBit, func(d *domain) (*fabric.Region, error) {
		return d.register(bytes, access)
	})
	if errors.Is(err, fabric.ErrQuarantined) {
		return declined, nil
	}
	return registration, err
}

// addSegment gives s a region in each domain, and lets peers lease it by handle.
func (p *provider) addSegment(s *segment, handle uint64, register func(*domain) (*fabric.Region, error)) (*memory.Registration, error) {
	// An idle endpoint has no tick to end a quarantine.
	p.expireRetained(time.Now())
	s.regions, s.holders = map[*domain]*fabric.Region{}, map[*fabricLink]struct{}{}
	for _, d := range p.domains {
		region, err := register(d)
		if err != nil {
			return nil, errors.Join(err, s.closeRegions())
		}
		s.regions[d] = region
	}
	p.segments[handle] = s
	return &memory.Registration{
		Regions: []memory.Region{{NIC: memory.FirstFabricNIC, RemoteKey: handle}},
		Close:   func() error { return p.deregister(handle, s) },
		IsInUse: func() bool { return s.localUseCount.Load() > 0 },
	}, nil
}

func (s *segment) closeRegions() (err error) {
	for _, region := range s.regions {
		err = errors.Join(err, region.Close())
	}
	if s.held != nil {
		s.held.Release()
	}
	return err
}

func (s *segment) countLocalUse(change int) {
	s.localUseCount.Add(int32(change))
	s.closeIfReleased()
}

func (p *provider) deregister(handle uint64, s *segment) error {
	p.mu.Lock()
	delete(p.segments, handle)
	s.closed = make(chan error, 1)
	s.closeIfReleased()
	for holder := range s.holders {
		holder.sendLeaseMessage(leaseMessage{kind: recallMessage, handle: handle})
	}
	p.mu.Unlock()
	if isDeviceHandle(handle) && len(s.closed) == 0 {
		// Closing the device memory waits for s.held, as long as its context allows.
		return nil
	}
	select {
	case err := <-s.closed:
		return err
	case <-time.After(recallTimeout):
		return nil
	}
}

func (s *segment) closeIfReleased() {
	if s.closed != nil && len(s.holders) == 0 && s.localUseCount.Load() == 0 {
		s.closed <- s.closeRegions()
	}
}

// retention is how long a segment stays in provider.retained.
type retention struct {
	deadline    time.Time
	isPermanent bool
}

// retain keeps the heap from reusing the memory of s, since a provider finishes a write that has begun even if its region has closed.
// Device memory is the user's to reuse, so its regions are quarantined instead.
// Unless the holder has ended the link itself it may be stopped, and then no time is long enough.
func (p *provider) retain(s *segment, hasHolderEnded bool) {
	p.retained[s] = retention{time.Now().Add(retentionTimeout), p.retained[s].isPermanent || !hasHolderEnded}
	if s.held != nil {
		for _, region := range s.regions {
			region.BeginQuarantine()
		}
	}
}

func (p *provider) expireRetained(now time.Time) {
	for s, r := range p.retained {
		if !r.isPermanent && now.After(r.deadline) {
			delete(p.retained, s)
			for _, region := range s.regions {
				region.EndQuarantine()
			}
		}
	}
}
