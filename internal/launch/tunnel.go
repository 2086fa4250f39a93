package launch

import (
	"bufio"
	"encoding/gob"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
	"sync/atomic"
	"time"
)

// A tunnel multiplexes control messages and any number of bidirectional streams over the connection between the
// supervisor and one agent. Each stream has its own flow-control window, so a slow reader blocks neither the other
// streams nor the control messages.
type tunnel struct {
	control    chan message  // closed after the connection has ended
	closed     chan struct{} // closed by closeWithError
	err        error         // set before closed is closed
	peerActive atomic.Bool   // a message has arrived since the last heartbeat

	mu      sync.Mutex
	queue   []message // bounded by the windows
	queued  chan struct{}
	streams map[streamID]*tunnelStream
}

type messageKind int

const (
	msgHeartbeat  messageKind = iota // the sender is alive
	msgStreamData                    // Data for a stream; empty at the end of the stream
	msgStreamAck                     // a stream's reader has consumed one chunk

	// Control messages to the agent.
	msgConfigure  // Config
	msgStart      // start the ranks
	msgSignal     // the signal named by Text, since numbers differ between systems
	msgStdinChunk // Data peeked from stdin, for rank 0

	// Control messages to the supervisor.
	msgRequestProgram // send the program whose index is Count, on the programStream with that index
	msgReady          // the ranks can be started; Text is a warning about the working directory, or ""
	msgStartFailed    // Status, and the cause in Text
	msgRankExited     // Rank, Killed, HostLost and, if it failed, Status and Text
	msgStdinConsumed  // rank 0 has read Count bytes of the last msgStdinChunk
	msgIdle           // no process is left
	msgFinished       // follows msgIdle, once all output has been sent
)

type message struct {
	Kind             messageKind
	Rank             int
	Stream           streamKind
	Data             []byte
	Text             string
	Status           int
	Count            int
	Killed, HostLost bool
	Config           *hostConfig
}

// streamKind identifies one of a rank's streams.
type streamKind int

const (
	programStream streamKind = iota
	stdinStream
	stdoutStream
	stderrStream
	pmiStream
	monitorStream
)

type streamID struct {
	rank int
	kind streamKind
}

// windowChunks is how many chunks, of at most maxChunk bytes, a stream may have in flight.
const windowChunks = 8

func newTunnel(r io.Reader, w io.Writer) *tunnel {
	t := &tunnel{
		control: make(chan message, 64), closed: make(chan struct{}),
		queued: make(chan struct{}, 1), streams: map[streamID]*tunnelStream{},
	}
	go func() {
		defer close(t.control)
		t.closeWithError(t.receiveAll(gob.NewDecoder(r)))
	}()
	go func() { t.closeWithError(t.sendAll(bufio.NewWriter(w))) }()
	return t
}

// closeWithError closes the tunnel. The owner must then close the underlying reader and writer.
func (t *tunnel) closeWithError(err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.err == nil {
		t.err = err
		close(t.closed)
	}
}

// getError returns why the tunnel closed, which is errSessionEnded if the underlying connection ended.
func (t *tunnel) getError() error {
	_, isIOError := errors.AsType[*os.PathError](t.err)
	if isIOError || errors.Is(t.err, io.EOF) || errors.Is(t.err, io.ErrUnexpectedEOF) {
		return errSessionEnded
	}
	return t.err
}

// send queues m without blocking.
func (t *tunnel) send(m message) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.err == nil {
		t.queue = append(t.queue, m)
	}
	select {
	case t.queued <- struct{}{}:
	default:
	}
}

func (t *tunnel) sendAll(w *bufio.Writer) error {
	for encoder := gob.NewEncoder(w); ; {
		select {
		case <-t.closed:
			return t.err
		case <-t.queued:
		}
		t.mu.Lock()
		batch := t.queue
		t.queue = nil
		t.mu.Unlock()
		for i := range batch {
			if err := encoder.Encode(&batch[i]); err != nil {
				return err
			}
		}
		if err := w.Flush(); err != nil {
			return err
		}
	}
}

func (t *tunnel) receiveAll(decoder *gob.Decoder) error {
	for {
		var m message
		if err := decoder.Decode(&m); err != nil {
			return err
		}
		t.peerActive.Store(true)
		switch m.Kind {
		case msgHeartbeat:
		case msgStreamData:
			select {
			case t.getStream(m.Rank, m.Stream).received <- m.Data:
			default:
				return fmt.Errorf("protocol violation: a stream of rank %d exceeded its window of %d chunks", m.Rank, windowChunks)
			}
		case msgStreamAck:
			select {
			case <-t.getStream(m.Rank, m.Stream).unacknowledged:
			default:
			}
		default:
			t.control <- m
		}
	}
}

// runHeartbeat sends heartbeats, and closes the tunnel if nothing arrives for timeout. It counts ticks, so time during
// which this process is stopped does not count.
func (t *tunnel) runHeartbeat(timeout time.Duration) {
	const heartbeatsPerTimeout = 8
	ticks := time.NewTicker(timeout / heartbeatsPerTimeout)
	defer ticks.Stop()
	for missed := 0; missed < heartbeatsPerTimeout; {
		select {
		case <-t.closed:
			return
		case <-ticks.C:
		}
		t.send(message{Kind: msgHeartbeat})
		missed++
		if t.peerActive.Swap(false) {
			missed = 0
		}
	}
	t.closeWithError(fmt.Errorf("no heartbeat for %v (--host-timeout)", timeout))
}

// getStream returns this end of a stream, which is created on first use by either side.
func (t *tunnel) getStream(rank int, kind streamKind) *tunnelStream {
	t.mu.Lock()
	defer t.mu.Unlock()
	id := streamID{rank, kind}
	if t.streams[id] == nil {
		t.streams[id] = &tunnelStream{
			tunnel: t, streamID: id,
			received: make(chan []byte, windowChunks+1), unacknowledged: make(chan struct{}, windowChunks),
		}
	}
	return t.streams[id]
}
