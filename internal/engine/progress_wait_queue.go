package engine

import (
	"time"

	"github.com/weft/weft/internal/list"
	"github.com/weft/weft/internal/match"
)

// A parked goroutine is queued on what it waits for, so that an event wakes only its own waiters:
//
//	an operation        op.waiter
//	a message           the team's index of probes, by pattern
//	a team's handlers   Team.awaiters
//	a counter           Counter.waiters
//	shared memory, RMA  waitQueue.general
//
// Rare events, such as a failure or a close, wake every waiter that has a predicate.

const (
	// To hand progress off costs a thread switch, which is wasted if the caller comes straight back. After maxWastedHandOffs
	// in a row, parked waiters rely on such callers and on the tick. The case beside-recv is 6 times faster for it.
	maxWastedHandOffs = 256

	// A waiter that events have woken to no effect for throttleDelay is throttled: it is woken only by a sweep, at a tick or
	// when the engine is idle. The case beside-await is 2.6 times faster for it with one such waiter, and 40 times with 30.
	throttleAfterEvents = 2
	throttleDelay       = 8 * tick
	// sweepIntervalPerWaiter is several times the cost of a wake-up, so that many waiters leave time for the work.
	sweepIntervalPerWaiter = 10 * time.Microsecond

	maxFreeWaiters = 4096
)

// waiter is a goroutine that is parked, or about to be.
type waiter struct {
	// These link it into waitQueue.parked, its waitList and the sweep.
	node, listNode, sweepNode list.Node[waiter]
	wakeup                    chan struct{}
	op                        *op
	// queuedOn is its waitList, or probes the index that holds probe. Both may be nil.
	queuedOn *waitList
	probes   *match.Receives[waiter]
	probe    match.Receive[waiter]
	// eventCount is that of the sweep when it parked.
	eventCount                      int
	isParked, hasPredicate, isSwept bool
	// set has the ops of WaitAny.
	set waitSet
	// counter is set if this stands for a Counter, and not for a goroutine.
	counter *Counter
}

// waitList holds the goroutines that wait for one kind of event. Its zero value is empty.
type waitList struct {
	waiters    list.List[waiter]
	isSignaled bool
}

// waitQueue holds the waiting goroutines.
type waitQueue struct {
	// parked has the predicate waiters first, so that to wake them takes no time for the others.
	parked list.List[waiter]
	// handoffTarget is the waiter that was last woken only to make progress, until another caller waits.
	handoffTarget *waiter
	// wakingCount counts those that have been woken but have not yet run. Each will make progress or hand it off.
	wakingCount int
	// workerCount counts the goroutines in progressTransfer. One of them takes over from an owner that stops.
	workerCount int
	// hasProgressOwner is set while a waiter runs the progress loop.
	hasProgressOwner bool
	// hasSignals is set if publishSignals has work: the lists in signaled, or with wakesAll every predicate waiter.
	hasSignals, wakesAll bool
	// hasUnsentFrames is set if a caller has parked without making progress, and left its frames to the waking ones.
	hasUnsentFrames bool
	wastedHandOffs  int
	signaled        []*waitList
	// afterHandler holds the waiters that could not evaluate their predicates, because a handler was running.
	general, afterHandler waitList
	sweep                 sweep

	free   list.FreeList[waiter]
	ticker *ticker
}

// sweep wakes, at a limited rate, the waiters that are throttled and those that may depend on another team's handlers.
type sweep struct {
	// waiters is in order of parking.
	waiters list.List[waiter]
	length  int
	// eventCount counts the events that a waiter may have missed. Those that parked before event number wakesBefore are due.
	eventCount, wakesBefore int
	// isPending is set if there has been an event since the last sweep began. The next begins at nextStart or later.
	isPending bool
	nextStart time.Duration
}

// signalChange says that the predicate of any parked waiter may have become true.
func (q *waitQueue) signalChange() { q.hasSignals, q.wakesAll = true, true }

// signal says that the predicates of the waiters in l may have become true.
func (q *waitQueue) signal(l *waitList) {
	if !l.waiters.Empty() && !l.isSignaled {
		l.isSignaled, q.hasSignals = true, true
		q.signaled = append(q.signaled, l)
	}
}

// signalAndSweep is signal for a list whose waiters can be throttled.
func (q *waitQueue) signalAndSweep(l *waitList) {
	q.signal(l)
	q.sweep.eventCount++
	if q.sweep.length > 0 && !q.sweep.isPending {
		q.sweep.isPending = true
		q.ticker.requireTick()
	}
}

// signalGeneral is for an event that concerns the waiters with no list of their own.
func (q *waitQueue) signalGeneral() { q.signalAndSweep(&q.general) }

// signalHandlerReturn follows a handler of t.
func (q *waitQueue) signalHandlerReturn(t *Team) {
	q.signal(&q.afterHandler)
	q.signalAndSweep(&t.awaiters)
}

// wakeProbes wakes the probes that match a message.
func (q *waitQueue) wakeProbes(probes *match.Receives[waiter], from int, tag uint64) {
	for !probes.Empty() {
		w := probes.Take(from, tag)
		if w == nil {
			return
		}
		w.probes = nil
		q.wake(w)
	}
}

