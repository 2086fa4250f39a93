package faults

import (
	"cmp"
	"context"
	"errors"
	"os"
	"runtime"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/weft/weft"
	"github.com/weft/weft/internal/raw"
)

// If a call of rank 0 or 2 waits for the stopped rank 1, that is never continued, and the job hangs.

func gatherPIDs(ctx context.Context, world *weft.Team) ([]int, error) {
	pids := make([]int, world.Size())
	return pids, weft.Allgather(ctx, world, pids, []int{os.Getpid()})
}

// stopProcess returns when the process has had time to stop.
func stopProcess(pid int) error {
	defer time.Sleep(5 * time.Millisecond)
	return sendSignal(pid, syscall.SIGSTOP)
}

func TestAStoppedSenderDoesNotHoldTheMemoryOfLongActiveMessages(t *testing.T) {
	const wordCount = 4 << 20 // Half of the buffer limit.
	forEachTransport(t, func(t *testing.T, transport string) {
		options := []weft.Option{weft.WithBudget(16 * wordCount)}
		job{ranks: 3, transport: transport, options: options}.run(t, func(ctx context.Context, world *weft.Team) error {
			pids, err := gatherPIDs(ctx, world)
			if err != nil {
				return err
			}
			payload, counts := fillPattern(make([]uint64, wordCount), world.Rank()), []int64{0}
			var handledCounts [3]atomic.Int64
			var corrupted, finished atomic.Bool
			world.Handle(1, func(m *weft.Message) {
				if len(m.Payload) != 8*wordCount || verifyPattern(raw.Elements[uint64](m.Payload), m.From) != nil {
					corrupted.Store(true)
				}
				handledCounts[m.From].Add(1)
			})
			world.Handle(2, func(*weft.Message) { finished.Store(true) })
			switch root := world.Peer(0); world.Rank() {
			case 1:
				for ; err == nil && !finished.Load(); counts[0]++ {
					err = root.Post(ctx, 1, nil, raw.Bytes(payload[:5]), raw.Bytes(payload[5:]))
				}
				return cmp.Or(err, world.Flush(ctx), weft.Send(ctx, root, 1, counts))
			case 2:
				return cmp.Or(getError(weft.Recv[byte](ctx, root, 1, nil)), root.Post(ctx, 1, nil, raw.Bytes(payload)))
			}
			err = stopProcess(pids[1])
			for err == nil && world.Endpoint().Stats().Held < 8*wordCount {
				err = sendSignal(pids[1], syscall.SIGCONT)
				time.Sleep(3 * time.Millisecond)
				err = cmp.Or(err, stopProcess(pids[1]))
			}
			// A handler is running at nearly every check for slow transfers.
			world.Handle(3, func(*weft.Message) {
				for start := time.Now(); time.Since(start) < 100*time.Microsecond; {
					runtime.Gosched()
				}
				if handledCounts[2].Load() == 0 {
					world.Endpoint().NewCounter().Track(world.Peer(0).StartPost(3, nil))
				}
			})
			err = cmp.Or(err, world.Peer(0).Post(ctx, 3, nil), weft.Send[byte](ctx, world.Peer(2), 1, nil),
				world.Await(ctx, func() bool { return handledCounts[2].Load() == 1 }),
				sendSignal(pids[1], syscall.SIGCONT), world.Peer(1).Post(ctx, 2, nil), getError(weft.Recv(ctx, world.Peer(1), 1, counts)))
			if err == nil && (corrupted.Load() || counts[0] != handledCounts[1].Load()) {
				err = errors.New("a message of the stopped rank was lost, repeated or corrupted")
			}
			return err
		})
	})
}

func TestEndingASingleCopyReceiveDoesNotWaitForAStoppedSender(t *testing.T) {
	const wordCount = 1 << 19
	runPair(t, func(ctx context.Context, world *weft.Team, other *weft.Peer) error {
		pids, err := gatherPIDs(ctx, world)
		buffer, makeErr := weft.Make[uint64](world.Endpoint(), wordCount)
		if err = cmp.Or(err, makeErr); err != nil {
			return err
		}
		world.Handle(1, func(*weft.Message) {})
		canceled, cancel := context.WithCancel(ctx)
		cancel()
		for range scaled(20, 5) {
			team, err := world.Duplicate(ctx)
			if err != nil {
				return err
			}
			if world.Rank() == 1 {
				fillPattern(buffer, 1)
				for err == nil {
					err = weft.Send(ctx, team.Peer(0), 1, buffer)
				}
				_ = team.Close(ctx)
				continue
			}
			ended := make(chan struct{})
			go func() {
				defer close(ended)
				for getError(weft.Recv(ctx, team.Peer(1), 1, buffer)) == nil {
					continue
				}
			}()
			time.Sleep(5 * time.Millisecond)
			err = stopProcess(pids[1])
			_ = team.Close(canceled)
			<-ended
			fillPattern(buffer, 0)
			// The sender must not write to the buffer when it continues.
			err = cmp.Or(err, sendSignal(pids[1], syscall.SIGCONT), other.Post(ctx, 1, nil), other.Flush(ctx), verifyPattern(buffer, 0))
			if err != nil {
				return err
			}
		}
		return nil
	})
}
