package engine

import (
	"context"
	"runtime"
	"sync"
	"testing"
	"time"

	"github.com/weft/weft/internal/wire"
)

// runWhenParked calls f with the lock held, once count goroutines are parked and no other is making progress.
func runWhenParked(e *Engine, count int, f func()) {
	for isDone := false; !isDone; runtime.Gosched() {
		e.RunLocked(func() {
			isDone = countParked(e) == count && !e.hasProgressOwner()
			if isDone {
				f()
			}
		})
	}
}

func countParked(e *Engine) (count int) {
	for range e.waiters.parked.All {
		count++
	}
	return count
}

func TestAnEventWakesOnlyItsOwnWaiters(t *testing.T) {
	const waitersOfEachKind = 20
	e, _ := newEngineWithPausingLinks(t)
	ctx, cancel := context.WithCancel(t.Context())
	var waiters sync.WaitGroup
	defer waiters.Wait()
	defer cancel()
	var teams []*Team
	var counters []*Counter
	for i := range waitersOfEachKind {
		team, counter := e.NewTeam(), e.NewCounter()
		team.SetMembers(0, []Address{team.Address(), {JobRank: 1}})
		teams, counters = append(teams, team), append(counters, counter)
		source := &Source{Team: e.World(), Mask: AnyTag}
		waiters.Go(func() { _, _ = source.Probe(ctx, uint64(i), 1) })
		waiters.Go(func() { _ = team.Await(ctx, func() bool { return false }) })
		waiters.Go(func() { _ = counter.Wait(ctx, 1) })
	}
	parkedCount := 3 * waitersOfEachKind
	requireOneWakeUp := func(name string, event func()) {
		runWhenParked(e, parkedCount, func() {
			event()
			e.wakeSignaledWaiters()
			if wokenCount := parkedCount - countParked(e); wokenCount != 1 {
				t.Errorf("%s woke %d goroutines, expected 1", name, wokenCount)
			}
		})
	}
	requireOneWakeUp("a message", func() { e.onShortMessage(e.conns.get(1), newHeader(wire.Short, wire.TaggedChannel, 0, 7), nil) })
	parkedCount--
	requireOneWakeUp("a counted operation", func() { counters[3].countResult(nil, 0, nil) })
	parkedCount--
	requireOneWakeUp("a handler", func() { e.waiters.signalHandlerReturn(teams[5]) })
}

func TestAwaitSeesTheHandlersOfAnotherTeam(t *testing.T) {
	e, links := newEngineWithPausingLinks(t)
	team, hasRun, result := e.NewTeam(), false, make(chan error)
	team.SetMembers(0, []Address{team.Address(), {JobRank: 1}})
	e.World().Handle(1, &Handler{Run: func(HandlerCall, int, []byte, []byte) { hasRun = true }})
	go func() { result <- team.Await(t.Context(), func() bool { return hasRun }) }()
	runWhenParked(e, 1, func() { links[1].deliver(frame{Header: newHeader(wire.Short, wire.AMChannel, 0, 1)}) })
	if err := <-result; err != nil {
		t.Fatal(err)
	}
}

func TestFlushVisitsOnlyMembersWithOperationsOutstanding(t *testing.T) {
	e, _ := newEngineWithPausingLinks(t)
	team := e.World()
	for _, rank := range []int{1, 2, 2} {
		// The first message after a flush is counted, and the others are direct.
		for range 3 {
			if err := team.Member(rank).SendAM(t.Context(), Envelope{}, nil, nil); err != nil {
				t.Fatal(err)
			}
		}
		if err := team.Flush(t.Context(), nil, ScopeAll); err != nil {
			t.Fatal(err)
		}
		if len(team.unflushed) != 1 || team.unflushed[0].rank != rank {
			t.Errorf("after messages to rank %d, Flush visited %d members", rank, len(team.unflushed))
		}
	}
	if m := team.Member(2); m.issued[amIssued] != 2 || m.flushed != m.issued {
		t.Errorf("%v operations were counted and %v flushed, expected 2 active messages", m.issued, m.flushed)
	}
}

func TestABlockedSendNeedsNoCheckBeforeTheStallTimeout(t *testing.T) {
	e := newEngineWithStoppingPeer(t, new(stoppingPeer))
	ctx, cancel := context.WithCancel(t.Context())
	var sender sync.WaitGroup
	defer sender.Wait()
	defer cancel()
	sender.Go(func() { _ = e.World().Member(1).Send(ctx, wire.TaggedChannel, 0, nil, 0, true) })
	// The check that parking has scheduled comes first.
	next := time.Duration(1)
	for next == 1 {
		runWhenParked(e, 1, func() { next = e.stalls.getNextCheck() })
	}
	if next < e.config.StallTimeout {
		t.Errorf("the next check is at %v, before the stall timeout of %v", next, e.config.StallTimeout)
	}
}
