package tcp

import (
	"crypto/tls"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"

	"github.com/weft/weft/internal/identity"
)

// crypto/tls cannot start a KeyUpdate, and TLS 1.2 has none. So each direction of a link replaces its TLS session with
// a new one, on the same socket, while frames keep flowing in the old. The direction's writer is the client:
//
//	writer                                  reader
//	clientHandshakeRecord (ClientHello)  →
//	                                     ←  serverHandshakeRecord
//	clientHandshakeRecord (Finished)     →
//	close_notify in the old session      →
//	switchRecord                         →
//	frames in the new session            →
//
// Both ends sign with a key that is derived from the link's first session, and close_notify proves that the old session
// is complete. These control records are not protected otherwise: changing one can only make the link fail.
//
// Control records are sent ahead of the next frames, because a write after a link's last frame could turn the peer's
// close into a reset. A writer that has long had no response sends flushRecord, which the reader obeys at once.

// The content types of control records. They have TLS's record header, and values that TLS does not use.
const (
	clientHandshakeRecord = 0x80 + iota
	serverHandshakeRecord
	flushRecord
	switchRecord
)

// maxConsecutiveControlRecords keeps a flood of them from holding the reader. A correct peer sends at most 3.
const maxConsecutiveControlRecords = 8

// keyLimits are counts of the records that a writer has encrypted in one session. Since a record has at most 16 KiB,
// they bound the bytes too.
type keyLimits struct{ startRekey, requestFlush, fail int }

// defaultKeyLimits stay under the 2^24.5 records that RFC 8446, section 5.5, allows for one AES-GCM key. The gaps
// between them are over 100 MB, more than the sockets hold, so a peer that is slow or stopped cannot make a link fail.
var defaultKeyLimits = keyLimits{startRekey: 2 << 22, requestFlush: 3 << 22, fail: 4 << 22}

var errUnexpectedControlRecord = errors.New("a TLS rekeying record arrived out of order")

func appendControlRecord(b []byte, contentType byte, body []byte) []byte {
	b = binary.BigEndian.AppendUint16(append(b, contentType, 3, 3), uint16(len(body)))
	return append(b, body...)
}

// rekeyHandshake runs one TLS handshake on messages in memory. crypto/tls can only block for
// its input, so it has a goroutine, which runs only while its owner waits in advance or stop.
type rekeyHandshake struct {
	// Conn is the socketAdapter, which gets the session's reads and writes once isComplete is set.
	net.Conn
	session       *tls.Conn
	input, output []byte
	isComplete    bool
	err           error
	// resume is closed to abort the handshake, and paused when the goroutine has ended.
	resume, paused chan struct{}
}

// newRekeyHandshake returns this end of a handshake for the direction that it writes, or for the one that it reads.
func (s *Session) newRekeyHandshake(isWriter bool) (*rekeyHandshake, error) {
	// With the same key for both directions, one end's two handshakes could be connected to each other.
	secret, err := s.ExportKeyMaterial(fmt.Sprintf("rekey %t", isWriter == s.isDialer))
	if err != nil {
		return nil, err
	}
	config, err := identity.Config(secret)
	if err != nil {
		return nil, err
	}
	h := &rekeyHandshake{Conn: s.adapter, resume: make(chan struct{}), paused: make(chan struct{})}
	h.session = tls.Server(h, config)
	if isWriter {
		h.session = tls.Client(h, config)
	}
	go func() {
		defer close(h.paused)
		<-h.resume
		h.err = h.session.Handshake()
		h.isComplete = h.err == nil
	}()
	return h, nil
}

// advance gives input to the handshake, and returns its output once it has ended or needs more.
func (h *rekeyHandshake) advance(input []byte) (output []byte, err error) {
	if h == nil || h.isComplete || h.err != nil {
		return nil, errUnexpectedControlRecord
	}
	h.input, h.output = input, nil
	h.resume <- struct{}{}
	<-h.paused
	return h.output, h.err
}

// stop ends the goroutine. h may be nil.
func (h *rekeyHandshake) stop() {
	if h != nil {
		close(h.resume)
		for range h.paused {
			continue
		}
	}
}

func (h *rekeyHandshake) Read(p []byte) (int, error) {
	if h.isComplete {
		return h.Conn.Read(p)
	}
	for len(h.input) == 0 {
		h.paused <- struct{}{}
		if _, isOpen := <-h.resume; !isOpen {
			return 0, net.ErrClosed
		}
	}
	n := copy(p, h.input)
	h.input = h.input[n:]
	return n, nil
}

