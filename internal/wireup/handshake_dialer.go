package wireup

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"sync"
	"syscall"
	"time"

	"github.com/weft/weft/internal/acceptlimit"
	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/internal/transport/tcp"
	"github.com/weft/weft/internal/wire"
)

const (
	// attemptDelay is the interval at which the number of addresses being tried doubles, as in Happy Eyeballs.
	attemptDelay = 100 * time.Millisecond
	// maxAttemptsPerAddress bounds the reconnections to a listener that drops the connection.
	maxAttemptsPerAddress = 5
)

// route holds what is needed to connect to one endpoint.
type route struct {
	transport transport.Transport
	// addresses are in the order to try them. Any may be unreachable, or belong to another endpoint.
	addresses []string
	secret    []byte
	// incarnation is zero to accept any endpoint.
	incarnation uint64
	// timeout bounds the handshake. It is zero for a rank of the job, which is alive even while it is stopped.
	timeout time.Duration
	// commit, if not nil, is transport.PendingDial.Commit.
	commit func() bool

	// The rest is for TCP. sources, unless it is empty, has the local address for each of addresses, or the zero value for any.
	sources []netip.Addr
	// serverName and connectTimeout are those of a tcp.Target.
	serverName     string
	connectTimeout time.Duration
	// onConnected, if not nil, is called when a host has accepted a connection.
	onConnected func()
}

func (r *route) addPath(path tcpPath) {
	r.addresses, r.sources = append(r.addresses, path.remote.String()), append(r.sources, path.local.Addr())
}

// connect opens a connection to addresses[index].
func (r *route) connect(ctx context.Context, index int) (net.Conn, error) {
	if len(r.sources) == 0 {
		return r.transport.Connect(ctx, r.addresses[index])
	}
	target := tcp.Target{Address: r.addresses[index], Source: r.sources[index], ServerName: r.serverName, Timeout: r.connectTimeout}
	conn, err := r.transport.(*tcp.Transport).ConnectTo(ctx, target)
	if err == nil && r.onConnected != nil {
		r.onConnected()
	}
	return conn, err
}

func (c *Connector) newSHMRoute(peer addressRecord, secret []byte) route {
	return route{transport: c.shm, addresses: []string{peer.shmAddress}, secret: secret, incarnation: peer.incarnation}
}

// handshake is the state of one call of dialAndHandshake.
type handshake struct {
	route
	hello      wire.Hello
	useSession func(transport.Session) error

	// mu serializes the hello exchanges, because several addresses may reach the same endpoint.
	mu sync.Mutex
	// completed is set, with result, once the expected endpoint has responded.
	completed bool
	result    error
}

// dialAndHandshake connects over r, and calls useSession once the listener has accepted purpose.
func (c *Connector) dialAndHandshake(
	ctx context.Context, r route, purpose wire.Purpose, key uint64, useSession func(transport.Session) error,
) error {
	hello := wire.Hello{Version: wire.Version, Rank: uint64(c.job.Rank()), Incarnation: r.incarnation, Purpose: purpose, Key: key}
	h := &handshake{route: r, hello: hello, useSession: useSession}
	err := h.raceAddresses(ctx)
	if h.completed {
		err = h.result
	}
	if err != nil && ctx.Err() != nil {
		return ctx.Err()
	}
	if errors.Is(err, os.ErrDeadlineExceeded) {
		return fmt.Errorf("the peer accepted the connection but did not complete the handshake within %v: %w", r.timeout, err)
	}
	return err
}

// raceAddresses tries the addresses until the handshake completes. Otherwise it returns the error of each.
func (h *handshake) raceAddresses(ctx context.Context) (failures error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	results := make(chan error)
	var started, finished int
	startAttempts := func(count int) {
		for end := min(started+count, len(h.addresses)); started < end && ctx.Err() == nil; started++ {
			index := started
			go func() { results <- h.tryAddress(ctx, index) }()
		}
	}
	startAttempts(1)
	for finished < started {
		var delayElapsed <-chan time.Time
		if started < len(h.addresses) {
			delayElapsed = time.After(attemptDelay)
		}
		select {
		case <-delayElapsed:
			startAttempts(started)
		case err := <-results:
			finished++
			if err == nil {
				cancel()
			} else if failures == nil {
				failures = err
			} else {
				failures = fmt.Errorf("%w; %w", failures, err)
			}
			startAttempts(1)
		}
	}
	return cmp.Or(failures, ctx.Err())
}

// tryAddress returns nil if the handshake has completed. It reconnects after a dropped connection,
// because a listener drops a dialer that is slow to authenticate, as a stopped process is.
func (h *handshake) tryAddress(ctx context.Context, index int) (err error) {
	for range maxAttemptsPerAddress {
		err = h.connectOnce(ctx, index)
		if !isConnectionDropped(err) {
			break
		}
	}
	return err
}

func isConnectionDropped(err error) bool {
	return errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) ||
		errors.Is(err, syscall.ECONNRESET) || errors.Is(err, syscall.EPIPE)
}

func (h *handshake) connectOnce(ctx context.Context, index int) error {
	conn, err := h.connect(ctx, index)
	if err != nil {
		return err
	}
	// A link holds its own duplicate of the descriptor.
	defer acceptlimit.CloseWith(ctx, conn)()
	if h.timeout > 0 {
		_ = conn.SetDeadline(time.Now().Add(h.timeout)) // on a closed connection, all else fails too
	}
	var session transport.Session
	err = checkDescriptorReserve(conn)
	if err == nil {
		session, err = h.transport.Authenticate(conn, h.secret, true)
	}
	if err == nil {
		err = h.exchangeHello(session)
	}
	if err != nil {
		return fmt.Errorf("%s: %w", h.addresses[index], err)
	}
	return nil
}

// exchangeHello completes the handshake, or returns why another attempt is needed.
func (h *handshake) exchangeHello(session transport.Session) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.completed {
		return nil
	}
	if h.commit != nil && !h.commit() {
		h.completed, h.result = true, transport.ErrDeclined
		return nil
	}
	// If the listener has closed the connection, the read fails too, and may give the cause.
	_, _ = session.Write(h.hello.Append(nil))
	response, err := readHello(session)
	switch {
	case err != nil:
		return err
	case response.Version != h.hello.Version:
		err = fmt.Errorf("the peer has wire version %d and this endpoint has %d: build both with one version of weft",
			response.Version, h.hello.Version)
	case h.incarnation != 0 && response.Incarnation != h.incarnation:
		return errors.New("another endpoint listens at this address")
	case response.Purpose == wire.OutOfDescriptors:
		err = descriptorLimitError{"the peer", response.Key}
	case response.Purpose != h.hello.Purpose:
		err = transport.ErrDeclined
	default:
		err = h.useSession(session)
		if isConnectionDropped(err) {
			return err
		}
	}
	h.completed = true
	h.result = err
	return nil
}

func readHello(r io.Reader) (wire.Hello, error) {
	var b [wire.HelloSize]byte
	_, err := io.ReadFull(r, b[:])
	return wire.ParseHello(&b), err
}
