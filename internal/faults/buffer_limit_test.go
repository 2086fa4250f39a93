package faults

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"runtime"
	"syscall"
	"testing"
	"time"

	"github.com/weft/weft"
)

// getPeakMemory returns the peak resident set size of this process, in bytes.
func getPeakMemory() int {
	var usage syscall.Rusage
	_ = syscall.Getrusage(syscall.RUSAGE_SELF, &usage) // it fails only for bad arguments
	if runtime.GOOS == "linux" {
		return int(usage.Maxrss) << 10
	}
	return int(usage.Maxrss)
}

// checkGrowth returns an error if the peak has grown by more than bufferLimit plus the peers' receive windows.
func checkGrowth(before, bufferLimit, peers int) error {
	const perPeer = 4 << 20
	grown := getPeakMemory() - before
	fmt.Printf("the peak grew by %d MiB, with a buffer limit of %d MiB\n", grown>>20, bufferLimit>>20)
	if grown > bufferLimit+peers*perPeer && !raceDetector {
		return fmt.Errorf("the peak grew by %d bytes, expected at most %d", grown, bufferLimit+peers*perPeer)
	}
	return nil
}

// A flooder repeats one kind of call, whose target is rank 0.
type flooder struct {
	*weft.Team
	target *weft.Peer
	remote weft.Remote[byte]
	bytes  []byte
}

const unhandledID, requestID weft.HandlerID = 10, 11

func newSendCall(size int) func(context.Context, flooder, int) error {
	return func(ctx context.Context, f flooder, i int) error {
		return weft.Send(ctx, f.target, weft.Tag(i), f.bytes[:size])
	}
}

func newAMCall(id weft.HandlerID, size int) func(context.Context, flooder, int) error {
	return func(ctx context.Context, f flooder, _ int) error {
		return f.target.Post(ctx, id, f.bytes[:min(size, weft.MaxHeader)], f.bytes[:size])
	}
}

// floodKinds lists the calls, each with the bytes that it would take at the target if it were buffered.
var floodKinds = map[string]struct {
	size int
	call func(ctx context.Context, f flooder, i int) error
}{
	"empty messages":                  {300, newSendCall(0)},
	"short messages":                  {1 << 10, newSendCall(1<<10 + 1)},
	"eager messages":                  {32 << 10, newSendCall(32<<10 + 1)},
	"long messages":                   {1 << 20, newSendCall(1<<20 + 1)},
	"unhandled short active messages": {800, newAMCall(unhandledID, weft.MaxHeader)},
	"unhandled long active messages":  {1 << 20, newAMCall(unhandledID, 1<<20+1)},
	"handled long active messages":    {4 << 20, newAMCall(ignoreID, 4<<20+1)},
	// The senders have no handler for the replies.
	"active messages with replies": {weft.MaxReply, newAMCall(requestID, 0)},
	"updates": {4 << 10, func(ctx context.Context, f flooder, _ int) error {
		return weft.UpdateAll(ctx, f.remote, 0, weft.Sum, f.bytes[:4<<10])
	}},
	"gets": {8 << 10, func(ctx context.Context, f flooder, _ int) error {
		return f.remote.GetImplicit(ctx, f.bytes[:8<<10], 0)
	}},
	"collectives that run ahead": {32 << 10, func(ctx context.Context, f flooder, _ int) error {
		return weft.Gather(ctx, f.Team, nil, f.bytes[:32<<10], 0)
	}},
}

func TestFloodsStayWithinTheBufferLimit(t *testing.T) {
	t.Parallel()
	floodWithEveryKind(t, 3, 32<<20)
}

