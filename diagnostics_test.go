package weft_test

import (
	"bytes"
	"encoding/json"
	"fmt"
	"log/slog"
	"runtime"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/weft/weft"
)

func TestStatsAgreeOnBothEnds(t *testing.T) {
	var bytes uint64
	for _, size := range messageSizes {
		bytes += 2*uint64(size) + 3
	}
	expected := weft.Traffic{SentMessages: 2 * uint64(len(messageSizes)), SentBytes: bytes}
	runOnPair(t, func(r rank) {
		for _, size := range messageSizes {
			requireNoError(weft.Send(r.ctx, r.next, 0, make([]byte, size)))
			requireNoError(r.next.Post(r.ctx, 0, []byte("abc"), make([]byte, size)))
		}
		requireNoError(r.Flush(r.ctx))
		got, all := r.next.Stats(), r.Endpoint().Stats()
		require(got.Traffic == expected && got.Rank == 1, "got %+v, expected %+v", got, expected)
		require(len(all.Peers) == 1 && all.Peers[0] == got && all.Transports[got.Transport] == expected,
			"the endpoint has %+v", all)
	}, func(r rank) {
		handled := 0
		r.Handle(0, func(*weft.Message) { handled++ })
		for _, size := range messageSizes {
			requireValue(weft.Recv(r.ctx, r.next, 0, make([]byte, size)))
		}
		requireNoError(r.Await(r.ctx, func() bool { return handled == len(messageSizes) }))
		var published weft.Stats
		requireNoError(json.Unmarshal(requireValue(json.Marshal(r.Endpoint().Stats())), &published))
		got := published.Peers[0].Traffic
		require(got == weft.Traffic{ReceivedMessages: expected.SentMessages, ReceivedBytes: expected.SentBytes},
			"got %+v, expected the reverse of %+v", got, expected)
	})
}

func TestStatsShowWaitingAndHeldMemory(t *testing.T) {
	const pause = 20 * time.Millisecond
	runOnPair(t, func(r rank) {
		requireNoError(weft.Send(r.ctx, r.next, 1, make([]byte, 5000)))
		r.waitForSignal(r.next)
		time.Sleep(pause)
		r.sendSignal(r.next)
	}, func(r rank) {
		go func() {
			r.waitForStallReport("in Recv")
			r.sendSignal(r.next)
		}()
		r.waitForSignal(r.next)
		stats := r.Endpoint().Stats()
		require(stats.Waited >= pause && stats.Held >= 5000 && stats.Held < 6000, "got %+v", stats)
		requireValue(weft.Recv(r.ctx, r.next, 1, make([]byte, 5000)))
		require(r.Endpoint().Stats().Held == 0, "memory is still held")
	})
}

// waitForStallReport returns the first stall report that has all the phrases.
func (r rank) waitForStallReport(phrases ...string) string {
	for {
		report, missing := requireValue(r.Endpoint().StallReport(r.ctx)), ""
		for _, phrase := range phrases {
			if !strings.Contains(report, phrase) {
				missing = phrase
			}
		}
		if missing == "" {
			return report
		}
		require(r.ctx.Err() == nil, "no %q in\n%s", missing, report)
		time.Sleep(time.Millisecond)
	}
}