func (q *waitQueue) allocate() *waiter {
	w := q.free.Get()
	if w == nil {
		w = &waiter{wakeup: make(chan struct{}, 1)}
		w.node.Item, w.listNode.Item, w.sweepNode.Item = w, w, w
		w.probe.Init(w)
	}
	return w
}

func (q *waitQueue) release(w *waiter) {
	w.op = nil
	q.free.Put(w, maxFreeWaiters)
}

// enqueue parks w on what it waits for.
func (q *waitQueue) enqueue(w *waiter, wait *waitCondition, isHandlerRunning bool) {
	w.isParked = true
	// A predicate cannot be evaluated while a handler runs, so a caller with its own waiter must then wait for that too.
	w.hasPredicate = wait.op == nil && (wait.waiter == nil || isHandlerRunning)
	if !w.hasPredicate {
		q.parked.PushBack(&w.node)
		return
	}
	q.parked.InsertBefore(&w.node, q.parked.Front())
	switch {
	case isHandlerRunning && !q.isThrottled(wait):
		w.queueOn(&q.afterHandler)
	case wait.reason == forMessage:
		w.probe.Pattern, w.probes = wait.pattern, &wait.team.queues[wait.channel].probes
		w.probes.Add(&w.probe)
	case wait.counter != nil:
		w.queueOn(&wait.counter.waiters)
	case q.isThrottled(wait):
		q.sweep.add(w)
	case wait.reason == forHandlers:
		w.queueOn(&wait.team.awaiters)
		q.sweep.add(w)
	case wait.reason == forSignal:
		w.queueOn(&q.general)
		q.sweep.add(w)
	default:
		w.queueOn(&q.general)
	}
}

// isThrottled reports whether events have long woken a waiter to no effect.
func (q *waitQueue) isThrottled(wait *waitCondition) bool {
	if wait.reason == forMessage || wait.counter != nil || wait.waiter != nil {
		return false
	}
	if wait.lastEvent != q.sweep.eventCount {
		wait.lastEvent = q.sweep.eventCount
		wait.eventsSeen++
	}
	return wait.eventsSeen > throttleAfterEvents && q.ticker.now()-wait.since > throttleDelay
}

func (w *waiter) queueOn(l *waitList) {
	w.queuedOn = l
	l.waiters.PushBack(&w.listNode)
}

func (s *sweep) add(w *waiter) {
	w.isSwept, w.eventCount = true, s.eventCount
	s.waiters.PushBack(&w.sweepNode)
	s.length++
}

// wake wakes w if it is parked.
func (q *waitQueue) wake(w *waiter) {
	if !w.isParked {
		return
	}
	if w.queuedOn != nil {
		w.queuedOn.waiters.Remove(&w.listNode)
	}
	if w.probes != nil {
		w.probes.Remove(&w.probe)
	}
	if w.isSwept {
		q.sweep.waiters.Remove(&w.sweepNode)
		q.sweep.length--
	}
	w.isParked, w.queuedOn, w.probes, w.isSwept = false, nil, nil, false
	q.parked.Remove(&w.node)
	q.wakingCount++
	w.wakeup <- struct{}{}
}

func (q *waitQueue) wakeAll() {
	for w := range q.parked.All {
		q.wake(w)
	}
}

// publishSignals wakes the waiters that have been signaled.
func (q *waitQueue) publishSignals() {
	for _, l := range q.signaled {
		l.isSignaled = false
		for w := range l.waiters.All {
			q.wake(w)
		}
	}
	clear(q.signaled)
	for q.wakesAll && !q.parked.Empty() && q.parked.Front().Item.hasPredicate {
		q.wake(q.parked.Front().Item)
	}
	q.signaled, q.hasSignals, q.wakesAll = q.signaled[:0], false, false
}

// startSweep begins a sweep, if one is pending and its interval has passed.
func (q *waitQueue) startSweep() {
	s := &q.sweep
	if !s.isPending || s.length > 0 && q.ticker.now() < s.nextStart {
		return
	}
	s.isPending, s.wakesBefore = false, s.eventCount
	s.nextStart = q.ticker.now() + time.Duration(s.length)*sweepIntervalPerWaiter
	q.continueSweep()
}

// continueSweep is called by each goroutine that wakes. Woken all at once, they
// would queue for the lock at several times the cost.
func (q *waitQueue) continueSweep() {
	if n := q.sweep.waiters.Front(); n != nil && n.Item.eventCount < q.sweep.wakesBefore {
		q.wake(n.Item)
	}
}

// handOff wakes a parked waiter to be the progress owner, if there is none and hasWork is set.
func (q *waitQueue) handOff(hasWork bool) {
	if q.hasProgressOwner || q.wakingCount > 0 || q.workerCount > 0 {
		return
	}
	if q.handoffTarget != nil && !q.handoffTarget.isParked {
		// The last hand-off was useful: its target finished with no other caller waiting.
		q.handoffTarget, q.wastedHandOffs = nil, 0
	}
	if !q.parked.Empty() && hasWork && q.wastedHandOffs < maxWastedHandOffs {
		q.wastedHandOffs++
		// Each owner activates its own link, so to take them in turn would keep every idle link active.
		q.handoffTarget = q.parked.Back().Item
		q.wake(q.handoffTarget)
	}
}
