package engine

import (
	"cmp"
	"fmt"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weft/weft/internal/observe"
	"github.com/weft/weft/internal/wire"
)

// waitDump collects what the waiting goroutines wait for. All are woken, and each describes itself, from its own stack, before
// it parks again. So waiting costs nothing more until a stall report is requested.
type waitDump struct{ waits []observe.Wait }

// diagnostics is the engine's state for stall reports, counters, traces and logs.
type diagnostics struct {
	// dump is set while waiters should describe themselves. dumpMu allows one at a time.
	dump      *waitDump
	dumpMu    sync.Mutex
	waitClock waitClock
	events    []observe.Event
	logs      logQueue
	// isTracing is set while Engine.trace is, for readers without the lock.
	isTracing atomic.Bool
	// freedCollectives has the collectives of the teams that have been freed.
	freedCollectives map[string]observe.CollectiveCount
}

const (
	// handlerDumpTimeout is how long a dump waits for a handler to return, and dumpTimeout for anything else.
	handlerDumpTimeout = 50 * time.Millisecond
	dumpTimeout        = time.Second
	// maxListed bounds the operations and messages that a status describes one by one.
	maxListed = 8
)

// Status says what this rank is doing.
func (e *Engine) Status() (status observe.Status) {
	e.diagnostics.dumpMu.Lock()
	defer e.diagnostics.dumpMu.Unlock()
	e.mu.lock()
	status.Waits = e.collectWaits()
	status.InHandler, status.Closing = e.handlers.running, e.shutdown.started
	status.Unfinished = e.describeUnfinished()
	for t := range entries(e, e.teams.byID) {
		if len(t.members) > 0 {
			status.Teams, status.Held = append(status.Teams, t.getProgress()), t.describeHeld(status.Held)
		}
	}
	e.unlockAndHandOff()
	switch {
	case status.InHandler:
		status.UserLocation = observe.FindUserLocation(runtime.FuncForPC(invokeReturnPC).Name())
	case len(status.Waits) == 0:
		status.UserLocation = cmp.Or(observe.FindUserLocation("weft.Main"), observe.FindUserLocation("runtime.main"))
	}
	return status
}

func (e *Engine) collectWaits() []observe.Wait {
	dump := new(waitDump)
	e.diagnostics.dump = dump
	// The progress owner parks when it sees that another goroutine is waking.
	e.waiters.wakingCount++
	e.waiters.wakeAll()
	for start := e.now(); e.waiters.wakingCount > 1 || e.waiters.hasProgressOwner || e.handlers.running; {
		if waited := e.now() - start; waited > dumpTimeout || waited > handlerDumpTimeout && e.waiters.wakingCount == 1 &&
			e.handlers.running {
			break
		}
		e.mu.unlock()
		time.Sleep(tick / 10)
		e.mu.lock()
	}
	e.diagnostics.dump = nil
	e.waiters.wakingCount--
	e.wakeProgress()
	slices.SortStableFunc(dump.waits, func(a, b observe.Wait) int { return cmp.Compare(b.Length, a.Length) })
	return dump.waits
}

// waitReason is what a wait with no op is for.
type waitReason uint8

const (
	forRequests waitReason = iota
	forMessage
	forHandlers
	forSignal
	forExchange
	forCollective
	forAgreement
	forClose
)

func (e *Engine) describeWait(wait *waitCondition) {
	wait.reportedTo = e.diagnostics.dump
	entry := observe.Wait{CallSite: observe.CaptureStack().CallSite(), Length: e.now() - wait.since}
	team, reason := wait.team, wait.reason
	switch o := wait.op; {
	case o != nil && o.channel == wire.CollectiveChannel && !o.isOutOfBand():
		team, reason = o.member.team, forCollective
	case o != nil:
		entry.For, entry.Peers, entry.Any = o.describe(), o.listNeededRanks(), o.getConn() == nil
	case reason == forRequests:
		entry.For, entry.Any = "started operations", true
		for o := range unfinished(e.listOps()) {
			if o.notifier != nil && wait.counter == &e.notifiers.changes ||
				o.hasWaiter() && (o.waiter == wait.waiter || wait.waiter == nil && o.waiter.counter != nil) {
				entry.Peers = append(entry.Peers, o.listNeededRanks()...)
			}
		}
		entry.Peers = slices.Compact(slices.Sorted(slices.Values(entry.Peers)))
	}
	if team != nil {
		entry.Peers, entry.Any = team.jobRanks(), true
	}
	switch reason {
	case forMessage:
		entry.For = "a message"
		if wait.expectedConn != nil {
			entry.Peers, entry.Any = []int{wait.expectedConn.jobRank()}, false
		}
	case forHandlers:
		entry.For = "an active message"
	case forSignal:
		entry.For = "a write to its memory"
	case forExchange:
		entry.For, entry.Peers, entry.Any = "a step of an exchange", []int{wait.expectedConn.jobRank()}, false
	case forCollective:
		progress := team.getProgress()
		entry.For, entry.Any, entry.Collective = fmt.Sprintf("collective %d of a team of %d", progress.Number, team.Size()), false, &progress
	case forAgreement:
		entry.For, entry.Peers, entry.Any = "the survivors to agree", nil, false
		if s := team.succession; s != nil {
			for _, rank := range s.AwaitedRanks() {
				entry.Peers = append(entry.Peers, s.old.members[rank].conn.jobRank())
			}
			if s.cancelRecruiter != nil && len(entry.Peers) == 0 {
				entry.For = "new processes"
			}
		}
	case forClose:
		entry.For, entry.ForClose = "a call of Close", true
		for _, c := range e.conns.ranks {
			if c.isLiveRank() && !c.closing && c.rank != e.config.Rank {
				entry.Peers = append(entry.Peers, c.rank)
			}
		}
	}
	e.diagnostics.dump.waits = append(e.diagnostics.dump.waits, entry)
}

