package wireup

import (
	"context"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/weft/weft/internal/acceptlimit"
	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/internal/transport/tcp"
	"github.com/weft/weft/internal/wire"
)

// A client-server connection always begins over TCP. After the hello, the ends exchange a peerInfo.
// A client on the server's host then opens a shm link, which a token binds to the TLS session.
// Last, the client sends the transport that it selected, as an index into the server's list.

// Service is a listener for clients.
type Service struct {
	net.Listener
	cancel context.CancelFunc
	done   chan struct{}
}

// Close returns once no more clients will be delivered.
func (s *Service) Close() error {
	s.cancel()
	<-s.done
	return nil
}

// Listen passes each client that connects to address to deliver. It declines clients while hasCapacity returns false.
func (c *Connector) Listen(address string, hasCapacity func() bool, deliver func(ExternalPeer)) (*Service, error) {
	if err := c.operations.Begin(); err != nil {
		return nil, err
	}
	defer c.operations.End()
	if err := c.initExternalPeers(); err != nil {
		return nil, err
	}
	l, err := tcp.Listen(address)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancel(c.closing)
	service := &Service{l, cancel, make(chan struct{})}
	c.operations.Go(func() {
		defer close(service.done)
		acceptlimit.Serve(ctx, l, func(conn net.Conn, onAuthenticated func()) {
			_ = conn.SetDeadline(time.Now().Add(c.config.KeepAlive)) // on a closed connection, all else fails too
			r := c.readRequest(conn, c.external.tcp, c.config.Secret, onAuthenticated)
			switch {
			case r == nil:
			case r.hello.Purpose == wire.ForPath:
				c.handlePathRequest(r)
			case r.hello.Purpose != wire.ForTeam || !hasCapacity():
				r.respond(wire.Declined)
			case r.respond(wire.ForTeam):
				if client, err := c.runServerHandshake(r.Session.(*tcp.Session), getAddrPort(l.Addr())); err == nil {
					deliver(client)
				}
			}
		})
	})
	return service, nil
}

func (c *Connector) runServerHandshake(session *tcp.Session, listener netip.AddrPort) (client ExternalPeer, err error) {
	token, err := deriveToken(session, "token")
	if err != nil {
		return client, err
	}
	takeSHMLink := c.external.registerToken(token)
	defer func() {
		if unused := takeSHMLink(); unused != nil {
			_ = unused.Close() // it carried no frame
		}
	}()
	peer, err := c.exchangePeerInfo(session, listener)
	if err != nil {
		return client, err
	}
	var selected [1]byte
	if _, err := io.ReadFull(session, selected[:]); err != nil {
		return client, err
	}
	var link transport.Link
	switch index := int(selected[0]); {
	case index >= len(c.local.transports):
		return client, transport.ErrDeclined
	case c.local.transports[index] == SHM:
		link = takeSHMLink()
		if link == nil {
			err = errors.New("the client selected shm but opened no shm link")
		}
	default:
		request := linkRequest{transportName: c.local.transports[index], peerName: session.RemoteAddr().String(), isExternal: true}
		link, err = c.openNetworkLink(session, request)
	}
	if err != nil {
		return client, err
	}
	return c.addExternalPeer(peer, link, session), nil
}

// DialService connects to a server that has called Listen on address.
func (c *Connector) DialService(ctx context.Context, address string) (server ExternalPeer, err error) {
	if err := c.operations.Begin(); err != nil {
		return server, err
	}
	defer c.operations.End()
	if err := c.initExternalPeers(); err != nil {
		return server, err
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(c.closing, cancel)()
	r := route{transport: c.external.tcp, addresses: []string{address}, secret: c.config.Secret, timeout: c.getDialTimeout()}
	err = c.dialAndHandshake(ctx, r, wire.ForTeam, 0, func(session transport.Session) (err error) {
		server, err = c.runClientHandshake(ctx, session.(*tcp.Session), r)
		return err
	})
	if errors.Is(err, transport.ErrDeclined) {
		err = errors.New("the peer declined the connection: it is not a Listener, or too many connections are waiting for its Accept")
	}
	return server, c.annotateDescriptorError(err)
}

// getDialTimeout returns the timeout of the client's handshake.
func (c *Connector) getDialTimeout() time.Duration {
	return max(c.config.StallTimeout, c.config.KeepAlive)
}

func (c *Connector) runClientHandshake(ctx context.Context, session *tcp.Session, r route) (server ExternalPeer, err error) {
	peer, err := c.exchangePeerInfo(session, netip.AddrPort{})
	if err != nil {
		return server, err
	}
	var link transport.Link
	index, err := c.local.selectNetworkTransport(peer.addressRecord)
	if c.local.sharesMemoryWith(peer.addressRecord) {
		var shmErr error
		link, shmErr = c.dialServerSHM(ctx, session, peer)
		switch {
		case shmErr == nil:
			index, err = slices.Index(peer.transports, SHM), nil
		case err != nil: // there is no network transport to fall back to
			err = shmErr
		case ctx.Err() == nil:
			c.logLinkFailure(SHM, session.RemoteAddr().String(), shmErr)
		}
	}
	if err == nil {
		_, err = session.Write([]byte{byte(index)})
	}
	switch {
	case err == nil && link == nil:
		link, err = c.openNetworkLink(session, c.newClientRequest(r, peer.addressRecord, index, session))
	case err != nil && link != nil:
		err = errors.Join(err, link.Close())
	}
	if err != nil {
		return server, err
	}
	return c.addExternalPeer(peer, link, session), nil
}

// newClientRequest returns the request for the transport server.transports[index]. r is the route of session.
func (c *Connector) newClientRequest(r route, server addressRecord, index int, session *tcp.Session) linkRequest {
	r.serverName, _, _ = net.SplitHostPort(r.addresses[0])
	r.addresses, r.incarnation = nil, server.incarnation
	// A server cannot make its client connect beyond the client's own subnets, or around a proxy.
	var reachable []netip.AddrPort
	if slices.Contains(server.tcpAddresses, getAddrPort(session.RemoteAddr())) {
		reachable = slices.DeleteFunc(c.local.listCandidateAddresses(server, c.localPrefixes), func(a netip.AddrPort) bool {
			isOnSubnet := slices.ContainsFunc(c.localPrefixes(), func(p netip.Prefix) bool { return p.Contains(a.Addr()) })
			return !isOnSubnet || a.Port() != getAddrPort(session.RemoteAddr()).Port()
		})
	}
	return linkRequest{
		transportName: server.transports[index], peerName: session.RemoteAddr().String(), isDialer: true, isExternal: true,
		route: r, plan: c.planPathsTo(server, reachable),
	}
}

func (c *Connector) dialServerSHM(ctx context.Context, session *tcp.Session, peer peerInfo) (link transport.Link, err error) {
	token, err := deriveToken(session, "token")
	if err != nil {
		return nil, err
	}
	r := c.newSHMRoute(peer.addressRecord, peer.shmSecret)
	r.timeout = c.getDialTimeout()
	err = c.dialAndHandshake(ctx, r, wire.ForTeam, token, func(shmSession transport.Session) (err error) {
		link, err = shmSession.Open()
		return err
	})
	return link, err
}

// deriveToken returns a value that only the two ends of session know.
func deriveToken(session *tcp.Session, label string) (uint64, error) {
	material, err := session.ExportKeyMaterial(label)
	if err != nil {
		return 0, err
	}
	return binary.LittleEndian.Uint64(material), nil
}
