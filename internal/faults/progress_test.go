package faults

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weft/weft"
)

const (
	pingID weft.HandlerID = iota
	pongID
	stopID
)

func TestATargetThatComputesStillServes(t *testing.T) {
	checkProgressDuring(t, func(stopped *atomic.Bool) {
		var workers sync.WaitGroup
		for range runtime.GOMAXPROCS(0) {
			workers.Go(func() {
				for !stopped.Load() {
					continue
				}
			})
		}
		workers.Wait()
	})
}

func TestATargetThatSleepsStillServes(t *testing.T) {
	checkProgressDuring(t, func(stopped *atomic.Bool) {
		for !stopped.Load() {
			time.Sleep(200 * time.Millisecond)
		}
	})
}

// checkProgressDuring has rank 0 operate on rank 1, which makes no weft call until all the operations have finished.
func checkProgressDuring(t *testing.T, otherWork func(stopped *atomic.Bool)) {
	runPair(t, func(ctx context.Context, world *weft.Team, other *weft.Peer) error {
		var stopped atomic.Bool
		world.Handle(stopID, func(*weft.Message) { stopped.Store(true) })
		world.Handle(pingID, func(m *weft.Message) {
			if err := m.Reply(pongID, m.Header); err != nil {
				panic(err)
			}
		})
		array, err := weft.NewArray[uint64](ctx, world, 2)
		if err != nil {
			return err
		}
		if world.Rank() == 1 {
			otherWork(&stopped)
		} else if err := errors.Join(timeOperations(ctx, world, array.At(1)), other.Post(ctx, stopID, nil)); err != nil {
			return err
		}
		return array.Close(ctx)
	})
}

// timeOperations times each kind of operation on rank 1. It checks the median, since on a loaded
// machine the kernel can delay any one of them.
func timeOperations(ctx context.Context, world *weft.Team, target weft.Remote[uint64]) error {
	const samples, limit = 7, 100 * time.Millisecond
	replyCount, word := 0, make([]uint64, 1)
	world.Handle(pongID, func(*weft.Message) { replyCount++ })
	for _, operation := range []struct {
		name string
		run  func(i int) error
	}{
		{"put", func(i int) error { return target.Put(ctx, 0, fillPattern(word, i)) }},
		{"get", func(int) error {
			clear(word)
			return errors.Join(target.Get(ctx, word, 0), verifyPattern(word, samples-1))
		}},
		{"atomic", func(i int) error {
			old, err := weft.Fetch(ctx, target, 1, weft.Sum, 1)
			if err == nil && old != uint64(i) {
				return fmt.Errorf("fetched %d, expected %d", old, i)
			}
			return err
		}},
		{"active message", func(i int) error {
			return errors.Join(world.Peer(1).Post(ctx, pingID, nil), world.Await(ctx, func() bool { return replyCount > i }))
		}},
	} {
		var times []time.Duration
		for i := range samples {
			time.Sleep(5 * time.Millisecond) // long enough for the target's progress goroutine to sleep
			start := time.Now()
			if err := operation.run(i); err != nil {
				return fmt.Errorf("%s: %w", operation.name, err)
			}
			times = append(times, time.Since(start))
		}
		slices.Sort(times)
		if times[samples/2] > limit {
			return fmt.Errorf("%s took %v", operation.name, times)
		}
	}
	return nil
}
