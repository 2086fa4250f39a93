//go:build !race

package simulator

import (
	"context"
	"flag"
	"slices"
	"strconv"
	"testing"
	"testing/synctest"

	"github.com/weft/weft/internal/engine"
	"github.com/weft/weft/internal/wire"
)

var (
	seedCount    = flag.Uint64("seeds", 300, "how many seeds to run")
	firstSeed    = flag.Uint64("first", 1, "the first seed")
	skipsTraffic = flag.Bool("only-agreements", false, "run only Shrink, Replace, Grow and Close, which is several times as fast")
	oneSeed      = flag.Uint64("seed", 0, "replay only this seed, and with -v log each step")
)

func TestInvariantsHold(t *testing.T) {
	if *oneSeed != 0 {
		simulate(t, *oneSeed, true)
		return
	}
	for seed := *firstSeed; seed < *firstSeed+*seedCount; seed++ {
		t.Run(strconv.FormatUint(seed, 10), func(t *testing.T) { simulate(t, seed, false) })
	}
}

func TestASeedReplaysExactly(t *testing.T) {
	histories := map[uint64]bool{}
	for seed := range uint64(30) {
		first, second := simulate(t, seed, false), simulate(t, seed, false)
		if first != second || histories[first] {
			t.Errorf("seed %d gave the digests %x and %x, expected two equal ones that are not in %v", seed, first, second, histories)
		}
		histories[first] = true
	}
}

// simulate runs one job, and returns a digest of its history.
func simulate(t *testing.T, seed uint64, verbose bool) (history uint64) {
	synctest.Test(t, func(t *testing.T) {
		w := newWorld(t, seed, verbose)
		for w.firstSize = 1 + w.rng.IntN(5); len(w.ranks) < w.firstSize; {
			w.newRank().startEngine(w.firstSize, nil)
		}
		phases := []func(){w.runPreemption, w.runRandomOperations, w.completeOperations, w.runCollectives, w.runAgreements, w.runClose}
		if *skipsTraffic {
			phases = []func(){w.runAgreements, w.runClose}
		}
		for _, phase := range phases {
			if w.failure == nil {
				phase()
			}
		}
		history = w.history.Sum64()
		if w.failure != nil {
			t.Errorf("seed %d: %v", seed, w.failure)
		}
		w.tearDown()
	})
	return history
}

// runRandomOperations starts, tests, waits for and cancels operations of every kind, in proportions that vary with the seed.
func (w *world) runRandomOperations() {
	onRandomOperation := func(act func(*rank, *operation)) func(*rank) {
		return func(r *rank) {
			if len(r.operations) > 0 {
				act(r, pick(w, r.operations...))
			}
		}
	}
	actions := []func(*rank){(*rank).registerLateHandler, (*rank).startFlush, (*rank).checkMemory}
	for _, action := range []func(*rank){
		(*rank).startSend, (*rank).startRandomReceive, (*rank).startRandomAM, (*rank).startPutOrGet, (*rank).startFetchAdd,
		(*rank).startFencedAccess,
		onRandomOperation((*rank).testOperation), onRandomOperation((*rank).waitOperation), onRandomOperation((*rank).cancelOperation),
	} {
		actions = append(actions, slices.Repeat([]func(*rank){action}, pick(w, 0, 2, 4, 12))...)
	}
	injectKills := w.isOneIn(2)
	for range 20 + w.rng.IntN(100) {
		pick(w, actions...)(pick(w, w.getLiveRanks()...))
		w.runRandomSteps()
		if injectKills {
			w.maybeKill(50)
		}
	}
}

// maybeKill prefers the lowest rank, which leads agreements.
func (w *world) maybeKill(oneIn int) {
	if live := w.getLiveRanks(); len(live) > 1 && w.isOneIn(oneIn) {
		pick(w, live[0], pick(w, live...)).kill()
	}
}

