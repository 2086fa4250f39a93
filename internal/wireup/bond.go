package wireup

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/internal/transport/multipath"
	"github.com/weft/weft/internal/transport/tcp"
	"github.com/weft/weft/internal/wire"
)

// A link between hosts is the first member of a multipath.Link, unless it is a provider's and each end has one NIC.
// A further member is authenticated as the first was, and names its link by a token derived from the first's TLS session.

const (
	maxConnectionsPerPath = 8
	// memberConnectTimeout ends a dial on a path that is down, so that the next finds it soon after it has returned.
	memberConnectTimeout = 2500 * time.Millisecond
)

// bondGroup creates an endpoint's multipath.Group on first use.
type bondGroup struct {
	mu    sync.Mutex
	group *multipath.Group
}

func (b *bondGroup) getGroup() (_ *multipath.Group, err error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.group == nil {
		b.group, err = multipath.NewGroup()
	}
	return b.group, err
}

func (b *bondGroup) findLink(token uint64) *multipath.Link {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.group == nil {
		return nil
	}
	return b.group.Find(token)
}

func (b *bondGroup) close() error {
	if b.group == nil {
		return nil
	}
	return b.group.Close()
}

// linkRequest is what one end knows about a link that it opens on a TCP session.
type linkRequest struct {
	transportName, peerName string
	isDialer, isExternal    bool
	// route has no addresses. A server has none for its client.
	route route
	// plan is set at the dialer.
	plan *pathPlan
}

// bond is one end of a link, with all that it takes to open further members.
type bond struct {
	linkRequest
	connector *Connector
	// provider is nil for TCP.
	provider transport.Provider
	// paths are those of TCP, which also carry a provider's handshakes.
	paths     []tcpPath
	peerToken uint64
}

// openNetworkLink opens a link on session. Under Auto, a provider that is unusable falls back to TCP.
func (c *Connector) openNetworkLink(session *tcp.Session, request linkRequest) (transport.Link, error) {
	b := &bond{linkRequest: request, connector: c}
	if i := slices.IndexFunc(c.providers, func(p transport.Provider) bool { return p.Name() == request.transportName }); i >= 0 {
		b.provider = c.providers[i]
	}
	setup, peerNICCount, err := b.exchangeSetup(session)
	if err != nil {
		return nil, err
	}
	if b.provider != nil {
		link, err := b.provider.Open(session, transport.OpenOptions{IsDialer: b.isDialer, KeepAlive: c.config.KeepAlive})
		pathCount := max(len(b.provider.NICs()), peerNICCount)
		switch {
		case err == nil && pathCount > 1:
			return b.bondLink(session, link, multipath.Options{
				PathCount: pathCount, FirstPath: link.Capabilities().NIC, NICCount: len(b.provider.NICs()), MaxConnections: 1,
			})
		case !errors.Is(err, transport.ErrUnusable):
			return link, err
		}
		c.logLinkFailure(b.transportName, b.peerName, err)
		if c.config.Transport != Auto {
			return nil, err
		}
		b.provider = nil
	}
	link, err := session.Open()
	if err != nil || setup.paths[0].remote.Addr().IsLoopback() {
		return link, err
	}
	return b.bondLink(session, link, multipath.Options{
		PathCount: len(b.paths), FirstPath: setup.firstPath, MaxConnections: maxConnectionsPerPath,
		IsEncrypted: link.Capabilities().Transport == TLS,
	})
}

// exchangeSetup sets b.paths. The listener responds to a linkSetup only for a provider, with its count of NICs.
func (b *bond) exchangeSetup(session *tcp.Session) (setup linkSetup, peerNICCount int, err error) {
	var nicCount [1]byte
	if b.provider != nil {
		nicCount[0] = byte(len(b.provider.NICs()))
	}
	if b.isDialer {
		setup = linkSetup{incarnation: b.connector.local.incarnation, nicCount: int(nicCount[0])}
		setup.paths, setup.firstPath = b.plan.locate(session)
		b.paths = setup.paths
		_, err = session.Write(setup.encode())
		if err == nil && b.provider != nil {
			_, err = io.ReadFull(session, nicCount[:])
		}
		return setup, min(int(nicCount[0]), transport.MaxNICs), err
	}
	setup, err = readLinkSetup(session)
	if err == nil && b.provider != nil {
		_, err = session.Write(nicCount[:])
	}
	b.route.incarnation = setup.incarnation
	for _, p := range setup.paths {
		b.paths = append(b.paths, tcpPath{local: p.remote, remote: p.local})
	}
	return setup, setup.nicCount, err
}

