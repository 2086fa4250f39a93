package launch

import (
	"bufio"
	"bytes"
	"fmt"
	"io"
	"os"
	"sync"
	"time"
)

// output forwards what the ranks write to the launcher's stdout and stderr, in whole lines.
type output struct {
	stdout, stderr *sink
	tag            bool
	writeErrors    chan error    // receives the first write error
	progress       chan struct{} // signaled when a reader has accepted data
	// pauseLock is held while the job is stopped. Each write to a file waits for it.
	pauseLock sync.RWMutex
	isPaused  bool

	streams         []outputStream
	relays          sync.WaitGroup
	lastMessageDone chan struct{} // closed once the latest printMessage has been written
}

func newOutput(stdout, stderr *os.File, tag bool) *output {
	o := &output{tag: tag, writeErrors: make(chan error, 1), progress: make(chan struct{}, 1)}
	outInfo, _ := stdout.Stat()
	errInfo, _ := stderr.Stat()
	o.stdout = o.newFileSink(stdout, outInfo)
	o.stderr = o.stdout // so that lines of the two streams cannot interleave
	if !os.SameFile(outInfo, errInfo) {
		o.stderr = o.newFileSink(stderr, errInfo)
	}
	return o
}

func (o *output) newFileSink(file *os.File, info os.FileInfo) *sink {
	const pageSize = 4096 // a full pipe frees one page at a time
	w := progressWriter{file: file, maxPieceSize: pageSize, progress: o.progress, pauseLock: &o.pauseLock}
	if info != nil && info.Mode().IsRegular() {
		w.maxPieceSize = maxChunk
	}
	return newSink(w, isTerminal(info), o.writeErrors)
}

func isTerminal(info os.FileInfo) bool { return info != nil && info.Mode()&os.ModeCharDevice != 0 }

// attachRank starts to forward a rank's output.
func (o *output) attachRank(rank int, stdout, stderr outputStream) {
	start := func(from outputStream, to *sink) {
		r := &relay{sink: to, showsPrompts: rank == 0 && to.terminal}
		if o.tag {
			r.tag = fmt.Sprintf("[%d] ", rank)
		}
		o.streams = append(o.streams, from)
		o.relays.Go(func() { r.copyFrom(from) })
	}
	start(stdout, o.stdout)
	start(stderr, o.stderr)
}

// setPaused suspends or resumes all writes, after those in progress.
func (o *output) setPaused(paused bool) {
	if paused && !o.isPaused {
		o.pauseLock.Lock()
	} else if !paused && o.isPaused {
		o.pauseLock.Unlock()
	}
	o.isPaused = paused
}

// drain forwards the data that remains in the ranks' pipes.
func (o *output) drain() {
	for _, from := range o.streams {
		from.beginDrain()
	}
	o.relays.Wait()
}

// printMessage writes a line from the launcher to stderr, asynchronously and in order.
func (o *output) printMessage(text string) {
	previous, done := o.lastMessageDone, make(chan struct{})
	o.lastMessageDone = done
	o.relays.Go(func() {
		defer close(done)
		if previous != nil {
			<-previous
		}
		o.writeMessage(text)
	})
}

// tryPrintMessage is printMessage for a process that is about to exit. It gives up if stderr is blocked.
func (o *output) tryPrintMessage(text string) {
	const timeout = 100 * time.Millisecond
	done := make(chan struct{})
	go func() {
		defer close(done)
		o.writeMessage(text)
	}()
	select {
	case <-done:
	case <-time.After(timeout):
	}
}

func (o *output) writeMessage(text string) {
	(&relay{sink: o.stderr}).write([]byte("weft: " + text + "\n"))
}

// sink is a destination that several relays share.
type sink struct {
	terminal    bool
	writeErrors chan<- error

	lock             chan struct{} // a mutex that a relay can hold across writes
	out              *bufio.Writer
	partialLineOwner *relay // the relay whose unterminated line the output ends with, or nil
}

func newSink(w io.Writer, terminal bool, writeErrors chan<- error) *sink {
	return &sink{terminal: terminal, writeErrors: writeErrors, lock: make(chan struct{}, 1), out: bufio.NewWriterSize(w, maxChunk)}
}

// write first terminates another relay's partial line, so that no line mixes two sources. The caller holds s.lock.
func (s *sink) write(from *relay, text ...[]byte) {
	// A bufio.Writer keeps its first error for Flush.
	for _, part := range text {
		for line := range bytes.Lines(part) {
			if s.partialLineOwner != from {
				if s.partialLineOwner != nil {
					_ = s.out.WriteByte('\n')
				}
				_, _ = s.out.WriteString(from.tag)
			}
			_, _ = s.out.Write(line)
			s.partialLineOwner = from
			if line[len(line)-1] == '\n' {
				s.partialLineOwner = nil
			}
		}
	}
	if err := s.out.Flush(); err != nil {
		select {
		case s.writeErrors <- err:
		default:
		}
	}
}

// progressWriter writes in small pieces and signals progress after each, which distinguishes a slow reader from a blocked one.
type progressWriter struct {
	file         io.Writer
	maxPieceSize int
	progress     chan<- struct{}
	pauseLock    *sync.RWMutex
}

func (w progressWriter) Write(data []byte) (written int, err error) {
	for written < len(data) && err == nil {
		piece := data[written:min(len(data), written+w.maxPieceSize)]
		// Ending at a newline keeps lines whole if another process writes to the same pipe.
		if end := bytes.LastIndexByte(piece, '\n'); end >= 0 {
			piece = piece[:end+1]
		}
		w.pauseLock.RLock()
		w.pauseLock.RUnlock() //nolint:staticcheck // a blocked write must not block setPaused
		var n int
		n, err = w.file.Write(piece)
		written += n
		select {
		case w.progress <- struct{}{}:
		default:
		}
	}
	return written, err
}
