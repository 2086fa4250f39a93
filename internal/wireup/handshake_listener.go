package wireup

import (
	"errors"
	"log/slog"
	"net"
	"os"

	"github.com/weft/weft/internal/acceptlimit"
	"github.com/weft/weft/internal/device"
	"github.com/weft/weft/internal/memory"
	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/internal/transport/tcp"
	"github.com/weft/weft/internal/wire"
)

// LinkAcceptor receives the links that peers open.
type LinkAcceptor interface {
	// AdmitPeer reports whether rank may open a link. If so, a call of AttachLink follows.
	AdmitPeer(rank int) bool
	// AttachLink takes ownership of link, which is nil if opening it failed.
	AttachLink(rank int, link transport.Link)
	// Log queues a record for the user's logger, and does not block.
	Log(level slog.Level, message string, args ...any)
}

// Serve accepts connections until Close. It passes links to acceptor, and serves the memory files of segments.
func (c *Connector) Serve(acceptor LinkAcceptor, segments *memory.Table) {
	c.acceptor = acceptor
	c.segments = segments
	c.logDisabledTransports()
	for _, l := range c.listeners {
		c.operations.Go(func() {
			acceptlimit.Serve(c.closing, l, func(conn net.Conn, onAuthenticated func()) {
				if r := c.readRequest(conn, l.transport, c.secret, onAuthenticated); r != nil {
					c.handleRankRequest(r)
				}
			})
		})
	}
}

// request is a handshake at the listener. The dialer sees an I/O error here as a dropped connection.
type request struct {
	transport.Session
	hello wire.Hello
	// response is complete but for its purpose.
	response wire.Hello
}

// respond sends the response, and reports whether the write succeeded.
func (r *request) respond(purpose wire.Purpose) bool {
	r.response.Purpose = purpose
	_, err := r.Write(r.response.Append(nil))
	return err == nil
}

// readRequest authenticates a dialer and reads its hello. It returns nil if that fails, or if it has rejected the request.
func (c *Connector) readRequest(conn net.Conn, t transport.Transport, secret []byte, onAuthenticated func()) *request {
	session, err := t.Authenticate(conn, secret, false)
	if err != nil {
		return nil
	}
	onAuthenticated()
	response := wire.Hello{Version: wire.Version, Rank: uint64(c.job.Rank()), Incarnation: c.local.incarnation}
	r := &request{Session: session, response: response}
	r.hello, err = readHello(session)
	switch {
	case err != nil:
	case r.hello.Version != wire.Version || r.hello.Incarnation != 0 && r.hello.Incarnation != c.local.incarnation:
		r.respond(wire.Declined)
	case checkDescriptorReserve(conn) != nil:
		r.response.Key = getDescriptorLimit()
		r.respond(wire.OutOfDescriptors)
	default:
		return r
	}
	return nil
}

func (c *Connector) handleRankRequest(r *request) {
	if r.hello.Purpose == wire.ForPath {
		c.handlePathRequest(r)
		return
	}
	if r.hello.Purpose != wire.ForLink {
		c.handleMemoryRequest(r)
		return
	}
	valid := r.hello.Incarnation != 0 && r.hello.Rank < wire.JobRankLimit && r.hello.Key < uint64(len(c.local.transports))
	rank := int(r.hello.Rank)
	if !valid || !c.acceptor.AdmitPeer(rank) {
		r.respond(wire.Declined)
		return
	}
	c.acceptor.AttachLink(rank, c.acceptLink(r, rank, c.local.transports[r.hello.Key]))
}

// acceptLink opens a link of the named transport to an admitted rank. It returns nil if that fails.
func (c *Connector) acceptLink(r *request, rank int, name string) transport.Link {
	if !r.respond(wire.ForLink) {
		return nil
	}
	session, isTCP := r.Session.(*tcp.Session)
	if !isTCP {
		link, err := r.Open()
		if errors.Is(err, transport.ErrUnusable) {
			c.recordSHMFailure(rank, err)
		}
		return link
	}
	request := linkRequest{transportName: name, peerName: formatRank(rank), route: route{transport: c.tcp, secret: c.secret}}
	link, err := c.openNetworkLink(session, request)
	if errors.Is(err, transport.ErrUnusable) {
		c.providerFailures.Store(rank, err) // the dialer reports the error too, and may exit before this rank dials it
	}
	// A rank that can map this one's segments dials TCP on the loopback interface.
	if session.IsLoopback() && c.SharesMemory() {
		return markMappable(link)
	}
	return link
}

// handleMemoryRequest sends the memory file of a segment. It declines any other request.
func (c *Connector) handleMemoryRequest(r *request) {
	session, passesFiles := r.Session.(transport.FileSession)
	var file *os.File
	if r.hello.Purpose == wire.ForMemory && passesFiles {
		file = device.NewLease(c.segments, r.hello.Key)
		if file != nil {
			defer file.Close() //nolint:errcheck // nothing was written to it
		} else {
			file = c.segments.File(r.hello.Key)
		}
	}
	if file == nil {
		r.respond(wire.Declined)
	} else if r.respond(wire.ForMemory) {
		_ = session.SendFile(file)
	}
}