// bondLink completes options, and returns a link that owns first.
func (b *bond) bondLink(session *tcp.Session, first transport.Link, options multipath.Options) (transport.Link, error) {
	c := b.connector
	token, err := deriveToken(session, "path")
	var group *multipath.Group
	if err == nil {
		group, err = c.bonds.getGroup()
	}
	if err != nil {
		return nil, errors.Join(err, first.Close())
	}
	// The ends have different tokens, since they may be one endpoint.
	if b.isDialer {
		token ^= 1
	}
	b.peerToken = token ^ 1
	options.IsDialer, options.KeepAlive, options.OnPathDown = b.isDialer, c.config.KeepAlive, b.logPathDown
	options.Accept = func(s transport.Session, path int) (transport.Link, error) { return b.openMember(s, path, false) }
	if b.isDialer || !b.isExternal {
		options.Dial = b.dialMember
	}
	options.NeedsStandby = b.isDialer && b.isExternal && options.PathCount > 1
	if b.provider != nil {
		for _, n := range b.provider.NICs() {
			if n.Interface != nil {
				options.Interfaces = append(options.Interfaces, n.Interface)
			}
		}
	}
	return group.Bond(first, token, options).AsLink(), nil
}

func (b *bond) logPathDown(path int, cause error) {
	var name string
	if b.provider == nil {
		name = fmt.Sprint(b.paths[path].local.Addr(), " to ", b.paths[path].remote.Addr())
	} else {
		nics := b.provider.NICs()
		name = nics[path%len(nics)].Name
	}
	b.connector.acceptor.Log(slog.LevelWarn, "path down", "peer", b.peerName, "path", name, "cause", cause)
}

// dialMember implements multipath.Options.Dial.
func (b *bond) dialMember(ctx context.Context, path int, memberID uint64, onConnected func()) (link transport.Link, err error) {
	r := b.route
	r.connectTimeout, r.onConnected = memberConnectTimeout, onConnected
	start := path % len(b.paths)
	paths := b.paths[start : start+1]
	if b.provider != nil {
		paths = slices.Concat(b.paths[start:], b.paths[:start])
	}
	for _, p := range paths {
		if p.remote.Port() != 0 {
			r.addPath(p)
		}
	}
	if len(r.addresses) == 0 {
		return nil, errors.New("the peer has no listener on the path")
	}
	err = b.connector.dialAndHandshake(ctx, r, wire.ForPath, b.peerToken, func(session transport.Session) error {
		_, err := session.Write(binary.LittleEndian.AppendUint64([]byte{byte(path)}, memberID))
		if err == nil {
			link, err = b.openMember(session, path, true)
		}
		return err
	})
	if err != nil && link != nil {
		return nil, errors.Join(err, link.Close())
	}
	return link, err
}

// openMember opens a further member. Of a provider's NICs, the dialer uses that of the path, and the listener prefers it.
func (b *bond) openMember(session transport.Session, path int, isDialer bool) (transport.Link, error) {
	if b.provider == nil {
		return session.Open()
	}
	options := transport.OpenOptions{IsDialer: isDialer, KeepAlive: b.connector.config.KeepAlive}
	count := len(b.provider.NICs())
	for i := range count {
		options.NICs = append(options.NICs, (path+i)%count)
	}
	if isDialer {
		options.NICs = options.NICs[:1]
	}
	return b.provider.Open(session, options)
}

// handlePathRequest adds a member to the link that the request's token names. After the response, the dialer sends:
//
//	0      1           9
//	| path | member id |
func (c *Connector) handlePathRequest(r *request) {
	link := c.bonds.findLink(r.hello.Key)
	if _, isTCP := r.Session.(*tcp.Session); !isTCP || link == nil || !link.CanAccept() {
		r.respond(wire.Declined)
		return
	}
	var fields [9]byte
	if !r.respond(wire.ForPath) {
		return
	}
	if _, err := io.ReadFull(r, fields[:]); err == nil {
		link.Accept(r.Session, int(fields[0]), binary.LittleEndian.Uint64(fields[1:]))
	}
}
