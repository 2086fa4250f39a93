package faults

import (
	"context"
	"errors"
	"fmt"
	"syscall"
	"time"

	"github.com/weft/weft"
)

// measureCPUTime returns the CPU time that this process spends on work. Unlike wall-clock
// time, it hardly depends on the load of the machine.
func measureCPUTime(work func() error) (time.Duration, error) {
	var before, after syscall.Rusage
	err := errors.Join(syscall.Getrusage(syscall.RUSAGE_SELF, &before), work(), syscall.Getrusage(syscall.RUSAGE_SELF, &after))
	return time.Duration(after.Utime.Nano() + after.Stime.Nano() - before.Utime.Nano() - before.Stime.Nano()), err
}

// busyWait spins for d. Sleeping would round d up to a millisecond.
func busyWait(d time.Duration) {
	for start := time.Now(); time.Since(start) < d; {
		continue
	}
}

// fillPattern writes a sequence that depends on key and on the index.
func fillPattern(words []uint64, key int) []uint64 {
	for i := range words {
		words[i] = uint64(key)<<32 + uint64(i)
	}
	return words
}

// verifyPattern reports the first word that differs from what fillPattern writes.
func verifyPattern(words []uint64, key int) error {
	for i, got := range words {
		if expected := uint64(key)<<32 + uint64(i); got != expected {
			return fmt.Errorf("word %d of %d is %#x, expected %#x", i, len(words), got, expected)
		}
	}
	return nil
}

// receiveAndVerify receives a message, and checks that it has the pattern of key and the length of buf.
func receiveAndVerify(ctx context.Context, from *weft.Peer, tag weft.Tag, buf []uint64, key int) error {
	status, err := weft.Recv(ctx, from, tag, buf)
	if err != nil {
		return err
	}
	if status.Len != len(buf) {
		return fmt.Errorf("received %d words, expected %d", status.Len, len(buf))
	}
	return verifyPattern(buf, key)
}

// runPingPong makes round trips between ranks 0 and 1, calling pause before each send.
func runPingPong(ctx context.Context, world *weft.Team, tag weft.Tag, roundTrips int, pause func()) error {
	other, buffer := world.Peer(1-world.Rank()), make([]uint64, 1)
	for turn := range 2 * roundTrips {
		var err error
		if turn%2 == world.Rank() {
			pause()
			err = weft.Send(ctx, other, tag, fillPattern(buffer, turn))
		} else {
			err = receiveAndVerify(ctx, other, tag, buffer, turn)
		}
		if err != nil {
			return fmt.Errorf("round trip %d: %w", turn/2, err)
		}
	}
	return nil
}

// exerciseAllPairs connects every pair of ranks, and sends a large message, an active message and
// a put between them. It leaves the array open.
func exerciseAllPairs(ctx context.Context, world *weft.Team) error {
	const words = 10_000 // above the eager limit
	handled := 0
	world.Handle(0, func(*weft.Message) { handled++ })
	array, err := weft.NewArray[uint64](ctx, world, words)
	if err != nil {
		return err
	}
	rank, ranks := world.Rank(), world.Size()
	mine, theirs := fillPattern(make([]uint64, words), rank), make([]uint64, words)
	for shift := range ranks {
		to, from := (rank+shift)%ranks, (rank+ranks-shift)%ranks
		send := weft.StartSend(world.Peer(to), 0, mine)
		if err := errors.Join(
			receiveAndVerify(ctx, world.Peer(from), 0, theirs, from),
			weft.WaitAll(ctx, send),
			world.Peer(to).Post(ctx, 0, nil),
			array.At(to).Put(ctx, rank, mine[:1]),
		); err != nil {
			return err
		}
	}
	return errors.Join(world.Await(ctx, func() bool { return handled == ranks }), world.Barrier(ctx))
}
