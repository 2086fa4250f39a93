package wireup

import (
	"crypto/tls"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/weft/weft/internal/acceptlimit"
	"github.com/weft/weft/internal/bootstrap"
	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/internal/transport/tcp"
	"github.com/weft/weft/internal/wire"
)

// ExternalPeer is a client or server outside the job, connected by Listen or DialService.
type ExternalPeer struct {
	Link transport.Link
	// Index serves as its job rank until RemoveExternalPeer. It is above the job's ranks, and never reused.
	Index         int
	Local, Remote net.Addr
	TLS           tls.ConnectionState
}

// externalPeers is the state of a Connector's client-server connections.
type externalPeers struct {
	tcp *tcp.Transport
	// pendingLinks has, by token, the channel for the shm link of each handshake in progress.
	pendingLinks sync.Map
	// byIndex has the peerInfo of each connected peer. addedCount includes those that have been removed.
	byIndex    sync.Map
	addedCount atomic.Int64

	mu          sync.Mutex
	initialized bool
	// External peers on this host get links and memory files from a separate
	// shm listener with its own secret, because they must not have the job's.
	shmAddress string
	shmSecret  []byte
}

// peerInfo is what the two ends of a client-server connection send each other:
//
//	0            32            34
//	| shm secret | record size | address record ...
type peerInfo struct {
	addressRecord
	shmSecret []byte
	// jobSecret is derived from the TLS session, and is not sent.
	jobSecret []byte
}

// initExternalPeers opens the shm listener for external peers on its first successful call.
func (c *Connector) initExternalPeers() error {
	e := &c.external
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.initialized {
		return nil
	}
	e.shmSecret = bootstrap.NewSecret()
	if c.SharesMemory() {
		l, err := c.shm.Listen()
		switch {
		case err == nil:
			e.shmAddress = l.Addr().String()
			c.operations.Go(func() { acceptlimit.Serve(c.closing, l, c.handleExternalSHMConn) })
		case c.config.Transport != Auto || errors.Is(err, syscall.EMFILE):
			return fmt.Errorf("transport shm: %w", err)
		default:
			c.acceptor.Log(slog.LevelWarn, "transport disabled for Listen and Dial", "transport", SHM, "cause", err)
		}
	}
	e.initialized = true
	return nil
}

func (c *Connector) handleExternalSHMConn(conn net.Conn, onAuthenticated func()) {
	_ = conn.SetDeadline(time.Now().Add(c.config.KeepAlive)) // on a closed connection, all else fails too
	r := c.readRequest(conn, c.shm, c.external.shmSecret, onAuthenticated)
	if r == nil {
		return
	}
	if r.hello.Purpose != wire.ForTeam {
		c.handleMemoryRequest(r)
		return
	}
	result := c.external.claimToken(r.hello.Key)
	if result == nil {
		r.respond(wire.Declined)
		return
	}
	defer close(result)
	if !r.respond(wire.ForTeam) {
		return
	}
	link, err := r.Open()
	if err == nil {
		result <- link
	} else if errors.Is(err, transport.ErrUnusable) {
		c.logLinkFailure(SHM, "a client on this host", err)
	}
}

// registerToken lets the holder of token open one shm link. takeLink returns that link, or nil
// if there is none and none is being opened; it also unregisters token, so it must be called.
func (e *externalPeers) registerToken(token uint64) (takeLink func() transport.Link) {
	result := make(chan transport.Link, 1)
	e.pendingLinks.Store(token, result)
	return func() transport.Link {
		if e.claimToken(token) != nil {
			close(result)
		}
		return <-result
	}
}

// claimToken returns the channel of token to its first caller, which must close it. Others get nil.
func (e *externalPeers) claimToken(token uint64) chan transport.Link {
	value, _ := e.pendingLinks.LoadAndDelete(token)
	result, _ := value.(chan transport.Link)
	return result
}

// exchangePeerInfo gives a client on another host the addresses of listener, if that listens on all.
func (c *Connector) exchangePeerInfo(session *tcp.Session, listener netip.AddrPort) (peer peerInfo, err error) {
	local := peerInfo{addressRecord: c.local, shmSecret: c.external.shmSecret}
	local.shmAddress = c.external.shmAddress
	local.tcpAddresses, local.tcpInterfaces = nil, nil
	if listener.Addr().IsUnspecified() && !session.IsLoopback() {
		addresses, _ := c.localAddresses() // The client then has one path.
		for _, a := range addresses {
			local.addTCPAddress(netip.AddrPortFrom(a.prefix.Addr(), listener.Port()), a.interfaceIndex)
		}
	}
	if _, err := session.Write(local.encode()); err != nil {
		return peer, err
	}
	peer, err = readPeerInfo(session)
	if err == nil {
		peer.jobSecret, err = session.ExportKeyMaterial("job")
	}
	return peer, err
}

func (p peerInfo) encode() []byte {
	record := p.addressRecord.encode()
	return slices.Concat(p.shmSecret, binary.LittleEndian.AppendUint16(nil, uint16(len(record))), record)
}

func readPeerInfo(r io.Reader) (p peerInfo, err error) {
	header := make([]byte, bootstrap.SecretSize+2)
	if _, err := io.ReadFull(r, header); err != nil {
		return p, err
	}
	size := binary.LittleEndian.Uint16(header[bootstrap.SecretSize:])
	if size > bootstrap.MaxAddressSize {
		return p, fmt.Errorf("the peer's address record of %d bytes is over the limit of %d", size, bootstrap.MaxAddressSize)
	}
	record := make([]byte, size)
	if _, err := io.ReadFull(r, record); err != nil {
		return p, err
	}
	p.shmSecret = header[:bootstrap.SecretSize]
	p.addressRecord, err = parseAddressRecord(record)
	return p, err
}

func (c *Connector) addExternalPeer(peer peerInfo, link transport.Link, session *tcp.Session) ExternalPeer {
	if c.local.sharesMemoryWith(peer.addressRecord) {
		link = markMappable(link)
	}
	index := wire.JobRankLimit + int(c.external.addedCount.Add(1)) - 1
	c.external.byIndex.Store(index, peer)
	return ExternalPeer{link, index, session.LocalAddr(), session.RemoteAddr(), session.ConnectionState()}
}

func (e *externalPeers) lookupPeer(index int) (peerInfo, error) {
	peer, found := e.byIndex.Load(index)
	if !found {
		return peerInfo{}, net.ErrClosed
	}
	return peer.(peerInfo), nil
}

// RemoveExternalPeer frees the state of the external peer index.
func (c *Connector) RemoveExternalPeer(index int) { c.external.byIndex.Delete(index) }

// GetJobSecret returns the secret for a new job with the external peer index, and whether that job may span hosts.
func (c *Connector) GetJobSecret(index int) (secret []byte, maySpanHosts bool) {
	peer, err := c.external.lookupPeer(index)
	if err != nil {
		return bootstrap.NewSecret(), false
	}
	return peer.jobSecret, peer.networkStack != c.local.networkStack
}
