package observe

import (
	"sync"
	"testing"
)

// countAtDepth counts an access at each of several depths of the stack, which also makes that grow and move.
func countAtDepth(c *AccessCounters, depth int) (ownedCount int) {
	if c.TryCount(MappedGet, 3) {
		ownedCount++
	} else {
		c.CountShared(MappedGet, 3, true)
	}
	if depth > 1 {
		ownedCount += countAtDepth(c, depth-1)
	}
	return ownedCount
}

func TestConcurrentAccessesAreAllCounted(t *testing.T) {
	const goroutineCount, rounds, depth = 2 * stripeCount, 100, 200
	var counters AccessCounters
	var goroutines sync.WaitGroup
	for range goroutineCount {
		goroutines.Go(func() {
			for range rounds {
				countAtDepth(&counters, depth)
			}
		})
	}
	goroutines.Wait()
	const total = goroutineCount * rounds * depth
	if got, expected := counters.Sum(), (MappedAccess{Operations: total, ReadBytes: 3 * total}); got != expected {
		t.Errorf("got %+v, expected %+v", got, expected)
	}
}

func TestALoneGoroutineOwnsItsStripes(t *testing.T) {
	const depth = 200
	countAtDepth(new(AccessCounters), 2*depth) // It grows the stack.
	counters := new(AccessCounters)
	countAtDepth(counters, depth)
	if got := countAtDepth(counters, depth); got != depth {
		t.Errorf("%d of %d accesses needed no atomic addition", got, depth)
	}
}
