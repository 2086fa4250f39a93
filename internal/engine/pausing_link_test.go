package engine

import (
	"bytes"
	"context"
	"io"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weft/weft/internal/memory"
	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/internal/transport/shm"
	"github.com/weft/weft/internal/wire"
)

// pausingLink stands for a socket. It answers RTS and Flush, discards the rest, and can pause its caller inside Send or Fill.
type pausingLink struct {
	transport.Link
	mu       sync.Mutex
	incoming []frame
	isArmed  atomic.Bool
	// pauseAt is the kind of frame whose next Send or Fill pauses, until resume is closed.
	pauseAt        atomic.Uint32
	paused, resume chan struct{}
	// sink, if set, is written each body.
	sink io.Writer
	// flushes, if set, makes Send buffer frames, and gets a value for each Flush.
	flushes chan struct{}
	// isFlooding makes the peer send frames without a pause.
	isFlooding atomic.Bool
}

func (l *pausingLink) Capabilities() transport.Capabilities {
	capabilities := l.Link.Capabilities()
	capabilities.Buffers, capabilities.CheapPoll, capabilities.InitialWindow = l, false, 1<<60
	capabilities.MaxChunkSize = 256 << 10
	return capabilities
}

func (l *pausingLink) pauseIfDue(kind wire.Kind) {
	if l.pauseAt.Load() == uint32(kind) && l.pauseAt.Swap(0) != 0 {
		close(l.paused)
		<-l.resume
	}
}

func (l *pausingLink) Send(h wire.Header, body []byte) transport.SendResult {
	l.pauseIfDue(h.Kind())
	if l.sink != nil {
		_, _ = l.sink.Write(body) // it discards
	}
	if h.Kind() == wire.Flush {
		l.deliver(frame{Header: newHeader(wire.Response, wire.ControlChannel, 0, h.Word)})
	}
	if h.Kind() == wire.RTS {
		transfer, _, _ := wire.ParseTransfer(body)
		l.deliver(frame{Header: newHeader(wire.CTS, wire.ControlChannel, 0, transfer.ID)})
	}
	if l.flushes != nil {
		return transport.Buffered
	}
	return transport.Sent
}

func (l *pausingLink) Flush() bool {
	select {
	case l.flushes <- struct{}{}:
	default:
	}
	return true
}

func (l *pausingLink) Append(h wire.Header, body []byte) transport.SendResult { return l.Send(h, body) }
func (l *pausingLink) Next() (wire.Header, []byte)                            { return l.Take() }

func (l *pausingLink) Fill(dst []byte) int {
	l.pauseIfDue(wire.Data)
	return copy(dst, bytes.Repeat([]byte{7}, len(dst)))
}

func (l *pausingLink) deliver(frames ...frame) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.incoming = append(l.incoming, frames...)
	if l.isArmed.Load() {
		l.RingDoorbell()
	}
}

func (l *pausingLink) Take() (wire.Header, []byte) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.incoming) == 0 && l.isFlooding.Load() {
		return newHeader(wire.Wakeup, wire.ControlChannel, 0, 0), nil
	} else if len(l.incoming) == 0 {
		return wire.Header{}, nil
	}
	f := l.incoming[0]
	l.incoming = l.incoming[1:]
	return f.WithSize(len(f.body)), f.body
}

func (l *pausingLink) Receive() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return len(l.incoming) > 0
}

func (l *pausingLink) Arm() transport.ArmResult {
	l.isArmed.Store(true)
	if l.Receive() {
		return transport.NotArmed
	}
	return transport.ArmedForRead
}

func (l *pausingLink) Disarm(signaled bool) {
	l.isArmed.Store(false)
	l.Link.Disarm(signaled)
}

// newEngineWithPausingLinks returns rank 0 of 3, connected to the others, and their links by rank.
func newEngineWithPausingLinks(t testing.TB) (*Engine, [3]*pausingLink) {
	var links [3]*pausingLink
	for rank := range links {
		links[rank] = &pausingLink{paused: make(chan struct{}), resume: make(chan struct{})}
	}
	e, err := New(Config{
		Size: len(links), Segments: new(memory.Table), BufferLimit: 4 << 20, StallTimeout: time.Minute,
		ReportFailedRank: func(int) {}, NewCollectiveHook: newNoCollectives,
		Dial: func(_ context.Context, rank int, _ transport.PendingDial) (_ transport.Link, err error) {
			links[rank].Link, err = shm.NewLoopback()
			return links[rank], err
		},
	})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _, _ = e.Close(t.Context(), func() {}) })
	sendToEach(t, e, 1, 2)
	return e, links
}

// sendToEach sends a short and an eager message to each of ranks.
func sendToEach(t testing.TB, e *Engine, ranks ...int) {
	for _, rank := range ranks {
		for _, size := range []int{8, EagerLimit} {
			if err := e.World().Member(rank).Send(t.Context(), wire.TaggedChannel, 0, make([]byte, size), 0, false); err != nil {
				t.Fatal(err)
			}
		}
	}
}
