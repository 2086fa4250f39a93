package shm

// Once a burst is prefetchThreshold bytes long, cache lines are prefetched up to
// prefetchDistance bytes ahead of it, prefetchStep bytes at a time.
const (
	prefetchThreshold = 64
	prefetchDistance  = 512
	prefetchStep      = 256
)

// prefetcher overlaps the cache misses of a burst of frames. They would otherwise be serial: at the reader
// because each header locates the next, and at the writer because the lock between two frames waits for the
// stores of the first. A single frame does not prefetch, as that would take lines that the peer is about to use.
//
// Without it, `weft bench --cells stream --sizes 8` takes 16% longer between cores with separate L3 caches.
type prefetcher struct {
	// The next prefetch is due when a frame starts at or after trigger. The lines before end have been prefetched.
	trigger, end int
}

func (l *prefetcher) restart(position int) { l.trigger, l.end = position+prefetchThreshold, 0 }

// advance moves l.end, and returns how many bytes before it are to be prefetched.
func (l *prefetcher) advance(position, limit int) int {
	start := max(position, l.end)
	l.trigger, l.end = position+prefetchStep, min(position+prefetchDistance, limit)
	return max(l.end-start, 0)
}