func (h *rekeyHandshake) Write(p []byte) (int, error) {
	if h.isComplete {
		return h.Conn.Write(p)
	}
	h.output = append(h.output, p...)
	return len(p), nil
}

// advanceRekeying runs before each batch of plaintext while a session is being replaced. w.mu is held.
func (w *tlsWriter) advanceRekeying() (err error) {
	if w.next == nil && w.recordCount >= w.limits.startRekey {
		if w.next, err = w.newHandshake(true); err != nil {
			return err
		}
		if err := w.advanceHandshake(nil); err != nil {
			return err
		}
	}
	w.ciphertext, w.queuedControl = append(w.ciphertext, w.queuedControl...), nil
	switch {
	case w.next == nil:
	case w.next.isComplete:
		return w.switchSession()
	case w.recordCount >= w.limits.fail:
		return fmt.Errorf("the key has encrypted %d records, and the peer has not answered the handshake for a new one", w.recordCount)
	case w.recordCount >= w.limits.requestFlush && !w.flushRequested:
		w.ciphertext, w.flushRequested = appendControlRecord(w.ciphertext, flushRecord, nil), true
	}
	return nil
}

// advanceHandshake gives input to w.next, and queues its output. w.mu is held.
func (w *tlsWriter) advanceHandshake(input []byte) error {
	output, err := w.next.advance(input)
	w.queueControlRecord(clientHandshakeRecord, output)
	return err
}

func (w *tlsWriter) queueControlRecord(contentType byte, body []byte) {
	if len(body) > 0 {
		w.queuedControl = appendControlRecord(w.queuedControl, contentType, body)
	}
}

func (w *tlsWriter) switchSession() error {
	w.beginEncrypting()
	err := w.conn.CloseWrite()
	w.endEncrypting()
	w.ciphertext = appendControlRecord(w.ciphertext, switchRecord, nil)
	w.conn, w.next, w.recordCount, w.flushRequested = w.next.session, nil, 0, false
	return err
}

// processControlRecord reads and handles the control record at which TLS has stopped with readErr.
// It returns errWouldBlock if that has not all arrived.
func (r *tlsReader) processControlRecord(readErr error) error {
	isSessionClosed := errors.Is(readErr, io.EOF)
	if !errors.Is(readErr, errWouldBlock) && (!isSessionClosed || r.next == nil) {
		return readErr
	}
	if !r.readControlBytes(recordHeaderSize) || !r.readControlBytes(recordHeaderSize+getRecordBodySize(r.control)) {
		return errWouldBlock
	}
	contentType, body := r.control[0], r.control[recordHeaderSize:]
	r.control, r.atControlRecord = nil, false
	r.controlCount++
	if isSessionClosed != (contentType == switchRecord) || r.controlCount > maxConsecutiveControlRecords {
		return errUnexpectedControlRecord
	}
	if err := r.handleControlRecord(contentType, body); err != nil {
		return fmt.Errorf("replacing the TLS session: %w", err)
	}
	return nil
}

// readControlBytes reports whether r.control has reached size bytes.
func (r *tlsReader) readControlBytes(size int) bool {
	for len(r.control) < size {
		r.control = slices.Grow(r.control, size-len(r.control))
		n := r.readStream(r.control[len(r.control):size])
		if n == 0 {
			return false
		}
		r.control = r.control[:len(r.control)+n]
	}
	return true
}

func (r *tlsReader) handleControlRecord(contentType byte, body []byte) (err error) {
	w := r.writer
	w.mu.Lock()
	defer w.mu.Unlock()
	switch {
	case contentType == clientHandshakeRecord:
		if r.next == nil {
			if r.next, err = w.newHandshake(false); err != nil {
				return err
			}
		}
		output, err := r.next.advance(body)
		w.queueControlRecord(serverHandshakeRecord, output)
		return err
	case contentType == serverHandshakeRecord:
		if err := w.advanceHandshake(body); err != nil {
			return err
		}
		if w.next.isComplete {
			r.controlCount = 0 // A peer that only receives sends nothing between its responses.
		}
	case contentType == flushRecord:
		w.ciphertext, w.queuedControl = append(w.ciphertext, w.queuedControl...), nil
		// If the socket is full, this end is sending frames, and those flush the rest. A failure shows in the next read.
		_ = w.flush()
	case contentType == switchRecord && r.next.isComplete:
		r.conn, r.next = r.next.session, nil
	default:
		return errUnexpectedControlRecord
	}
	return nil
}

// stopRekeying aborts the handshakes of both directions, when the link closes. r may be nil.
func (r *tlsReader) stopRekeying() {
	if r != nil {
		r.next.stop()
		r.writer.next.stop()
		r.next, r.writer.next = nil, nil
	}
}
