package multipath

import (
	"runtime"
	"slices"
	"sync"
)

// workers runs a function for several members in parallel. The caller runs whatever no other goroutine has started, so
// it never waits for a goroutine to be scheduled, and no goroutine outlives its work.
type workers struct {
	run func(*member)
	// help is runPending, stored so that starting a goroutine allocates nothing.
	help func()
	// added is not visible to other goroutines until runAll.
	added []*member

	mu      sync.Mutex
	pending []*member
	// waitingCount counts the goroutines that have been started, but have not run yet.
	waitingCount int
	unfinished   sync.WaitGroup
}

// shouldRunInParallel reports whether a path has several encrypted members. The tuner so
// finds out whether there are idle cores: without any, parallel members halve the throughput.
func (l *Link) shouldRunInParallel() bool {
	hasSibling := func(m *member) bool {
		return countMembers(l.members, func(other *member) bool { return other.path == m.path }) > 1
	}
	return l.options.IsEncrypted && slices.ContainsFunc(l.members, hasSibling) && runtime.GOMAXPROCS(0) > 1
}

func (w *workers) add(m *member) { w.added = append(w.added, m) }

// runAll returns once run has returned for each member that has been added.
func (w *workers) runAll() {
	if len(w.added) == 0 {
		return
	}
	if w.help == nil {
		w.help = func() { w.runPending(true) }
	}
	w.unfinished.Add(len(w.added))
	w.mu.Lock()
	w.pending, w.added = w.added, w.pending
	for ; w.waitingCount < min(len(w.pending), runtime.GOMAXPROCS(0))-1; w.waitingCount++ {
		go w.help()
	}
	w.mu.Unlock()
	w.runPending(false)
	w.unfinished.Wait()
}

func (w *workers) runPending(isHelper bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if isHelper {
		w.waitingCount--
	}
	for len(w.pending) > 0 {
		last := len(w.pending) - 1
		m := w.pending[last]
		w.pending[last], w.pending = nil, w.pending[:last]
		w.mu.Unlock()
		w.run(m)
		w.unfinished.Done()
		w.mu.Lock()
	}
}
