package launch

import (
	"context"
	"io"
	"syscall"
	"time"

	"github.com/weft/weft/internal/hostlist"
)

// processBackend runs a job's processes, either as children of this process or through agents. The supervisor calls
// the methods in this order, except signalAll.
type processBackend interface {
	// startRanks starts the ranks and passes each to attach. It may stop once attach returns false.
	startRanks(attach attachFunc) *failure
	// prepareBatch readies host for newcomers. It may run on any goroutine. The starter is never nil.
	prepareBatch(ctx context.Context, host hostlist.Host, batch rankBatch) (batchStarter, *failure)
	// getExits returns a channel of the ranks' exits, which is closed when no process is left.
	getExits() <-chan rankExit
	// signalAll sends sig once to every process of the job.
	signalAll(sig syscall.Signal)
	// stopWaiting abandons processes that have not exited, so that the ranks' output can end.
	stopWaiting()
	// wait returns when no further failure can be reported. Call it after the output has been read.
	wait()
	// close releases the backend, and discards any unread output.
	close()
}

type attachFunc func(rank int, streams rankStreams) bool

// batchStarter is a batch that is ready. One of its functions must be called.
type batchStarter struct {
	start   func(attach attachFunc) *failure
	discard func()
}

func newJobEndedFailure() *failure { return newFailure(statusFailed, "the job is ending") }

// rankExit describes the exit of a rank.
type rankExit struct {
	rank     int
	failure  *failure // nil for status 0
	killed   bool     // by a signal, or lost with its host
	hostLost bool
}

// rankStreams are the streams between the supervisor and a rank, on any host.
type rankStreams struct {
	stdout, stderr outputStream
	pmi, monitor   controlStream
}

// outputStream is a stream from a rank.
type outputStream interface {
	io.Reader
	// beginDrain, called after the rank has exited, makes Read return the remaining data and then io.EOF.
	beginDrain()
}

// controlStream is a bidirectional stream to a rank.
type controlStream interface {
	outputStream
	// tryWrite sends a short line without blocking. It reports false if the rank has left too many lines unread.
	tryWrite(line []byte) bool
}

// waitForExits passes each exit to handle, until the channel is closed or timeout expires.
func waitForExits(exits <-chan rankExit, timeout time.Duration, handle func(rankExit)) {
	for deadline := time.After(timeout); ; {
		select {
		case exit, more := <-exits:
			if !more {
				return
			}
			handle(exit)
		case <-deadline:
			return
		}
	}
}