func TestStallReportDescribesEachWait(t *testing.T) {
	runOnPair(t, func(r rank) {
		array := requireValue(weft.NewArray[uint64](r.ctx, r.Team, 1))
		started, handled := weft.StartRecv[byte](r.Any(), 9, nil), false
		r.Handle(1, func(*weft.Message) { handled = true })
		_, _, line, _ := runtime.Caller(0)
		var waiters sync.WaitGroup
		waiters.Go(func() { requireValue(weft.Recv[byte](r.ctx, r.next, 5, nil)) })
		waiters.Go(func() { requireNoError(weft.SendSync[byte](r.ctx, r.next, 6, nil)) })
		waiters.Go(func() { requireNoError(r.Barrier(r.ctx)) })
		waiters.Go(func() { requireNoError(r.Await(r.ctx, func() bool { return handled })) })
		waiters.Go(func() { requireValue(weft.Watch(r.ctx, array.At(0), 0, func(v uint64) bool { return v == 1 })) })
		r.waitForStallReport(
			fmt.Sprintf("in Recv at diagnostics_test.go:%d for a message with tag 5, from rank 1", line+2),
			fmt.Sprintf("in SendSync at diagnostics_test.go:%d for a receive of its message with tag 6, from rank 1", line+3),
			fmt.Sprintf("in Team.Barrier at diagnostics_test.go:%d for collective ", line+4),
			fmt.Sprintf("in Team.Await at diagnostics_test.go:%d for an active message, from any rank", line+5),
			fmt.Sprintf("in Watch at diagnostics_test.go:%d for a write", line+6),
			"needs a message with tag 9, from any rank",
			"the oldest from rank 1 with tag 8",
			"a queued active message from rank 1 for id 2, which has no handler",
		)
		r.Handle(2, func(*weft.Message) {})
		r.sendSignal(r.next)
		waiters.Wait()
		requireValue(started.Wait(r.ctx))
	}, func(r rank) {
		array := requireValue(weft.NewArray[uint64](r.ctx, r.Team, 1))
		requireNoError(weft.Send[byte](r.ctx, r.next, 8, nil))
		requireNoError(r.next.Post(r.ctx, 2, nil))
		r.waitForSignal(r.next)
		requireNoError(weft.Send[byte](r.ctx, r.next, 5, nil))
		requireNoError(weft.Send[byte](r.ctx, r.next, 9, nil))
		requireValue(weft.Recv[byte](r.ctx, r.next, 6, nil))
		requireNoError(r.next.Post(r.ctx, 1, nil))
		requireNoError(array.At(0).PutValue(r.ctx, 0, 1))
		r.barrier()
	})
}

func TestStallReportFindsAHandlerThatBlocks(t *testing.T) {
	runRanks(t, 1, func(r rank) {
		release := make(chan struct{})
		_, _, line, _ := runtime.Caller(0)
		r.Handle(0, func(*weft.Message) { <-release })
		request := r.next.StartPost(0, nil)
		r.waitForStallReport(fmt.Sprintf("is running a handler, at diagnostics_test.go:%d", line+1))
		close(release)
		requireValue(request.Wait(r.ctx))
	})
}

func TestLogReportsConnectionsAndPeerFailures(t *testing.T) {
	var log bytes.Buffer
	logger := slog.New(slog.NewTextHandler(&log, &slog.HandlerOptions{Level: slog.LevelDebug}))
	runRanks(t, 2, func(r rank) {
		r.synchronousBarrier()
		if r.Rank() == 1 {
			r.crash()
		} else {
			requirePeerError(dropValue(weft.Recv[byte](r.ctx, r.next, 0, nil)), 1)
		}
	}, weft.WithLogger(logger), weft.WithTransport("tcp"))
	for _, expected := range []string{`DEBUG msg=connected rank=0 peer="rank 1" transport=tcp`,
		`WARN msg="peer lost" rank=0 peer="rank 1" cause=`} {
		if !strings.Contains(log.String(), expected) {
			t.Errorf("no %q in\n%s", expected, &log)
		}
	}
}

// blockedWriter blocks each write until it is closed.
type blockedWriter chan struct{}

func (w blockedWriter) Write(b []byte) (int, error) {
	<-w
	return len(b), nil
}

func TestBlockedLoggerDelaysCloseOnlyUntilItsContextEnds(t *testing.T) {
	log := make(blockedWriter)
	defer close(log)
	runRanks(t, 2, func(r rank) {
		r.barrier()
		_ = r.Endpoint().Close(r.cancelAfter(50 * time.Millisecond)) // the test is that Close returns
	}, weft.WithLogger(slog.New(slog.NewTextHandler(log, &slog.HandlerOptions{Level: slog.LevelDebug}))))
}
