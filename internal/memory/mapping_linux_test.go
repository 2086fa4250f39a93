package memory

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"runtime"
	"slices"
	"sync"
	"testing"

	"golang.org/x/sys/unix"
)

// testCache is a MappingCache whose keys all name one segment.
type testCache struct {
	*MappingCache
	segment *Segment

	mu       sync.Mutex
	warnings []string
}

func newTestCache(t *testing.T, size int) *testCache {
	c := &testCache{segment: requireValue(Allocate(size, true))}
	fallbacks := &FallbackLog{Warn: func(message string, args ...any) {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.warnings = append(c.warnings, fmt.Sprint(message, args))
	}}
	c.MappingCache = NewMappingCache(func(context.Context, int, uint64) (*os.File, error) {
		fd, err := unix.Dup(int(c.segment.file.Fd()))
		return os.NewFile(uintptr(fd), "segment"), err
	}, fallbacks)
	t.Cleanup(func() { _, _ = c.Close(), c.segment.Close() })
	return c
}

func (c *testCache) waitForMapping(id uint64) (*Mapping, error) {
	for {
		m, pending, err := c.Lookup(1, id)
		if pending == nil {
			return m, err
		}
		<-pending
	}
}

func setMaxMapCount(t *testing.T, count int64) {
	RunFinalizers()
	previous := maxMapCount
	maxMapCount = count
	t.Cleanup(func() { maxMapCount = previous })
}

func countProcessMappings() int {
	return bytes.Count(requireValue(os.ReadFile("/proc/self/maps")), []byte("\n"))
}

func TestCacheFallsBackAtMappingLimit(t *testing.T) {
	setMaxMapCount(t, 400)
	c, refusedCount := newTestCache(t, 8), 0
	for id := range uint64(300) {
		if _, err := c.waitForMapping(id); err != nil {
			if !errors.Is(err, errMappingLimit) || IsPermanent(err) {
				t.Fatal(err)
			}
			refusedCount++
		}
	}
	if refusedCount < 200 || refusedCount > 220 || len(c.warnings) != 3 {
		t.Errorf("%d of 300 mappings were refused, with the warnings %q", refusedCount, c.warnings)
	}
	if _, err := c.View(t.Context(), 1, 0); err != nil {
		t.Errorf("the cache left no mapping for a view: %v", err)
	}
	if err := c.Forget(1); err != nil {
		t.Fatal(err)
	}
	if _, err := c.waitForMapping(0); err != nil {
		t.Errorf("closed mappings were not collected: %v", err)
	}
}

func TestOwnSegmentsFallBackAtMappingLimit(t *testing.T) {
	setMaxMapCount(t, 400)
	var segments []*Segment
	for range 150 {
		segments = append(segments, requireValue(AllocateOrFallBack(8, true)))
	}
	shared := slices.IndexFunc(segments, func(s *Segment) bool { return errors.Is(s.SharingErr, errMappingLimit) })
	if shared < 90 || shared > 100 {
		t.Errorf("%d segments are shared, expected about 100", shared)
	}
	for _, s := range segments {
		if err := s.CloseAndKeep(true); err != nil {
			t.Fatal(err)
		}
	}
	clear(segments)
	if s, err := Allocate(8, true); err != nil || s.Close() != nil {
		t.Errorf("closed segments were not collected: %v", err)
	}
}

func TestClosedViewsLeaveNoMappings(t *testing.T) {
	for _, size := range []int{8, 3 << 20} {
		c, before := newTestCache(t, size), countProcessMappings()
		for range 1000 {
			requireValue(c.View(t.Context(), 1, 1)).Bytes[0]++
			if err := c.Drop(1, 1); err != nil {
				t.Fatal(err)
			}
		}
		if added := countProcessMappings() - before; added > 100 || c.segment.Bytes[0] != 1000%256 {
			t.Errorf("1000 views of %d bytes left %d mappings, and the value %d", size, added, c.segment.Bytes[0])
		}
		if count := c.segment.Control.mappingCount.Load(); count != 0 {
			t.Errorf("mappingCount is %d, expected 0", count)
		}
	}
}

func TestViewsUseHeapOnlyAtAddressLimit(t *testing.T) {
	const size = 8 << 20
	c := newTestCache(t, size)
	measureHeapGrowth := func(id uint64) int64 {
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		requireValue(c.View(t.Context(), 1, id)).Bytes[size-1]++
		runtime.ReadMemStats(&after)
		return int64(after.TotalAlloc - before.TotalAlloc)
	}
	if growth := measureHeapGrowth(1); growth >= size || len(c.warnings) != 0 {
		t.Errorf("a view took %d bytes of heap, with the warnings %q", growth, c.warnings)
	}
	free, reserved := viewSpace.free, viewSpace.reserved
	defer func() { viewSpace.free, viewSpace.reserved = free, reserved }()
	viewSpace.free, viewSpace.reserved = nil, readViewSpaceLimit()
	if growth := measureHeapGrowth(2); growth < size || len(c.warnings) != 1 || c.segment.Bytes[size-1] != 2 {
		t.Errorf("at the limit a view took %d bytes of heap, with the warnings %q", growth, c.warnings)
	}
}

func TestCollectionFreesPagesThatPeersStillMap(t *testing.T) {
	s := requireValue(Allocate(8, true))
	m := requireValue(NewMapping(s.file))
	s.Bytes[0] = 1
	if err := s.CloseAndKeep(false); err != nil || s.Bytes[0] != 1 || m.Control.IsOpen() {
		t.Fatalf("got error %v and value %d", err, s.Bytes[0])
	}
	RunFinalizers()
	if m.Bytes[0] != 0 || m.Close() != nil {
		t.Error("the pages of an unreachable segment were not freed")
	}
}
