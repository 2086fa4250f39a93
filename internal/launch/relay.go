package launch

import (
	"bytes"
	"io"
	"sync"
	"time"
)

const (
	// maxBufferedLine is how much of an unterminated line a relay buffers. It streams a longer line, and keeps the sink
	// locked so that no other line splits it. longLineTimeout bounds that, since the rank may be waiting for another.
	maxBufferedLine = 2 << 20
	longLineTimeout = 5 * time.Second
	// A relay starts with a small buffer, since most ranks write little.
	minChunk, maxChunk = 1 << 10, 64 << 10
	// promptDelay is how long an unterminated line is buffered if it may be a prompt or a progress bar.
	promptDelay = 200 * time.Millisecond
)

// relay copies one stream of one rank to a sink.
type relay struct {
	sink         *sink
	tag          string
	showsPrompts bool // an unterminated line may be an interactive prompt

	mu          sync.Mutex
	partialLine []byte
	ownsSink    bool        // it holds sink.lock
	flushTimer  *time.Timer // set while promptDelay or longLineTimeout runs
}

func (r *relay) copyFrom(from io.Reader) {
	defer r.flush()
	readChunks(from, func(chunk []byte) bool {
		r.write(chunk)
		return true
	})
}

// readChunks calls consume with each chunk that it reads, until a read fails or consume returns false.
func readChunks(from io.Reader, consume func([]byte) bool) {
	chunk := make([]byte, minChunk)
	for {
		n, err := from.Read(chunk)
		if n > 0 && !consume(chunk[:n]) || err != nil {
			return
		}
		if n == len(chunk) && n < maxChunk {
			chunk = make([]byte, 4*n)
		}
	}
}

// write forwards the lines that text completes, and buffers the rest.
func (r *relay) write(text []byte) {
	r.mu.Lock()
	defer r.mu.Unlock()
	completeSize := bytes.LastIndexByte(text, '\n') + 1
	if completeSize == 0 && (r.ownsSink || len(r.partialLine)+len(text) > maxBufferedLine) {
		r.lockSinkAndWrite(text)
		r.scheduleFlush(longLineTimeout)
		return
	}
	if completeSize > 0 {
		r.lockSinkAndWrite(text[:completeSize])
		r.unlockSink()
	}
	r.partialLine = append(r.partialLine, text[completeSize:]...)
	isProgressBar := bytes.IndexByte(text[completeSize:], '\r') >= 0
	if isProgressBar || r.showsPrompts && len(r.partialLine) > 0 {
		r.scheduleFlush(promptDelay)
	}
}

func (r *relay) scheduleFlush(delay time.Duration) {
	if r.flushTimer == nil {
		r.flushTimer = time.AfterFunc(delay, r.flush)
	}
}

func (r *relay) flush() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.lockSinkAndWrite(nil)
	r.unlockSink()
}

// lockSinkAndWrite locks the sink, unless r already owns it, and writes partialLine followed by more.
func (r *relay) lockSinkAndWrite(more []byte) {
	if !r.ownsSink {
		r.sink.lock <- struct{}{}
		r.ownsSink = true
	}
	r.sink.write(r, r.partialLine, more)
	r.partialLine = r.partialLine[:0]
	if cap(r.partialLine) > maxChunk {
		r.partialLine = nil
	}
}

// unlockSink also cancels a scheduled flush.
func (r *relay) unlockSink() {
	r.ownsSink = false
	<-r.sink.lock
	if r.flushTimer != nil {
		r.flushTimer.Stop()
		r.flushTimer = nil
	}
}
