package memory

import (
	"runtime"
	"slices"
	"sync"
	"weak"

	"github.com/weft/weft/internal/raw"
)

const (
	// MinCachedSize is the length from which a slice is worth an entry in a RegistrationCache.
	MinCachedSize = 256 << 10
	// These bound a RegistrationCache. The bytes count once for each NIC, as they do for the kernel.
	maxCacheEntries = 128
	maxCachedBytes  = 64 << 30
)

// RegistrationCache registers the long ordinary slices that a program transfers repeatedly. It is safe for concurrent use.
//
// A registration refers to physical pages, and is stale once other pages are behind its addresses. The runtime releases only the pages of
// dead objects, so an entry is valid as long as its weak pointer is. Memory that others map and unmap is never registered.
//
// To register memory costs about as much as to copy it, and no transfer waits for that. A slice is
// remembered at its first use, registered in the background at its second, and transferred in place from then on.
type RegistrationCache struct {
	registrar Registrar
	fallbacks *FallbackLog

	mu sync.Mutex
	// entries is in order of use, the latest last.
	entries []*CacheEntry
	// pinnedBytes of pinnedLimit are in use. A registration counts nicCount times.
	pinnedBytes, pinnedLimit, nicCount int
	isRegistering, isClosed            bool
	workers                            sync.WaitGroup
}

// CacheEntry is a range of memory that has been used.
type CacheEntry struct {
	cache *RegistrationCache
	start uintptr
	size  int
	flags Flags
	// object points to the first byte, unless isForeign is set.
	object             weak.Pointer[byte]
	isForeign, isTried bool
	registration       *Registration
	cleanup            runtime.Cleanup
	userCount          int
}

// NewRegistrationCache returns an empty cache. It leaves three quarters of the locked-memory limit to segments and links.
func NewRegistrationCache(r Registrar, fallbacks *FallbackLog) *RegistrationCache {
	pinnedLimit := int(min(readMemlockLimit()/4, maxCachedBytes))
	return &RegistrationCache{registrar: r, fallbacks: fallbacks, pinnedLimit: pinnedLimit, nicCount: 1}
}

