//go:build cluster && linux

package network

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weft/weft"
)

const dataTag = 0

// runOnBothEnds runs program on the two ranks of a job, or on the team of a client and its server.
func runOnBothEnds(program func(context.Context, *weft.Team) error) func(context.Context, *weft.Team) error {
	return func(ctx context.Context, world *weft.Team) error {
		if world.Size() > 1 {
			return program(ctx, world)
		}
		team, err := connectTeam(ctx, world.Endpoint())
		if err != nil {
			return err
		}
		return program(ctx, team)
	}
}

// connectTeam dials the address on the first line of input, or accepts a client if that is empty.
func connectTeam(ctx context.Context, e *weft.Endpoint) (*weft.Team, error) {
	l, err := e.Listen(":7001")
	if err != nil {
		return nil, err
	}
	waitForInput()
	if stdin.Text() == "" {
		return l.Accept(ctx)
	}
	return e.Dial(ctx, stdin.Text())
}

// verifyTraffic runs each kind of operation in both directions, and checks every byte, until a line of input.
func verifyTraffic(ctx context.Context, team *weft.Team) error {
	const maxWords = 1 << 16
	array, err := weft.NewArray[uint64](ctx, team, 1+maxWords)
	if err != nil {
		return err
	}
	peer, remote := team.Peer(1-team.Rank()), array.At(1-team.Rank())
	fill := func(buffer []uint64, round uint64) []uint64 {
		random := rand.New(rand.NewPCG(round, 0))
		words := buffer[:1+random.IntN(maxWords>>(3*random.IntN(5)))]
		for i := range words {
			words[i] = random.Uint64()
		}
		return words
	}
	var stops atomic.Bool
	var sent, written, read, expected, got [maxWords]uint64
	// Each step reports whether it was the last.
	steps := []func(round uint64) (bool, error){
		func(round uint64) (bool, error) {
			if stops.Load() {
				return true, weft.Send[uint64](ctx, peer, dataTag, nil)
			}
			return false, weft.Send(ctx, peer, dataTag, fill(sent[:], round))
		},
		func(round uint64) (bool, error) {
			status, err := weft.Recv(ctx, peer, dataTag, got[:])
			if err == nil && status.Len > 0 && !slices.Equal(got[:status.Len], fill(expected[:], round)) {
				err = errors.New("a message differs")
			}
			return status.Len == 0, err
		},
		func(round uint64) (bool, error) {
			words := fill(written[:], round)
			err := cmp.Or(remote.Put(ctx, 1, words), remote.Get(ctx, read[:len(words)], 1))
			if err == nil && !slices.Equal(read[:len(words)], words) {
				err = errors.New("a get differs from the put before it")
			}
			return stops.Load(), err
		},
		func(round uint64) (bool, error) {
			old, err := weft.Fetch(ctx, remote, 0, weft.Sum, 1)
			if err == nil && old != round {
				err = fmt.Errorf("an atomic increment fetched %d", old)
			}
			return stops.Load(), err
		},
	}
	var loops sync.WaitGroup
	for _, step := range steps {
		loops.Go(func() {
			for round, isLast := uint64(0), false; !isLast; round++ {
				var err error
				if isLast, err = step(round); err != nil {
					fmt.Printf("round %d: %v\n", round, err)
					return
				}
			}
		})
	}
	waitForInput()
	stops.Store(true)
	loops.Wait()
	return array.Close(ctx)
}

// measureTraffic has rank 0 stream long messages, and then ping-pong short ones. It prints MB/s and µs for each round trip.
func measureTraffic(ctx context.Context, team *weft.Team) error {
	const warmupTime, streamTime, pingPongTime = 2 * time.Second, 1500 * time.Millisecond, 300 * time.Millisecond
	buffer, peer := make([]byte, 4<<20), team.Peer(1-team.Rank())
	if team.Rank() == 1 {
		return respond(ctx, peer, buffer)
	}
	// Each phase ends when the peer has received all of it.
	runPhase := func(duration time.Duration, size int) (nanoseconds float64, err error) {
		start, count := time.Now(), 0
		for ; err == nil && time.Since(start) < duration; count++ {
			err = weft.Send(ctx, peer, dataTag, buffer[:size])
			if err == nil && size <= 8 {
				_, err = weft.Recv(ctx, peer, dataTag, buffer)
			}
		}
		if err == nil {
			_, err = weft.SendRecv(ctx, peer, dataTag, buffer[:1], peer, dataTag, buffer[1:])
		}
		return float64(time.Since(start)) / float64(count), err
	}
	_, warmupErr := runPhase(warmupTime, len(buffer))
	streamed, streamErr := runPhase(streamTime, len(buffer))
	roundTrip, pingPongErr := runPhase(pingPongTime, 8)
	fmt.Println(float64(len(buffer))*1e3/streamed, roundTrip/1e3)
	return cmp.Or(warmupErr, streamErr, pingPongErr, weft.Send[byte](ctx, peer, dataTag, nil))
}

// respond echoes short messages, until an empty one.
func respond(ctx context.Context, peer *weft.Peer, buffer []byte) error {
	for {
		status, err := weft.Recv(ctx, peer, dataTag, buffer)
		if err == nil && status.Len > 0 && status.Len <= 8 {
			err = weft.Send(ctx, peer, dataTag, buffer[:status.Len])
		}
		if err != nil || status.Len == 0 {
			return err
		}
	}
}
