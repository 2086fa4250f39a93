package shm

import (
	"os"
	"sync"
	"sync/atomic"
)

const (
	// The ranks of a host share hostBudget bytes for their rings. Beyond maxSharingRanks, the budget grows with the ranks.
	hostBudget      = 176 << 20
	maxSharingRanks = 128
	// A ring of mediumRingSize holds any frame whole, and several chunks.
	mediumRingSize = 120 << 10
	// A store to a line that is still in the reader's private cache costs several times as much as one to an evicted line.
	// Without rings larger than that cache, `weft bench --cells stream --sizes 65536` takes 28% longer.
	// This is one huge page, which is much faster to allocate than small pages.
	largeRingSize = 2 << 20
)

// ringSizes are the sizes in bytes that a ring starts with and can reach. Both are multiples of the page size.
type ringSizes struct{ initial, capacity int }

func roundToPages(size int) int { return (size + os.Getpagesize() - 1) &^ (os.Getpagesize() - 1) }

// budget bounds the memory of an endpoint's rings.
type budget struct {
	sizes ringSizes
	// The writer allocates what a ring gains by expanding. The reader has a quota too, since it maps those pages.
	outbound, inbound *quota
}

// newBudget divides a rank's share of hostBudget: two fifths for a ring to each local rank, and the rest for
// expanding the busiest. The expanded rings of both directions take at most expansionLimit bytes.
func newBudget(localRankCount, expansionLimit int) budget {
	share := hostBudget / min(max(localRankCount, 1), maxSharingRanks)
	initialShare := share * 2 / 5
	pageSize, medium := os.Getpagesize(), roundToPages(mediumRingSize)
	pageCount := max(initialShare/max(localRankCount-1, 1)/pageSize, 1)
	sizes := ringSizes{initial: min(pageCount*pageSize, medium), capacity: largeRingSize}
	if share-initialShare < largeRingSize {
		// Mappings that are close together also share their page tables.
		sizes.capacity = medium
	}
	return budget{sizes, newQuota(min(share-initialShare, expansionLimit/2)), newQuota(expansionLimit / 2)}
}

// idleTurnovers times a quota's size must pass through its rings before a lease that carried none of it is idle.
// That bounds the cost of moving memory between rings to a small part of the cost of the traffic.
const idleTurnovers = 32

// quota is memory that rings lease. It is safe for concurrent use.
type quota struct {
	size int
	// clock counts the bytes that have passed through the rings.
	clock atomic.Int64

	mu        sync.Mutex
	freeBytes int
	leases    map[*lease]int
}

func newQuota(size int) *quota { return &quota{size: size, freeBytes: size, leases: map[*lease]int{}} }

// lease is one ring's part of a quota.
type lease struct {
	// quota is nil for a ring that cannot expand.
	quota   *quota
	lastUse atomic.Int64
	// reclaim is called from any goroutine while the lease is idle. It reports whether the ring has given up the memory.
	reclaim func() bool
}

// countTraffic records that size bytes have passed through the ring.
func (l *lease) countTraffic(size int) { l.lastUse.Store(l.quota.clock.Add(int64(size))) }

// resize changes the lease to size bytes, and reports whether the quota allows that. It reclaims idle leases if it has to.
func (l *lease) resize(size int) bool {
	q := l.quota
	q.mu.Lock()
	defer q.mu.Unlock()
	increment := size - q.leases[l]
	if increment > q.freeBytes && size <= q.size {
		q.reclaimIdleLeases(l)
	}
	if increment > q.freeBytes {
		return false
	}
	q.setLease(l, size)
	return true
}

func (q *quota) reclaimIdleLeases(except *lease) {
	for l := range q.leases {
		if l != except && q.clock.Load()-l.lastUse.Load() > idleTurnovers*int64(q.size) && l.reclaim() {
			q.setLease(l, 0)
		}
	}
}

func (q *quota) setLease(l *lease, size int) {
	q.freeBytes += q.leases[l] - size
	if size == 0 {
		delete(q.leases, l)
	} else {
		q.leases[l] = size
	}
}

// release ends the lease. No call of reclaim follows it.
func (l *lease) release() {
	if l.quota != nil {
		l.resize(0)
	}
}
