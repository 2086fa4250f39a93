package tcp

import (
	"cmp"
	"crypto/tls"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/weft/weft/internal/transport"
)

const (
	recordHeaderSize = 5
	// Ciphertext is written in batches of this size, so that the peer decrypts one while the next is encrypted.
	encryptBatchSize = 64 << 10
)

func getRecordBodySize(header []byte) int { return int(binary.BigEndian.Uint16(header[3:])) }

// recordScanner follows the record boundaries in a stream.
type recordScanner struct {
	// header has the first headerRead bytes of the current record, and then bodyLeft bytes remain.
	header               [recordHeaderSize]byte
	headerRead, bodyLeft int
}

// getPartSize returns how many bytes remain of the current header or body.
func (s *recordScanner) getPartSize() int { return cmp.Or(s.bodyLeft, recordHeaderSize-s.headerRead) }

// advance consumes part, which has at most getPartSize bytes.
func (s *recordScanner) advance(part []byte) {
	if s.bodyLeft > 0 {
		s.bodyLeft -= len(part)
		return
	}
	s.headerRead += copy(s.header[s.headerRead:], part)
	if s.headerRead == recordHeaderSize {
		s.headerRead, s.bodyLeft = 0, getRecordBodySize(s.header[:])
	}
}

// advanceToControlRecord consumes the bytes of p that precede its first control record, and returns their count.
func (s *recordScanner) advanceToControlRecord(p []byte) (n int) {
	for n < len(p) && (s.bodyLeft > 0 || s.headerRead > 0 || p[n] < clientHandshakeRecord) {
		end := min(n+s.getPartSize(), len(p))
		s.advance(p[n:end])
		n = end
	}
	return n
}

// socketAdapter is the net.Conn under TLS. During the handshake it blocks, and reads no byte beyond the
// current record, because plaintext frames may follow. Once it has a reader and a writer, it never blocks.
type socketAdapter struct {
	net.Conn
	monitor *keepAliveMonitor
	scanner recordScanner

	reader *tlsReader
	writer *tlsWriter
}

func (c *socketAdapter) Read(p []byte) (int, error) {
	if c.reader != nil {
		return c.reader.readCiphertext(p)
	}
	n, err := c.Conn.Read(p[:min(len(p), c.scanner.getPartSize())])
	c.scanner.advance(p[:n])
	return n, c.monitor.translateError(err)
}

func (c *socketAdapter) Write(p []byte) (int, error) {
	if c.writer != nil {
		return c.writer.appendCiphertext(p)
	}
	n, err := c.Conn.Write(p)
	return n, c.monitor.translateError(err)
}

// tlsReader decrypts the byte stream of a link.
type tlsReader struct {
	conn *tls.Conn
	fd   int
	// readAhead has been read from the socket, but not by TLS. mayHaveMore is set if the socket may have more data.
	readAhead   []byte
	mayHaveMore bool
	readErr     error
	// drained is set while TLS holds no complete record. A poll then goes to the socket only.
	drained bool
	scanner recordScanner
	// atControlRecord is set from when TLS has been given all that precedes a control record until control has all of that.
	atControlRecord bool
	control         []byte
	// controlCount is how many control records have arrived since the last TLS record or completed handshake.
	controlCount int
	// next, if not nil, is for the session that will replace conn.
	next       *rekeyHandshake
	writer     *tlsWriter
	readBuffer [shortReadSize]byte
}

// newTLSStreams takes over s, whose socket is now fd.
func newTLSStreams(s *Session, fd int) (*tlsWriter, *tlsReader) {
	limits := cmp.Or(s.transport.keyLimits, defaultKeyLimits)
	s.adapter.writer = &tlsWriter{conn: s.Conn, fd: fd, limits: limits, newHandshake: s.newRekeyHandshake}
	s.adapter.reader = &tlsReader{conn: s.Conn, fd: fd, drained: true, writer: s.adapter.writer}
	return s.adapter.writer, s.adapter.reader
}

// errWouldBlock is temporary, so TLS keeps its state and the read can be retried.
var errWouldBlock net.Error = &net.OpError{Op: "read", Err: unix.EAGAIN}

// readCiphertext stops before a control record, because TLS never returns the bytes that it has read ahead.
func (r *tlsReader) readCiphertext(p []byte) (int, error) {
	if r.atControlRecord {
		return 0, errWouldBlock
	}
	p = p[:r.readStream(p)]
	n := r.scanner.advanceToControlRecord(p)
	if n > 0 {
		r.controlCount = 0
	}
	if n < len(p) {
		r.readAhead, r.atControlRecord = slices.Concat(p[n:], r.readAhead), true
	}
	if n == 0 {
		return 0, errWouldBlock
	}
	return n, nil
}

