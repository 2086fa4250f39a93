package main

import (
	"cmp"
	"context"
	"maps"

	"github.com/weft/weft"
)

const checkpointInterval = 20

// checkpoints holds, by step, this rank's state and a copy of the previous rank's. A failure can interrupt
// the saving of one step, so the step before it is kept too.
type checkpoints struct {
	own, previous map[int][]float32
}

func newCheckpoints() checkpoints { return checkpoints{map[int][]float32{}, map[int][]float32{}} }

func getNeighbors(team *weft.Team) (previous, next *weft.Peer) {
	return team.Peer((team.Rank() + team.Size() - 1) % team.Size()), team.Peer((team.Rank() + 1) % team.Size())
}

// exchange sends state, which may be nil, and returns what it receives.
func exchange(ctx context.Context, to *weft.Peer, state []float32, from *weft.Peer) ([]float32, error) {
	send := weft.StartSend(to, 0, state)
	received, _, err := weft.RecvAppend[float32](ctx, from, 0, nil)
	if err != nil {
		send.Cancel()
	}
	return received, cmp.Or(err, weft.WaitAll(ctx, send))
}

// save keeps state, which must not be empty, here and on the next rank.
func (c checkpoints) save(ctx context.Context, team *weft.Team, step int, state []float32) error {
	// A later step remains from before a rollback, and would hide this one from restore.
	isStale := func(saved int, _ []float32) bool { return saved < step-checkpointInterval || saved > step }
	maps.DeleteFunc(c.own, isStale)
	maps.DeleteFunc(c.previous, isStale)
	c.own[step] = state
	previous, next := getNeighbors(team)
	received, err := exchange(ctx, next, state, previous)
	if err == nil {
		c.previous[step] = received
	}
	return err
}

// restore returns the latest step for which the state of every rank has survived, and this rank's. If two
// neighbors were lost at once there is none, and it returns 0.
func (c checkpoints) restore(ctx context.Context, team *weft.Team) (step int, state []float32, err error) {
	latest := []int{0}
	for saved := range c.own {
		latest[0] = max(latest[0], saved)
	}
	if err := weft.Allreduce(ctx, team, latest, latest, weft.Max); err != nil {
		return 0, nil, err
	}
	previous, next := getNeighbors(team)
	for step := latest[0]; step > 0 && step >= latest[0]-checkpointInterval; step -= checkpointInterval {
		returned, err := exchange(ctx, previous, c.previous[step], next)
		if err != nil {
			return 0, nil, err
		}
		if len(returned) > 0 {
			c.own[step] = returned
		}
		shortest := []int{len(c.own[step])}
		if err := weft.Allreduce(ctx, team, shortest, shortest, weft.Min); err != nil || shortest[0] > 0 {
			return step, c.own[step], err
		}
	}
	return 0, nil, nil
}
