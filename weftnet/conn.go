// Package weftnet provides a [net.Conn] and a [net.Listener] on top of weft's teams,
// so that net/http, gRPC and the like use shared memory within a host, and TLS between hosts.
package weftnet

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/weft/weft"
)

// Data travels as tagged messages, and an empty message ends the stream. The reader returns credit
// in active messages, so a slow reader occupies one window, not the endpoint's whole receive buffer.
const (
	dataTag weft.Tag = 0
	// maxMessageSize is the largest message that weft sends eagerly.
	maxMessageSize = 64 << 10
	windowSize     = 1 << 20
	// messageOverhead is the credit that a message consumes in addition to its length.
	messageOverhead = 512
)

const (
	creditID weft.HandlerID = iota
	closedID
)

// Conn is a stream of bytes between the two members of a team.
type Conn struct {
	team          *weft.Team
	peer          *weft.Peer
	local, remote net.Addr
	closed        atomic.Bool

	readMutex    sync.Mutex
	readDeadline deadline
	// unread is the part of buffer that Read has not returned yet.
	buffer, unread []byte
	pendingCredit  int
	eof            bool

	writeMutex    sync.Mutex
	writeDeadline deadline
	writeClosed   bool
	sendCredit    atomic.Int64
	peerClosed    atomic.Bool
}

var _ net.Conn = (*Conn)(nil)

// NewConn takes ownership of a team of two, whose other member must do the same. Any
// other size is [weft.ErrInvalid]. Closing the connection closes the team.
func NewConn(team *weft.Team) (*Conn, error) {
	if team.Size() != 2 {
		return nil, fmt.Errorf("weftnet: %w: a connection needs a team of 2, not %d", weft.ErrInvalid, team.Size())
	}
	c := &Conn{team: team, peer: team.Peer(1 - team.Rank())}
	c.local, c.remote = addressOf(team.Peer(team.Rank())), addressOf(c.peer)
	c.readDeadline.set(time.Time{})
	c.writeDeadline.set(time.Time{})
	c.sendCredit.Store(windowSize)
	team.Handle(creditID, func(m *weft.Message) {
		if len(m.Header) == 4 {
			c.sendCredit.Add(int64(binary.LittleEndian.Uint32(m.Header)))
		}
	})
	team.Handle(closedID, func(*weft.Message) { c.peerClosed.Store(true) })
	return c, nil
}

// Read implements [net.Conn]. If the peer fails, the error is not [io.EOF], but wraps a [*weft.PeerError].
func (c *Conn) Read(p []byte) (int, error) {
	c.readMutex.Lock()
	defer c.readMutex.Unlock()
	ctx := c.readDeadline.context()
	n, err := 0, ctx.Err()
	for err == nil && n == 0 && len(p) > 0 {
		switch {
		case len(c.unread) > 0:
			n = copy(p, c.unread)
			c.unread = c.unread[n:]
		case c.eof:
			return 0, io.EOF
		case len(p) >= maxMessageSize:
			n, err = c.receive(ctx, p)
		default:
			if c.buffer == nil {
				c.buffer = make([]byte, maxMessageSize)
			}
			var size int
			size, err = c.receive(ctx, c.buffer)
			c.unread = c.buffer[:size]
		}
	}
	return n, c.wrapError("read", err)
}

// receive returns 0 and no error at the end of the stream, and for a message whose Write timed out.
func (c *Conn) receive(ctx context.Context, dst []byte) (int, error) {
	if c.pendingCredit >= windowSize/8 {
		// If the peer has disconnected, the data that it sent must still be readable.
		var count [4]byte
		binary.LittleEndian.PutUint32(count[:], uint32(c.pendingCredit))
		if err := c.peer.Post(ctx, creditID, count[:]); err != nil && !isPeerError(err) {
			return 0, err
		}
		c.pendingCredit = 0
	}
	status, err := weft.Recv(ctx, c.peer, dataTag, dst)
	switch {
	case err == nil:
		c.pendingCredit += status.Len + messageOverhead
		c.eof = status.Len == 0
		return status.Len, nil
	case isPeerError(err) && errors.Is(err, weft.ErrClosed):
		c.eof = true
	case !errors.Is(err, weft.ErrAborted):
		return 0, err
	}
	return 0, nil
}