func (t *Team) jobRanks() []int {
	ranks := make([]int, len(t.members))
	for i := range ranks {
		ranks[i] = t.members[i].conn.jobRank()
	}
	return ranks
}

func (t *Team) getProgress() observe.Progress {
	first := &t.members[0]
	name := observe.TeamName{First: first.conn.jobRank(), Number: wire.Header{Route: first.route}.Team()}
	return observe.Progress{Team: name, Number: t.collectives.Sequence()}
}

func (o *op) listNeededRanks() []int {
	switch {
	case o.getConn() != nil:
		return []int{o.getConn().jobRank()}
	case o.stage == posted:
		return o.team.jobRanks()
	}
	return nil
}

// describe says what an unfinished op waits for.
func (o *op) describe() string {
	what := "its " + describeKind(o.header)
	switch {
	case o.channel == wire.CollectiveChannel:
		return "a message of team creation"
	case o.stage == posted && o.entry.Mask == 0:
		return "a message with any tag"
	case o.stage == posted:
		return fmt.Sprintf("a message with tag %d", o.entry.Tag)
	case o.stage == receiving:
		return fmt.Sprintf("the last %d bytes of a transfer", o.transfer.size-o.transfer.received)
	case !o.outbound:
		return "a started operation"
	case o.channel == wire.TaggedChannel:
		what += fmt.Sprintf(" with tag %d", o.header.Word)
	case o.channel == wire.AMChannel && o.header.Kind() != wire.Flush:
		what += fmt.Sprintf(" to handler %d", uint16(o.header.Word))
	}
	switch {
	case o.conn.link == nil:
		return "a connection for " + what
	case o.stage == offloaded:
		return "the NIC to complete " + what
	case o.stage != awaiting:
		return "credit or buffer space for " + what
	case o.channel == wire.TaggedChannel:
		return "a receive of " + what
	}
	return "a response to " + what
}

func (e *Engine) describeUnfinished() (lines []string) {
	count := 0
	for o := range unfinished(e.listOps()) {
		if o.detached || o.getConn() == nil && o.stage != posted || o.channel == wire.CollectiveChannel || o.waiter != nil &&
			o.waiter.op == o {
			continue
		}
		count++
		if count <= maxListed {
			lines = append(lines, fmt.Sprintf("an operation that needs %s, from %v", o.describe(), o.getConn()))
		}
	}
	if count > maxListed {
		lines = append(lines, fmt.Sprintf("%d more operations", count-maxListed))
	}
	return lines
}

// describeHeld appends the oldest unexpected message, and the active messages that have no handler.
func (t *Team) describeHeld(lines []string) []string {
	if transfer := t.queues[wire.TaggedChannel].messages.Oldest(); transfer != nil && len(lines) < maxListed {
		lines = append(lines, fmt.Sprintf("unreceived messages, the oldest from %v with tag %d", transfer.conn, transfer.first.Word))
	}
	for i := range t.members {
		for _, queue := range t.members[i].amQueues {
			if queue != nil && queue.unhandledSince != 0 && len(lines) < maxListed {
				lines = append(lines, fmt.Sprintf("a queued %s from %v for id %d, which has no handler",
					describeKind(wire.Header{Meta: wire.Meta(wire.Short, queue.channel, 0)}), queue.member.conn, uint16(queue.entries.Front().Item.first.Word)))
			}
		}
	}
	return lines
}