func (r *tlsReader) readStream(p []byte) (n int) {
	if len(r.readAhead) > 0 {
		n = copy(p, r.readAhead)
		r.readAhead = r.readAhead[n:]
	} else if r.mayHaveMore {
		n = r.readSocket(p)
	}
	return n
}

func (r *tlsReader) readSocket(p []byte) int {
	n, errno := readVector(r.fd, p, nil)
	r.mayHaveMore = n == len(p)
	if n == 0 && !wouldBlock(errno) {
		r.readErr = cmp.Or(r.writer.getErr(), newDisconnectError(errno))
	}
	return n
}

// decrypt fills as much of dst as has arrived.
func (r *tlsReader) decrypt(dst []byte) (n int, err error) {
	if r.drained {
		if r.readErr == nil {
			r.readAhead = r.readBuffer[:r.readSocket(r.readBuffer[:])]
		}
		r.drained = len(r.readAhead) == 0
		if r.drained {
			return 0, r.readErr
		}
	}
	for n < len(dst) && err == nil {
		var got int
		got, err = r.conn.Read(dst[n:])
		n += got
		if err != nil && (r.atControlRecord || r.next != nil && errors.Is(err, io.EOF)) {
			err = r.processControlRecord(err)
		}
	}
	switch {
	case err == nil:
	case errors.Is(err, errWouldBlock):
		r.drained, err = true, r.readErr
	case errors.Is(err, io.EOF):
		err = transport.ErrDisconnected
	default:
		err = fmt.Errorf("%w: %w", transport.ErrDisconnected, err)
	}
	return n, err
}

// tlsWriter encrypts the byte stream of a link.
type tlsWriter struct {
	conn         *tls.Conn
	fd           int
	limits       keyLimits
	newHandshake func(isWriter bool) (*rekeyHandshake, error)
	// mu guards the rest, because the receive half takes part in rekeying, and TLS may write an alert during a read.
	mu sync.Mutex
	// ciphertext[written:] waits for space in the socket. More is accepted only while encrypting is set.
	ciphertext []byte
	written    int
	encrypting bool
	// recordCount is how many records conn has encrypted. next, if not nil, is for the session that will replace it.
	recordCount    int
	next           *rekeyHandshake
	flushRequested bool
	// queuedControl has the control records that will precede the next plaintext.
	queuedControl []byte
	// err is why rekeying has failed.
	err error
}

func (w *tlsWriter) getErr() error {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.err
}

// appendCiphertext is called once for each record.
func (w *tlsWriter) appendCiphertext(p []byte) (int, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if !w.encrypting {
		// A peer must not be able to exhaust memory with TLS messages that require a response.
		return 0, errors.ErrUnsupported
	}
	w.ciphertext = append(w.ciphertext, p...)
	w.recordCount++
	return len(p), nil
}

// encrypt accepts both slices until the socket is full. It returns EAGAIN if ciphertext remains pending.
func (w *tlsWriter) encrypt(first, second []byte) (n int, errno unix.Errno) {
	w.mu.Lock()
	defer w.mu.Unlock()
	errno = w.flush()
	for _, part := range [...][]byte{first, second} {
		for len(part) > 0 && errno == 0 {
			size := min(len(part), encryptBatchSize)
			if err := w.encryptBatch(part[:size]); err != nil {
				return n, unix.EPIPE
			}
			n, part = n+size, part[size:]
			if len(w.ciphertext) >= encryptBatchSize || n == len(first)+len(second) {
				errno = w.flush()
			}
		}
	}
	return n, errno
}

func (w *tlsWriter) encryptBatch(plaintext []byte) error {
	if w.recordCount >= w.limits.startRekey || w.queuedControl != nil {
		if err := w.advanceRekeying(); err != nil {
			w.err = fmt.Errorf("%w: replacing the TLS session: %w", transport.ErrDisconnected, err)
			return err
		}
	}
	w.beginEncrypting()
	_, err := w.conn.Write(plaintext)
	w.endEncrypting()
	return err
}

// beginEncrypting releases w.mu until endEncrypting, so that TLS can call appendCiphertext.
func (w *tlsWriter) beginEncrypting() {
	w.encrypting = true
	w.mu.Unlock()
}

func (w *tlsWriter) endEncrypting() {
	w.mu.Lock()
	w.encrypting = false
}

// flush returns zero if it has written all the ciphertext.
func (w *tlsWriter) flush() unix.Errno {
	if len(w.ciphertext) == 0 {
		return 0
	}
	n, errno := writeVector(w.fd, w.ciphertext[w.written:], nil)
	w.written += n
	if w.written < len(w.ciphertext) && (errno == 0 || wouldBlock(errno)) {
		return unix.EAGAIN
	}
	w.ciphertext, w.written = w.ciphertext[:0], 0
	return errno
}
