package rpc

import (
	"context"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weft/weft"
)

// The delay between attempts to reconnect doubles from minBackoff to maxBackoff, and varies at random by a fifth.
const (
	minBackoff = 10 * time.Millisecond
	maxBackoff = time.Second
	// helloTimeout is how long a listener may take to accept the client.
	helloTimeout = 30 * time.Second
)

// A Client makes calls to one server. Any number of goroutines may use it at once.
type Client struct {
	config   clientConfig
	endpoint *weft.Endpoint
	// address is empty in a job, where there is no reconnection.
	address string
	// conn is the connection for new calls, or nil.
	conn atomic.Pointer[clientConn]
	// closed ends when Close is called, and stopped when it no longer waits.
	closed, stopped  context.Context
	markClosed, stop context.CancelFunc
	// goroutines counts those that dial or watch a connection.
	goroutines sync.WaitGroup

	mu sync.Mutex
	// attempt is the latest attempt to connect, or nil after one that succeeded.
	attempt *dialAttempt
}

// dialAttempt is shared by all the calls that wait for it. Its other fields are set before done is closed.
type dialAttempt struct {
	done    chan struct{}
	err     *Error
	backoff time.Duration
	retryAt time.Time
}

func newClient(e *weft.Endpoint, address string, config clientConfig) *Client {
	c := &Client{config: config, endpoint: e, address: address}
	c.closed, c.markClosed = context.WithCancel(context.Background())
	c.stopped, c.stop = context.WithCancel(context.Background())
	return c
}

// Dial connects to a server at a TCP address, as [weft.Endpoint.Dial] does. The caller must close the client.
//
// If the connection ends, the calls in progress fail with Unavailable, and the next call dials again. After a failed attempt,
// calls fail at once for a delay that grows from 10 ms to 1 s, unless they have [CallOptions.WaitForReady].
// A call is sent a second time only if a server that was shutting down has certainly not run it.
func Dial(ctx context.Context, e *weft.Endpoint, address string, opts ...ClientOption) (*Client, error) {
	c, err := NewClient(e, address, opts...)
	if err != nil {
		return nil, err
	}
	if err := c.connect(ctx); err != nil {
		return nil, err
	}
	return c, nil
}

// NewClient is [Dial], but leaves the connecting to the first call, so the server need not be running yet.
func NewClient(e *weft.Endpoint, address string, opts ...ClientOption) (*Client, error) {
	config, err := loadClientConfig(opts)
	if err != nil {
		return nil, err
	}
	if e == nil || address == "" {
		return nil, Errorf(InvalidArgument, "the endpoint is nil, or the address is empty")
	}
	return newClient(e, address, config), nil
}

func (c *Client) connect(ctx context.Context) *Error {
	team, err := c.endpoint.Dial(ctx, c.address)
	if err != nil {
		return convertTransportError(ctx, c.endpoint, err)
	}
	conn := newClientConn(c, team, 0)
	team.Handle(toClient, func(m *weft.Message) { conn.onFrame(m.Header, m.Payload) })
	c.goroutines.Go(func() {
		conn.watch()
		c.conn.CompareAndSwap(conn, nil)
		_ = team.Close(c.stopped) // no call depends on the connection any more
	})
	timer := time.NewTimer(helloTimeout)
	defer timer.Stop()
	select {
	case <-conn.ready:
		c.conn.Store(conn)
		return nil
	case <-conn.retired:
	case <-ctx.Done():
		conn.fail(convertError(ctx.Err()))
	case <-timer.C:
		conn.fail(newError(Unavailable, "the listener at %s has not answered for %v: is it given to Server.Serve?", c.address,
			helloTimeout))
	}
	return conn.getRetirementCause()
}

var errClientClosed = newError(Canceled, "the client is %w", weft.ErrClosed)

// getConn returns a connection that takes calls, unless it has just been retired.
func (c *Client) getConn(ctx context.Context, waitForReady bool) (*clientConn, *Error) {
	for {
		conn := c.conn.Load()
		if conn != nil && (c.address == "" || !conn.isRetired.Load()) {
			return conn, nil
		}
		if err := checkMayWait(c.endpoint); err != nil {
			return nil, err
		}
		attempt := c.getAttempt()
		if attempt == nil {
			return nil, errClientClosed
		}
		select {
		case <-attempt.done:
		case <-ctx.Done():
			return nil, convertError(ctx.Err())
		}
		switch {
		case attempt.err == nil:
		case c.closed.Err() != nil:
			return nil, errClientClosed
		case !waitForReady:
			return nil, attempt.err
		default:
			if err := c.waitForRetry(ctx, attempt); err != nil {
				return nil, err
			}
		}
	}
}

func (c *Client) waitForRetry(ctx context.Context, failed *dialAttempt) *Error {
	timer := time.NewTimer(time.Until(failed.retryAt))
	defer timer.Stop()
	select {
	case <-timer.C:
	case <-c.closed.Done():
	case <-ctx.Done():
		return newError(GetCode(ctx.Err()), "%w, with no connection: %s", ctx.Err(), failed.err.Message)
	}
	return nil
}

// getAttempt returns an attempt that is in progress or whose back-off is, or else
// starts one. It returns nil if the client is closed.
func (c *Client) getAttempt() *dialAttempt {
	c.mu.Lock()
	defer c.mu.Unlock()
	previous, conn := c.attempt, c.conn.Load()
	attempt := &dialAttempt{done: make(chan struct{}), backoff: minBackoff}
	switch {
	case c.closed.Err() != nil:
		return nil
	case conn != nil && !conn.isRetired.Load():
		close(attempt.done)
		return attempt
	case previous == nil:
	case previous.err == nil || time.Now().Before(previous.retryAt):
		return previous
	default:
		attempt.backoff = min(2*previous.backoff, maxBackoff)
	}
	c.attempt = attempt
	c.goroutines.Go(func() { c.runAttempt(attempt) })
	return attempt
}

func (c *Client) runAttempt(attempt *dialAttempt) {
	err := c.connect(c.closed)
	c.mu.Lock()
	defer c.mu.Unlock()
	attempt.err, attempt.retryAt = err, time.Now().Add(attempt.backoff*4/5+rand.N(attempt.backoff*2/5))
	if err == nil {
		c.attempt = nil
	}
	close(attempt.done)
}

// Close fails the calls in progress and all later ones with Canceled, and closes the connection. If ctx
// ends before a stopped or slow server has acknowledged that, it returns the context's error; the client is still closed.
func (c *Client) Close(ctx context.Context) error {
	if err := checkMayWait(c.endpoint); err != nil {
		return err
	}
	c.mu.Lock()
	c.markClosed()
	c.mu.Unlock()
	defer c.stop()
	defer context.AfterFunc(ctx, c.stop)()
	c.goroutines.Wait()
	if c.stopped.Err() != nil {
		return ctx.Err()
	}
	return nil
}