// floodWithEveryKind has each sender try to send twice bufferLimit to a rank that
// receives none of it. That rank is waiting, so it buffers unexpected messages.
func floodWithEveryKind(t *testing.T, senders, bufferLimit int) {
	for name, flood := range floodKinds {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			forEachTransport(t, func(t *testing.T, transport string) {
				options := []weft.Option{weft.WithBudget(bufferLimit)}
				job{ranks: 1 + senders, transport: transport, options: options}.run(t, func(ctx context.Context, world *weft.Team) error {
					f, err := prepareFlood(ctx, world)
					if err != nil {
						return err
					}
					if before := getPeakMemory(); world.Rank() == 0 {
						return cmp.Or(world.Barrier(ctx), checkGrowth(before, bufferLimit, senders))
					}
					err = repeatUntilBlocked(ctx, 2*bufferLimit/flood.size, func(ctx context.Context, i int) error { return flood.call(ctx, f, i) })
					return cmp.Or(err, world.Barrier(ctx))
				})
			})
		})
	}
}

func prepareFlood(ctx context.Context, world *weft.Team) (f flooder, err error) {
	if f.Team, err = world.Duplicate(ctx); err != nil {
		return f, err
	}
	f.target, f.bytes = f.Peer(0), make([]byte, 5<<20)
	f.Handle(ignoreID, func(*weft.Message) {})
	f.Handle(requestID, func(m *weft.Message) { _ = m.Reply(unhandledID, nil, f.bytes[:weft.MaxReply]) }) // it cannot fail
	segment, err := weft.SegmentOf(f.bytes[:8<<10])
	if err == nil {
		f.remote, err = shareSegment[byte](ctx, f.Team, segment, 0)
	}
	// From here on, a member may run ahead in collectives.
	for i := 0; i < 10 && err == nil; i++ {
		err = f.Barrier(ctx)
	}
	return f, err
}

// repeatUntilBlocked makes count calls, or stops once one of them has blocked for timeout.
func repeatUntilBlocked(ctx context.Context, count int, call func(context.Context, int) error) (err error) {
	const timeout = 200 * time.Millisecond
	ctx, cancel := context.WithCancel(ctx)
	timer := time.AfterFunc(timeout, cancel)
	for i := 0; i < count && err == nil; i++ {
		err = call(ctx, i)
		timer.Reset(timeout)
	}
	if errors.Is(err, weft.ErrAborted) {
		return nil
	}
	return ignoreCancellation("the flood", err)
}

func TestASleepingReceiverLosesNothing(t *testing.T) {
	t.Parallel()
	floodSleepingReceiver(t, scaled(50_000, 10_000), 4<<20)
}

// floodSleepingReceiver has seven ranks send more than bufferLimit. The receiver wakes, and first receives a sender's last message.
func floodSleepingReceiver(t *testing.T, count, bufferLimit int) {
	const senders = 7
	options := []weft.Option{weft.WithBudget(bufferLimit), weft.WithStallLimit(200 * time.Millisecond)}
	forEachTransport(t, func(t *testing.T, transport string) {
		job{ranks: 1 + senders, transport: transport, options: options}.run(t, func(ctx context.Context, world *weft.Team) (err error) {
			word, before := make([]uint64, 1), getPeakMemory()
			if world.Rank() != 0 {
				for i := 0; i < count && err == nil; i++ {
					err = weft.Send(ctx, world.Peer(0), weft.Tag(i), fillPattern(word, i+world.Rank()))
				}
				return err
			}
			time.Sleep(200 * time.Millisecond)
			_, stallErr := weft.Recv(ctx, world.Peer(1), weft.Tag(count-1), word)
			if !errors.Is(stallErr, weft.ErrStalled) || checkPeerError(stallErr, 1) != nil {
				return fmt.Errorf("expected ErrStalled for rank 1, but got: %w", stallErr)
			}
			for i := 0; i < count*senders && err == nil; i++ {
				from := 1 + i%senders
				err = receiveAndVerify(ctx, world.Peer(from), weft.AnyTag, word, i/senders+from)
			}
			return cmp.Or(err, checkGrowth(before, bufferLimit, senders))
		})
	})
}
