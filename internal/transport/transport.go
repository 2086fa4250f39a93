package transport

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// ErrDeclined means that the listener rejected the request, for example because its own simultaneous dial takes precedence.
var ErrDeclined = errors.New("the peer declined the connection")

// PendingDial is the engine's side of a dial to a rank, which may be dialing this one too.
type PendingDial interface {
	// Commit must precede the hello. If it returns false, the peer's own dial has been admitted, and this one must end.
	Commit() bool
	// RequestReverseDial asks the peer, by way of other ranks, to dial this one. The request may be lost.
	RequestReverseDial()
}

// Transport opens links of one kind. Its methods block, so the engine does not call them.
type Transport interface {
	// Listen opens a listener that only this host can reach.
	Listen() (net.Listener, error)
	// Connect opens a connection to the address of another rank's listener.
	Connect(ctx context.Context, address string) (net.Conn, error)
	// Authenticate verifies that both ends of conn hold secret. The caller always closes conn.
	Authenticate(conn net.Conn, secret []byte, isDialer bool) (Session, error)
}

// Session is an authenticated connection on which the two ends exchange the handshake before they open a link.
type Session interface {
	io.ReadWriter
	// Open opens the link. Both ends call it, each having read all that the other wrote.
	Open() (Link, error)
}

// ErrUnusable is wrapped by the error of an Open that both ends know to have failed. Both errors give the cause.
var ErrUnusable = errors.New("unusable")

// NotPresentError means that the host lacks the hardware or the kernel for a transport, which is not a fault.
type NotPresentError struct{ Cause error }

func (e NotPresentError) Error() string { return e.Cause.Error() }
func (e NotPresentError) Unwrap() error { return e.Cause }

// Provider is a transport that is set up over an authenticated TCP session, such as RDMA.
// Under "auto" it is preferred over TCP, and shared memory over it. One value serves one endpoint.
type Provider interface {
	// Name returns the transport's name, as users select it.
	Name() string
	// Start initializes the provider, or returns why it cannot work on this host. If it
	// succeeds, Close is called after every link has been closed.
	Start() error
	// NICs returns the NICs that Start has selected, best first for this rank: at least one, and at most MaxNICs.
	NICs() []NIC
	// Open opens a link over one NIC at each end. Both ends call it, and may read and write s in any order.
	// s.Open then returns a TCP link that fails when the peer exits or its host
	// stops responding; nothing else of s outlives the call.
	//
	// If the ends agree that the transport does not work between them, both return
	// ErrUnusable, each having read all that the other wrote and neither having
	// called s.Open. Under "auto" they then use TCP.
	Open(s Session, options OpenOptions) (Link, error)
	Close() error
}

// MaxNICs is the most NICs that a Provider lists.
const MaxNICs = 32

// NIC is a network port of a Provider. If either end has several, package multipath bonds a link for each.
type NIC struct {
	Name string
	// Interface is the Capabilities.Interface of the links on this NIC, or nil if they have none.
	Interface Interface
}

// OpenOptions are one end's arguments for Provider.Open.
type OpenOptions struct {
	IsDialer bool
	// NICs has the indexes, in Provider.NICs, of those that this end may use, best first. If it is empty, all may be
	// used. The provider takes the best pair that works, and sets Capabilities.NIC. Two ends may have several links at once.
	NICs []int
	// KeepAlive is the longest outage of the fabric that the link should survive, by retransmitting. Zero selects the default.
	KeepAlive time.Duration
}

// FileSession is a Session that can also pass memory, as a file to be mapped.
type FileSession interface {
	SendFile(*os.File) error
	ReceiveFile() (*os.File, error)
}

// Detach returns a duplicate of conn's non-blocking descriptor, which Go's network poller does not watch.
func Detach(conn syscall.Conn) (fd int, err error) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return -1, err
	}
	controlErr := raw.Control(func(original uintptr) {
		fd, err = unix.FcntlInt(original, unix.F_DUPFD_CLOEXEC, 0)
	})
	if err := errors.Join(controlErr, err); err != nil {
		return -1, fmt.Errorf("duplicating a descriptor: %w", err)
	}
	return fd, nil
}
