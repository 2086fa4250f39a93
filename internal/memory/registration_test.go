package memory

import (
	"bytes"
	"errors"
	"runtime"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weft/weft/internal/raw"
)

func FuzzParseRegions(f *testing.F) {
	f.Add(AppendRegions(nil, []Region{{NIC: 1, Address: 2, RemoteKey: 3}, {NIC: 200}}))
	f.Add(make([]byte, (MaxRegions+1)*EncodedRegionSize))
	f.Add([]byte{1})
	f.Fuzz(func(t *testing.T, encoded []byte) {
		if regions, ok := ParseRegions(nil, encoded); ok && (len(regions) > MaxRegions || !bytes.Equal(AppendRegions(nil, regions), encoded)) {
			t.Errorf("%x gives %x", encoded, regions)
		}
	})
}

func TestAddressKeepsTheOffsetInAHugePage(t *testing.T) {
	memory := make([]byte, hugePageSize)
	for offset := 0; offset < len(memory); offset += 4099 {
		if address := newKey(memory[offset:], 0).Address(); (address-uint64(raw.Address(memory[offset:])))%hugePageSize != 0 {
			t.Fatalf("%p has the address %#x", &memory[offset], address)
		}
	}
}

// countingRegistrar has two NICs. It records the flags in the local key.
type countingRegistrar struct {
	attemptCount, openCount atomic.Int64
	err                     error
}

func (r *countingRegistrar) Register(_ []byte, _ uint64, flags Flags) (*Registration, error) {
	r.attemptCount.Add(1)
	if r.err != nil {
		return nil, r.err
	}
	r.openCount.Add(1)
	return &Registration{Regions: []Region{{LocalKey: uint64(flags)}, {NIC: 1}}, Close: func() error {
		r.openCount.Add(-1)
		return nil
	}}, nil
}

func newTestRegistrationCache(t *testing.T, pinnedLimit int) (*RegistrationCache, *countingRegistrar) {
	r := new(countingRegistrar)
	c := NewRegistrationCache(r, &FallbackLog{Warn: func(string, ...any) {}})
	c.pinnedLimit = pinnedLimit
	t.Cleanup(func() {
		if c.Close(); r.openCount.Load() != 0 {
			t.Errorf("%d registrations are left after Close", r.openCount.Load())
		}
	})
	return c, r
}

// acquireRepeatedly returns the entry that the third use of buf gets.
func acquireRepeatedly(c *RegistrationCache, buf []byte, flags Flags) (entry *CacheEntry) {
	for range 3 {
		entry.Release()
		entry, _ = c.Acquire(buf, flags)
		c.workers.Wait()
	}
	return entry
}

func TestCacheRegistersReusedSlicesWithTheFlagsThatTheyNeed(t *testing.T) {
	c, r := newTestRegistrationCache(t, maxCachedBytes)
	buf := make([]byte, 2*MinCachedSize)
	c.Acquire(buf, 0)
	if c.workers.Wait(); r.attemptCount.Load() != 0 {
		t.Error("a slice was registered at its first use")
	}
	for _, flags := range []Flags{0, Readable} {
		expected := uint64(flags | LocallyWritable | RelaxedOrdering)
		if regions := acquireRepeatedly(c, buf, flags).Regions(); regions == nil || regions[0].LocalKey != expected {
			t.Errorf("the regions are %x, expected the flags %#x", regions, expected)
		}
	}
	if allocations := testing.AllocsPerRun(10, func() {
		if entry, offset := c.Acquire(buf[7:][:MinCachedSize], Readable); entry == nil || offset != 7 {
			t.Errorf("a part of the slice has the entry %v and the offset %d", entry, offset)
		}
	}); allocations != 0 {
		t.Errorf("a hit makes %v allocations", allocations)
	}
}

func TestCacheNeverReturnsTheEntryOfADeadSlice(t *testing.T) {
	c, r := newTestRegistrationCache(t, maxCachedBytes)
	dead := acquireRepeatedly(c, make([]byte, MinCachedSize), 0)
	dead.Release()
	// A cleanup may run long after the allocator has reused the addresses.
	dead.cleanup.Stop()
	runtime.GC()
	buf := make([]byte, MinCachedSize)
	dead.start = raw.Address(buf)
	if entry := acquireRepeatedly(c, buf, 0); entry == nil || entry == dead {
		t.Errorf("a new slice at the same address has the entry %p, and the dead one had %p", entry, dead)
	}
	for deadline := time.Now().Add(time.Minute); r.openCount.Load() > 1; runtime.GC() {
		if time.Now().After(deadline) {
			t.Fatal("the second slice stays registered after its death")
		}
	}
}

func TestCacheSkipsMemoryWhosePagesMayBeReplaced(t *testing.T) {
	c, r := newTestRegistrationCache(t, maxCachedBytes)
	mapped, err := unix.Mmap(-1, 0, MinCachedSize, unix.PROT_READ, unix.MAP_PRIVATE|unix.MAP_ANON)
	if err != nil {
		t.Fatal(err)
	}
	if acquireRepeatedly(c, mapped, 0) != nil || unix.Munmap(mapped) != nil {
		t.Error("a mapping was registered, or cannot be unmapped")
	}
	if CanShare() == nil {
		s, err := Allocate(MinCachedSize, true)
		if err != nil {
			t.Fatal(err)
		}
		if acquireRepeatedly(c, s.Bytes, 0) != nil || s.Close() != nil {
			t.Error("a shared segment was registered, or cannot be closed")
		}
	}
	r.err = errors.New("no memory")
	if acquireRepeatedly(c, make([]byte, MinCachedSize), 0) != nil || r.attemptCount.Load() != 1 {
		t.Errorf("there were %d attempts to register, expected one, which fails", r.attemptCount.Load())
	}
}

func TestCacheIsBoundedAndKeepsEntriesInUse(t *testing.T) {
	const capacity = 3
	c, r := newTestRegistrationCache(t, capacity*2*MinCachedSize)
	memory := make([]byte, MinCachedSize+2*maxCacheEntries)
	held := acquireRepeatedly(c, memory[:MinCachedSize], 0)
	for i := 1; i < 2*maxCacheEntries; i++ {
		entry := acquireRepeatedly(c, memory[i:][:MinCachedSize], 0)
		if entry.Release(); entry == nil || r.openCount.Load() > capacity {
			t.Fatalf("slice %d has the entry %v, and %d are registered", i, entry, r.openCount.Load())
		}
	}
	for i := 1; i < 2*maxCacheEntries; i++ {
		c.Acquire(memory[i:][:MinCachedSize+1], 0)
	}
	if entry, _ := c.Acquire(memory[:MinCachedSize], 0); entry != held || len(c.entries) > maxCacheEntries {
		t.Errorf("the entry in use was evicted, or there are %d entries", len(c.entries))
	}
}
