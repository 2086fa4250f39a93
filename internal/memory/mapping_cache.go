package memory

import (
	"context"
	"errors"
	"os"
	"sync"
)

// ErrNoSharedMemory says that two ranks share no memory.
var ErrNoSharedMemory = errors.New("the ranks do not share memory")

// IsPermanent reports whether err says that a segment can never be mapped, which is not a fallback.
func IsPermanent(err error) bool {
	return errors.Is(err, ErrNoSharedMemory) || errors.Is(err, ErrNotMappable) || errors.Is(err, ErrClosed)
}

// FetchFunc returns the file of a rank's segment, or an error such as ErrNoSharedMemory or ErrNotMappable.
type FetchFunc func(ctx context.Context, rank int, id uint64) (*os.File, error)

// MappingCache maps the segments of other ranks on demand. It is safe for concurrent use.
type MappingCache struct {
	fetchFile FetchFunc
	fallbacks *FallbackLog

	mu sync.Mutex
	// entries is nil after Close.
	entries map[cacheKey]*cacheEntry
	// remoteRanks holds the ranks that share no memory with this one.
	remoteRanks map[int]bool
	// missesUntilSweep amortizes the removal of failed entries and closed segments.
	missesUntilSweep int

	ctx     context.Context
	cancel  context.CancelFunc
	fetches sync.WaitGroup
}

type cacheKey struct {
	rank   int
	id     uint64
	isView bool
}

// cacheEntry is pending until one of mapping and err is set. Then ready is closed.
type cacheEntry struct {
	mapping *Mapping
	err     error
	ready   chan struct{}
}

// NewMappingCache returns an empty cache.
func NewMappingCache(fetchFile FetchFunc, fallbacks *FallbackLog) *MappingCache {
	c := &MappingCache{fetchFile: fetchFile, fallbacks: fallbacks, entries: map[cacheKey]*cacheEntry{}, remoteRanks: map[int]bool{}}
	c.ctx, c.cancel = context.WithCancel(context.Background())
	return c
}

// Find is Lookup for callers that treat all errors alike.
func (c *MappingCache) Find(rank int, id uint64) (m *Mapping, pending <-chan struct{}) {
	m, pending, _ = c.Lookup(rank, id)
	return m, pending
}

// Lookup returns, without waiting, one of: the mapping of a segment, a channel that is
// closed when it is worth calling again, or the reason that there is no mapping.
func (c *MappingCache) Lookup(rank int, id uint64) (m *Mapping, pending <-chan struct{}, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	e, err := c.getEntry(cacheKey{rank: rank, id: id})
	switch {
	case err != nil:
		return nil, nil, err
	case e.mapping == nil && e.err == nil:
		return nil, e.ready, nil
	}
	return e.mapping, nil, e.err
}

// View returns a mapping of a segment whose Bytes stay valid for ever, even when the Mapping is unreachable.
func (c *MappingCache) View(ctx context.Context, rank int, id uint64) (*Mapping, error) {
	c.mu.Lock()
	e, err := c.getEntry(cacheKey{rank: rank, id: id, isView: true})
	c.mu.Unlock()
	if err != nil {
		return nil, err
	}
	if err := Await(ctx, e.ready); err != nil {
		return nil, err
	}
	return e.mapping, e.err
}

// MapUncached returns a new mapping that only the caller closes. It returns nil and no error if the segment cannot be mapped.
func (c *MappingCache) MapUncached(ctx context.Context, rank int, id uint64) (*Mapping, error) {
	m, err := c.mapSegment(ctx, cacheKey{rank: rank, id: id})
	if err != nil {
		return nil, ctx.Err()
	}
	return m, nil
}

// getEntry returns the entry for key, and starts to fill it if it is new. The caller holds c.mu.
func (c *MappingCache) getEntry(key cacheKey) (*cacheEntry, error) {
	switch {
	case c.entries == nil:
		return nil, ErrClosed
	case c.remoteRanks[key.rank]:
		return nil, ErrNoSharedMemory
	}
	e := c.entries[key]
	if e == nil {
		c.sweep()
		e = &cacheEntry{ready: make(chan struct{})}
		c.entries[key] = e
		c.fetches.Go(func() { c.fillEntry(key, e) })
	}
	return e, nil
}

func (c *MappingCache) fillEntry(key cacheKey, e *cacheEntry) {
	m, err := c.mapSegment(c.ctx, key)
	c.mu.Lock()
	defer c.mu.Unlock()
	e.mapping, e.err = m, err
	switch {
	case c.entries[key] != e:
		_ = m.Close() // The entry was removed meanwhile, and no caller is left to report to.
	case errors.Is(err, ErrNoSharedMemory):
		c.remoteRanks[key.rank] = true
	case err != nil && key.isView:
		delete(c.entries, key)
	}
	close(e.ready)
}

func (c *MappingCache) mapSegment(ctx context.Context, key cacheKey) (*Mapping, error) {
	m, err := c.fetchAndMap(ctx, key)
	// View returns its error to the user.
	if err != nil && !key.isView && !IsPermanent(err) && ctx.Err() == nil {
		c.fallbacks.Report("cannot map a peer's segment; falling back to messages", err, "peer", key.rank)
	}
	return m, err
}

func (c *MappingCache) fetchAndMap(ctx context.Context, key cacheKey) (*Mapping, error) {
	file, err := c.fetchFile(ctx, key.rank, key.id)
	if err != nil {
		return nil, err
	}
	defer file.Close() //nolint:errcheck // nothing was written through it
	if !key.isView {
		return newMapping(file, cacheVMALimit())
	}
	return newView(file, func(cause error) {
		c.fallbacks.Report("a slice of a peer's segment counts as Go heap", cause, "peer", key.rank)
	})
}

// sweep counts a cache miss, and periodically removes failed entries and those of closed segments.
func (c *MappingCache) sweep() {
	c.missesUntilSweep--
	if c.missesUntilSweep > 0 {
		return
	}
	for key, e := range c.entries {
		if e.err != nil || e.mapping != nil && !e.mapping.Control.IsOpen() {
			_ = c.remove(key) // The owner has freed the pages in any case.
		}
	}
	c.missesUntilSweep = len(c.entries) + 8
}

func (c *MappingCache) remove(key cacheKey) error {
	e := c.entries[key]
	if e == nil {
		return nil
	}
	delete(c.entries, key)
	return e.mapping.Close()
}

// Drop closes the mapping and the view of a segment.
func (c *MappingCache) Drop(rank int, id uint64) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return errors.Join(c.remove(cacheKey{rank, id, false}), c.remove(cacheKey{rank, id, true}))
}

// Forget closes the mappings of a rank's segments, and removes all state about the rank.
func (c *MappingCache) Forget(rank int) (err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.remoteRanks, rank)
	for key := range c.entries {
		if key.rank == rank {
			err = errors.Join(err, c.remove(key))
		}
	}
	return err
}

// Close closes every mapping. Later lookups fail with ErrClosed.
func (c *MappingCache) Close() (err error) {
	c.mu.Lock()
	for key := range c.entries {
		err = errors.Join(err, c.remove(key))
	}
	c.entries = nil
	c.mu.Unlock()
	c.cancel()
	c.fetches.Wait()
	return err
}

// Await waits until done is closed or ctx ends. If both hold, it returns nil.
func Await(ctx context.Context, done <-chan struct{}) error {
	select {
	case <-done:
	case <-ctx.Done():
	}
	select {
	case <-done:
		return nil
	default:
		return ctx.Err()
	}
}