// completeOperations supplies the missing receives and handlers.
// Every operation must then complete, with nothing lost and no memory held.
func (w *world) completeOperations() {
	live := w.getLiveRanks()
	for _, r := range live {
		r.registerLateHandler()
		r.receiveRemaining()
		for _, o := range slices.Clone(r.operations) {
			r.waitOperation(o)
			w.runRandomSteps()
		}
		r.startFlush()
	}
	isIncomplete := func(r *rank) bool {
		return r.countMissingMessages() > 0 || slices.ContainsFunc(r.operations, func(o *operation) bool { return !o.optional })
	}
	if !w.runUntil(func() bool { return !slices.ContainsFunc(live, isIncomplete) }) {
		r := live[slices.IndexFunc(live, isIncomplete)]
		w.check(false, "hang: rank %d is missing %d messages, and has %d pending operations",
			r.index, r.countMissingMessages(), len(r.operations))
	}
	holdsMemory := func(r *rank) bool { return r.engine.Counters().Held != 0 }
	if !w.runUntil(func() bool {
		return !slices.ContainsFunc(w.pipes, (*pipe).hasUnreadFrames) && !slices.ContainsFunc(live, holdsMemory)
	}) {
		r := live[slices.IndexFunc(live, holdsMemory)]
		w.check(false, "rank %d holds %d bytes after every message was received, expected 0", r.index, r.engine.Counters().Held)
	}
	w.check(w.runUntil(func() bool { return !slices.ContainsFunc(w.pipes, (*pipe).isExtended) }), "an idle window is still extended")
	for _, r := range live {
		for _, o := range slices.Clone(r.operations) {
			r.cancelOperation(o)
		}
	}
	w.waitForTasks()
	for _, r := range live {
		r.checkMessages()
	}
}

// runOnRanks calls begin for each of ranks at a random time, and may kill ranks of the job.
func (w *world) runOnRanks(ranks []*rank, begin func(*rank)) {
	ranks, injectKills := slices.Clone(ranks), w.isOneIn(2)
	w.rng.Shuffle(len(ranks), func(i, j int) { ranks[i], ranks[j] = ranks[j], ranks[i] })
	for _, r := range ranks {
		if !r.killed {
			begin(r)
		}
		w.runRandomSteps()
		if injectKills {
			w.maybeKill(12)
		}
	}
	for steps := 0; injectKills && steps < 200 && w.runStep(); steps++ {
		w.maybeKill(25)
	}
	w.waitForTasks()
}

func (r *rank) exchangeWithAll(ctx context.Context, team *engine.Team, members []*rank) {
	for i, member := range members {
		err := team.Member(i).Send(ctx, wire.TaggedChannel, uint64(r.index), nil, 0, false)
		r.w.check(err == nil || member.killed, "rank %d cannot send on its new team: %v", r.index, err)
	}
	for i, member := range members {
		actual, err := (&engine.Source{Team: team, Member: team.Member(i), Channel: wire.TaggedChannel}).Recv(ctx, engine.AnyTag, nil, 0, 1)
		r.w.check(member.killed || err == nil && actual.Tag == uint64(member.index),
			"rank %d got %+v, %v on its new team", r.index, actual, err)
	}
}

func (w *world) runClose() {
	w.runOnRanks(w.getLiveRanks(), func(r *rank) {
		r.isClosing = true
		w.spawn(r, "Close", func(ctx context.Context) {
			_, err := r.engine.Close(ctx, func() {})
			w.check(err == nil || r.killed, "rank %d: Close: %v", r.index, err)
			r.closed = true
			for _, other := range w.getLiveRanks() {
				w.check(other.isClosing || r.killed, "Close returned on rank %d before rank %d called it", r.index, other.index)
			}
		})
	})
}

// tearDown ends every goroutine, also after a failure. synctest fails the test if one remains.
func (w *world) tearDown() {
	w.timeOutNewcomers()
	for _, r := range w.getLiveRanks() {
		r.kill()
	}
	for _, t := range w.tasks {
		t.cancel()
	}
	w.runUntil(func() bool {
		return len(w.parked) == 0 && !slices.ContainsFunc(w.tasks, func(t *task) bool { return !t.done })
	})
}
