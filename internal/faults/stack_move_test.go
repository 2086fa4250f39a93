package faults

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"runtime"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/weft/weft"
)

// Stacks move as they grow, and as the collector shrinks them, which GOGC=1 has it do all the
// time. Under the race detector the compiler also checks every conversion of a pointer.
func TestStackArraysSurviveMovingStacks(t *testing.T) {
	t.Parallel()
	rounds := scaled(40, 20)
	forEachTransport(t, func(t *testing.T, transport string) {
		job{ranks: 2, transport: transport, env: []string{"GOGC=1"}}.run(t, func(ctx context.Context, world *weft.Team) error {
			array, err := weft.NewArray[uint64](ctx, world, stackWords)
			if err != nil {
				return err
			}
			for round := range rounds {
				if round == rounds/2 {
					// A call this large makes the team use shared memory from now on.
					if err := weft.Broadcast(ctx, world, make([]uint64, longWords), 0); err != nil {
						return err
					}
				}
				// A new goroutine has a small stack.
				var fresh errgroup.Group
				fresh.Go(func() error {
					return callAtDepth(round, func() error {
						return errors.Join(sendFromStack(ctx, world, round), sendAMFromStack(ctx, world, round),
							runRMAFromStack(ctx, world, array, round))
					})
				})
				if err := fresh.Wait(); err != nil {
					return fmt.Errorf("round %d: %w", round, err)
				}
			}
			return array.Close(ctx)
		})
	})
}

// stackWords is above the eager limit, but small enough for an array on the stack.
const stackWords = 10_000

// callAtDepth calls f under depth KiB of stack.
//
//go:noinline
func callAtDepth(depth int, f func() error) error {
	if depth == 0 {
		return f()
	}
	var frame [128]uint64
	fillPattern(frame[:], depth)
	return errors.Join(callAtDepth(depth-1, f), verifyPattern(frame[:], depth))
}

// moveStack grows the stack, and then has the collector shrink it.
func moveStack() error {
	defer runtime.GC()
	return callAtDepth(512, func() error { return nil })
}

func sendFromStack(ctx context.Context, world *weft.Team, round int) error {
	var sent, large [stackWords]uint64
	var small [3]uint64
	other := world.Peer(1 - world.Rank())
	fillPattern(sent[:], 2*round+world.Rank())
	requests := []weft.Request{
		weft.StartRecv(other, 0, large[:]), weft.StartSend(other, 0, sent[:]),
		weft.StartRecv(other, 1, small[:]), weft.StartSend(other, 1, sent[:len(small)]),
	}
	key := 2*round + other.Rank()
	return errors.Join(moveStack(), weft.WaitAll(ctx, requests...), verifyPattern(large[:], key), verifyPattern(small[:], key))
}

func sendAMFromStack(ctx context.Context, world *weft.Team, round int) error {
	var header [8]byte
	var payload [8 * stackWords]byte
	binary.LittleEndian.PutUint64(header[:], uint64(round))
	for i := range payload {
		payload[i] = byte(i%251 + round)
	}
	var got *weft.Message
	world.Handle(0, func(m *weft.Message) { got = m.Retain() })
	defer world.Handle(0, nil)
	if err := errors.Join(
		world.Peer(1-world.Rank()).Post(ctx, 0, header[:], payload[:]),
		world.Await(ctx, func() bool { return got != nil }),
		moveStack(),
	); err != nil {
		return err
	}
	defer got.Release()
	if string(got.Header) != string(header[:]) || string(got.Payload) != string(payload[:]) {
		return errors.New("a retained active message differs from what was sent")
	}
	return nil
}

func runRMAFromStack(ctx context.Context, world *weft.Team, array *weft.Array[uint64], round int) error {
	var put, got, largest [stackWords]uint64
	remote, key := array.At(1-world.Rank()), 2*round+world.Rank()
	return errors.Join(
		remote.Put(ctx, 0, fillPattern(put[:], key)),
		remote.Get(ctx, got[:], 0), verifyPattern(got[:], key),
		weft.Allreduce(ctx, world, largest[:], got[:], weft.Max), verifyPattern(largest[:], 2*round+1),
	)
}