// Acquire returns a registration that holds buf, and the offset of buf in it, or nil. flags is Readable if
// peers must be able to read buf, and otherwise 0. The caller keeps buf alive until it calls Release. c may be nil.
func (c *RegistrationCache) Acquire(buf []byte, flags Flags) (entry *CacheEntry, offset uint64) {
	if c == nil || len(buf) < MinCachedSize {
		return nil, 0
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	entry = c.findEntry(buf, flags)
	switch {
	case entry == nil:
		c.addEntry(buf, flags)
	case entry.registration != nil:
		entry.userCount++
		return entry, uint64(raw.Address(buf) - entry.start)
	case !entry.isTried && !c.isRegistering && !c.isClosed && c.makeSpace(len(buf)*c.nicCount):
		c.startRegistration(entry, buf, flags)
	}
	return nil, 0
}

func (c *RegistrationCache) startRegistration(e *CacheEntry, buf []byte, flags Flags) {
	e.start, e.size, e.object = raw.Address(buf), len(buf), weak.Make(&buf[0])
	e.flags |= flags
	e.isTried, c.isRegistering = true, true
	e.userCount++
	c.workers.Go(func() { c.register(e, buf) })
}

// Regions returns the regions of an entry from Acquire, or nil if it is nil.
func (e *CacheEntry) Regions() []Region {
	if e == nil {
		return nil
	}
	return e.registration.Regions
}

// Release ends the use of an entry from Acquire, which may be nil.
func (e *CacheEntry) Release() {
	if e != nil {
		e.cache.mu.Lock()
		defer e.cache.mu.Unlock()
		e.userCount--
	}
}

func (e *CacheEntry) countPinnedBytes() int {
	if e.registration == nil {
		return 0
	}
	return e.size * len(e.registration.Regions)
}

// findEntry returns the latest valid entry that holds buf and has flags or can still get them, and marks it as used.
func (c *RegistrationCache) findEntry(buf []byte, flags Flags) *CacheEntry {
	for i, e := range slices.Backward(c.entries) {
		offset := raw.Address(buf) - e.start
		if len(buf) > e.size || offset > uintptr(e.size-len(buf)) || e.isTried && !e.isForeign && e.flags&flags != flags {
			continue
		}
		if e.isForeign || e.object.Value() != nil {
			c.entries = append(slices.Delete(c.entries, i, i+1), e)
			return e
		}
	}
	return nil
}

func (c *RegistrationCache) addEntry(buf []byte, flags Flags) {
	isUnused := func(e *CacheEntry) bool { return e.userCount == 0 }
	if c.isClosed || len(c.entries) == maxCacheEntries && !c.evictOldest(isUnused) {
		return
	}
	e := &CacheEntry{cache: c, start: raw.Address(buf), size: len(buf), flags: flags}
	if raw.MayFault(buf) {
		e.isForeign, e.isTried = true, true
	} else {
		e.object = weak.Make(&buf[0])
	}
	c.entries = append(c.entries, e)
}

// makeSpace evicts registrations until size more bytes may be pinned, and reports whether they may.
func (c *RegistrationCache) makeSpace(size int) bool {
	for size <= c.pinnedLimit && c.pinnedBytes+size > c.pinnedLimit {
		if !c.evictOldest(func(e *CacheEntry) bool { return e.userCount == 0 && e.registration != nil }) {
			break
		}
	}
	return c.pinnedBytes+size <= c.pinnedLimit
}

// evictOldest removes the least recently used entry for which isEligible is true, and reports whether there was one.
func (c *RegistrationCache) evictOldest(isEligible func(*CacheEntry) bool) bool {
	i := slices.IndexFunc(c.entries, isEligible)
	if i < 0 {
		return false
	}
	e := c.entries[i]
	c.entries = slices.Delete(c.entries, i, i+1)
	c.pinnedBytes -= e.countPinnedBytes()
	if e.registration != nil {
		e.cleanup.Stop()
		c.workers.Go(func() { c.deregister(e.registration) })
	}
	return true
}

func (c *RegistrationCache) deregister(r *Registration) {
	if err := r.Close(); err != nil {
		c.fallbacks.Report("cannot deregister a slice; its pages stay pinned", err)
	}
}

func (c *RegistrationCache) register(e *CacheEntry, buf []byte) {
	var registration *Registration
	var err error
	if !isOverlaid(buf) {
		flags := e.flags | LocallyWritable | RelaxedOrdering
		registration, err = c.registrar.Register(buf, newKey(buf, flags).Address(), flags)
	}
	if err != nil {
		c.fallbacks.Report("cannot register a slice for RDMA; falling back to copies", err, "size", len(buf))
	}
	if !c.finishEntry(e, buf, registration) && registration != nil {
		c.deregister(registration)
	}
}

// finishEntry ends an attempt to register buf, and reports whether e has taken the registration.
func (c *RegistrationCache) finishEntry(e *CacheEntry, buf []byte, registration *Registration) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.isRegistering = false
	e.userCount--
	if registration == nil || len(registration.Regions) == 0 {
		return false
	}
	c.nicCount = len(registration.Regions)
	if c.isClosed || !c.makeSpace(len(buf)*c.nicCount) {
		return false
	}
	e.registration = registration
	c.pinnedBytes += e.countPinnedBytes()
	e.cleanup = runtime.AddCleanup(&buf[0], c.removeEntry, e)
	return true
}

// removeEntry unpins the pages of a slice that has been collected.
func (c *RegistrationCache) removeEntry(dead *CacheEntry) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.evictOldest(func(e *CacheEntry) bool { return e == dead })
}

// Close returns once all the memory is deregistered. c may be nil.
func (c *RegistrationCache) Close() {
	if c == nil {
		return
	}
	c.mu.Lock()
	c.isClosed = true
	for len(c.entries) > 0 {
		c.evictOldest(func(*CacheEntry) bool { return true })
	}
	c.mu.Unlock()
	c.workers.Wait()
}