func isPeerError(err error) bool {
	_, ok := errors.AsType[*weft.PeerError](err)
	return ok
}

// Write implements [net.Conn]. It waits while the peer has about 1 MiB unread.
func (c *Conn) Write(p []byte) (n int, err error) {
	c.writeMutex.Lock()
	defer c.writeMutex.Unlock()
	ctx := c.writeDeadline.context()
	for err = ctx.Err(); err == nil && n < len(p); {
		message := p[n:min(n+maxMessageSize, len(p))]
		if err = c.waitForCredit(ctx); err == nil {
			err = weft.Send(ctx, c.peer, dataTag, message)
		}
		if err == nil {
			c.sendCredit.Add(-int64(len(message) + messageOverhead))
			n += len(message)
		}
	}
	return n, c.wrapError("write", err)
}

func (c *Conn) waitForCredit(ctx context.Context) (err error) {
	if c.sendCredit.Load() <= 0 && !c.writeClosed {
		err = c.team.Await(ctx, func() bool { return c.sendCredit.Load() > 0 || c.peerClosed.Load() })
	}
	if c.writeClosed || c.peerClosed.Load() {
		return syscall.EPIPE
	}
	return err
}

// CloseWrite ends the stream to the peer, which can still write.
func (c *Conn) CloseWrite() error {
	return c.wrapError("close", c.endStream(c.writeDeadline.context()))
}

func (c *Conn) endStream(ctx context.Context) (err error) {
	c.writeMutex.Lock()
	defer c.writeMutex.Unlock()
	if err = ctx.Err(); err == nil && !c.writeClosed {
		err = weft.Send[byte](ctx, c.peer, dataTag, nil)
		c.writeClosed = err == nil
	}
	return err
}

// Close implements [net.Conn]. Data already written is still delivered.
func (c *Conn) Close() error {
	if c.closed.Swap(true) {
		return c.wrapError("close", net.ErrClosed)
	}
	c.readDeadline.close()
	c.writeDeadline.close()
	ctx := context.Background()
	if c.peer.Addr() == nil {
		// In a job, closing a team is a collective, which the peer may join much later.
		go func() {
			_ = cmp.Or(c.endStream(ctx), c.peer.Post(ctx, closedID, nil), c.team.Close(ctx)) // the peer sees any failure
		}()
		return nil
	}
	if err := c.team.Close(ctx); err != nil {
		return &net.OpError{Op: "close", Net: network, Source: c.local, Addr: c.remote, Err: err}
	}
	return nil
}

func (c *Conn) wrapError(op string, err error) error {
	switch {
	case err == nil:
		return nil
	case c.closed.Load() || errors.Is(err, weft.ErrClosed) && !isPeerError(err):
		err = net.ErrClosed
	case errors.Is(err, context.Canceled):
		err = os.ErrDeadlineExceeded
	}
	return &net.OpError{Op: op, Net: network, Source: c.local, Addr: c.remote, Err: err}
}

// LocalAddr implements [net.Conn].
func (c *Conn) LocalAddr() net.Addr { return c.local }

// RemoteAddr implements [net.Conn]. In a job, the address is the rank.
func (c *Conn) RemoteAddr() net.Addr { return c.remote }

// SetDeadline implements [net.Conn].
func (c *Conn) SetDeadline(t time.Time) error {
	return cmp.Or(c.SetReadDeadline(t), c.SetWriteDeadline(t))
}

// SetReadDeadline implements [net.Conn].
func (c *Conn) SetReadDeadline(t time.Time) error { return c.setDeadline(&c.readDeadline, t) }

// SetWriteDeadline implements [net.Conn].
func (c *Conn) SetWriteDeadline(t time.Time) error { return c.setDeadline(&c.writeDeadline, t) }

func (c *Conn) setDeadline(d *deadline, t time.Time) error {
	if !d.set(t) {
		return c.wrapError("set", net.ErrClosed)
	}
	return nil
}
