package launch

import (
	"errors"
	"io"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// Forwarding of stdin to rank 0 on another host.
//
// Reading ahead would consume input that rank 0 never reads, such as the remaining lines of a shell's "while read"
// loop. So the supervisor first only peeks: it sends a copy of a chunk (msgStdinChunk), and consumes as many bytes as
// the agent reports that rank 0 has read (msgStdinConsumed). That costs a round trip per chunk, so once rank 0 has
// read maxPeekedBytes, the rest is streamed.
const (
	peekChunkSize  = 4 << 10 // fits in any pipe
	maxPeekedBytes = 64 << 10
)

// forwardStdin runs in the supervisor, until the end of stdin or of the tunnel.
func (r *remoteBackend) forwardStdin(t *tunnel) {
	for peekedBytes := 0; peekedBytes < maxPeekedBytes; {
		chunk := peekStdin()
		if len(chunk) == 0 {
			break
		}
		t.send(message{Kind: msgStdinChunk, Data: chunk})
		select {
		case count := <-r.stdinConsumed:
			if count < len(chunk) { // the job has ended
				return
			}
			peekedBytes += count
		case <-t.closed:
			return
		}
	}
	t.getStream(0, stdinStream).copyFrom(stdinReader{r})
}

// peekStdin returns the next bytes of stdin without consuming them. It returns none at end of file, after an error, or
// if stdin does not support peeking.
func peekStdin() []byte {
	chunk := make([]byte, peekChunkSize)
	offset, err := os.Stdin.Seek(0, io.SeekCurrent)
	if err != nil {
		return chunk[:peekPipe(unix.Stdin, chunk)]
	}
	n, _ := os.Stdin.ReadAt(chunk, offset)
	return chunk[:n]
}

// consumeStdin discards count peeked bytes. It does not wait for them, since another reader of stdin may have taken them.
func (r *remoteBackend) consumeStdin(count int) {
	readyCount, _ := unix.Poll([]unix.PollFd{{Fd: int32(unix.Stdin), Events: unix.POLLIN}}, 0)
	if readyCount != 0 {
		_, _ = stdinReader{r}.Read(make([]byte, min(max(count, 0), peekChunkSize)))
	}
	select {
	case r.stdinConsumed <- count:
	default:
	}
}

// stdinReader reads stdin. Rank 0 would see a read error as end of file, so the error fails the job.
type stdinReader struct{ backend *remoteBackend }

func (r stdinReader) Read(p []byte) (int, error) {
	n, err := os.Stdin.Read(p)
	if err != nil && !errors.Is(err, io.EOF) {
		r.backend.reportFailure(newFailure(statusFailed, "cannot read standard input: %v", unwrapErrno(err)))
	}
	return n, err
}

// stdinPipe is the agent's pipe to rank 0. The agent keeps readEnd open, so writes never fail.
type stdinPipe struct {
	readEnd, writeEnd *os.File
	readFD            uintptr // each call of readEnd.Fd would clear O_NONBLOCK, which rank 0 may have set
}

// deliverChunk writes chunk to the empty pipe, and returns how much of it has been read once that is all of it, or
// once jobDone is closed. It polls, since no event signals that a pipe is empty.
func (p stdinPipe) deliverChunk(chunk []byte, jobDone <-chan struct{}) (consumed int) {
	const maxPollInterval = 250 * time.Millisecond
	written, _ := p.writeEnd.Write(chunk)
	for interval, isLastPoll := time.Millisecond, false; ; interval = min(2*interval, maxPollInterval) {
		select {
		case <-jobDone:
			isLastPoll = true
		case <-time.After(interval):
		}
		unread, _ := unix.IoctlGetInt(int(p.readFD), ioctlUnreadBytes)
		if unread == 0 || isLastPoll {
			return written - unread
		}
	}
}
