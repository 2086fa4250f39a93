package weft

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"runtime"
	"sync"

	"github.com/weft/weft/internal/bootstrap"
	"github.com/weft/weft/internal/engine"
	"github.com/weft/weft/internal/topology"
	"github.com/weft/weft/internal/wireup"
)

// Open returns an endpoint that does not belong to a job. It opens no port until
// [Endpoint.Listen]. The caller must close it.
func Open(opts ...Option) (*Endpoint, error) {
	c, err := loadConfig(opts)
	if err != nil {
		return nil, wrapError("Open", err)
	}
	c.Job = standaloneJob{bootstrap.NewLocalJobs(1)[0]}
	e := &Endpoint{config: c, job: c.Job}
	e.connector, err = wireup.New(c)
	if err == nil {
		err = e.startEngine(c)
	}
	if err != nil {
		return nil, wrapError("Open", err)
	}
	return e, nil
}

// standaloneJob is a job of one rank whose peers are all external.
type standaloneJob struct{ bootstrap.Job }

func (standaloneJob) Oversubscribed() bool {
	return min(topology.CountUsableCPUs(), runtime.GOMAXPROCS(0)) == 1
}

// Dial connects to a [Listener] at a TCP address, such as "host:7000", and returns the team of the
// two ends, in which the caller is rank 1. Both ends need the same [WithSecret], or [WithTLS]. Two
// processes of one host switch to shared memory.
//
// Everything works on the team as in a job, but its [Team.Close] is not a collective: it closes the connection.
func (e *Endpoint) Dial(ctx context.Context, addr string) (*Team, error) {
	if err := cmp.Or(e.checkService(), engine.CheckMayWait()); err != nil {
		return nil, wrapError("Dial", err)
	}
	peer, err := e.connector.DialService(ctx, addr)
	if err != nil {
		return nil, wrapError("Dial", cmp.Or(e.engine.Err(), err))
	}
	t, err := e.addExternalPeer(peer, 1)
	return t, wrapError("Dial", err)
}

func (e *Endpoint) checkService() error {
	if e.config.Secret == nil && e.config.TLS == nil {
		return newInvalidError("the endpoint cannot authenticate its peers: give it WithSecret or WithTLS")
	}
	return e.engine.Err()
}

func (e *Endpoint) addExternalPeer(peer wireup.ExternalPeer, rank int) (*Team, error) {
	core, err := e.engine.AddExternalPeer(peer.Link, peer.Remote.String(), peer.Index, rank)
	if err != nil {
		e.connector.RemoveExternalPeer(peer.Index)
		return nil, err
	}
	t := e.newTeam(core)
	t.addresses = make([]net.Addr, 2)
	t.addresses[rank], t.addresses[1-rank] = peer.Local, peer.Remote
	if e.config.TLS != nil {
		t.tlsState = &peer.TLS
	}
	return t, nil
}

// TLS returns, for the other end of a team from Dial or Accept, the state of the handshake that [WithTLS] configured,
// which has that end's certificates. Otherwise it returns nil. The caller must not modify it.
func (p *Peer) TLS() *tls.ConnectionState {
	if p.source.Member == nil || p.rank == p.team.Rank() {
		return nil
	}
	return p.team.tlsState
}

// Addr returns, for a member of a team from Dial or Accept, the TCP address of its end of the
// connection, even if the connection has switched to shared memory. Otherwise it returns nil.
func (p *Peer) Addr() net.Addr {
	if p.source.Member == nil || p.team.addresses == nil {
		return nil
	}
	return p.team.addresses[p.rank]
}

// LocalAddr returns [Peer.Addr] of the caller's own member of the team.
func (p *Peer) LocalAddr() net.Addr {
	if p.Addr() == nil {
		return nil
	}
	return p.team.addresses[p.team.Rank()]
}

// disconnect is Close for a team from Dial or Accept.
func (t *Team) disconnect(ctx context.Context) error {
	e, peerIndex := t.endpoint, t.core.ExternalPeerIndex()
	disconnected, err := t.core.Disconnect(ctx)
	if !disconnected {
		return err
	}
	var freeErr error
	for _, other := range e.teams.list() {
		if other.core.ExternalPeerIndex() == peerIndex {
			freeErr = errors.Join(freeErr, other.free(false))
		}
	}
	e.connector.RemoveExternalPeer(peerIndex)
	e.publishedKeys.removeRank(peerIndex)
	return cmp.Or(err, errors.Join(freeErr, e.mappings.Forget(peerIndex)))
}

// backlog is the number of connections that may wait for Accept.
const backlog = 1024

var errListenerClosed = fmt.Errorf("the listener is %w", ErrClosed)

// A Listener yields a team for each endpoint that dials it.
type Listener struct {
	endpoint    *Endpoint
	service     *wireup.Service
	acceptQueue chan *Team
	closed      chan struct{}
	closeOnce   sync.Once
}

// Listen listens at a TCP address, such as ":7000", for endpoints that call [Endpoint.Dial]. It fails unless the
// endpoint has [WithSecret] or [WithTLS]. Up to 1,024 connections wait for [Listener.Accept]; more are rejected.
func (e *Endpoint) Listen(addr string) (*Listener, error) {
	if err := e.checkService(); err != nil {
		return nil, wrapError("Listen", err)
	}
	if c := e.config.TLS; c != nil && len(c.Certificates) == 0 && c.GetCertificate == nil && c.GetConfigForClient == nil {
		return nil, wrapError("Listen", newInvalidError("the TLS configuration has no certificate"))
	}
	l := &Listener{endpoint: e, acceptQueue: make(chan *Team, backlog), closed: make(chan struct{})}
	var err error
	l.service, err = e.connector.Listen(addr, func() bool { return len(l.acceptQueue) < backlog }, l.enqueue)
	if err != nil {
		return nil, wrapError("Listen", err)
	}
	// Endpoint.Close may already have closed the registered listeners.
	e.listeners.add(l)
	if e.engine.Err() != nil {
		return nil, wrapError("Listen", errors.Join(e.engine.Err(), l.Close()))
	}
	return l, nil
}

func (l *Listener) enqueue(peer wireup.ExternalPeer) {
	t, err := l.endpoint.addExternalPeer(peer, 0)
	if err != nil {
		return
	}
	select {
	case l.acceptQueue <- t:
	case <-l.closed:
		rejectConnection(t)
	}
}

// rejectConnection closes t without waiting, since nothing was sent that could be lost.
func rejectConnection(t *Team) {
	canceled, cancel := context.WithCancel(context.Background())
	cancel()
	_ = t.disconnect(canceled)
}

// Accept waits for a connection, and returns the team of its two ends, in which the caller is rank
// 0. Messages that the other end has already sent are buffered. The caller must close the team,
// even after the other end has disconnected: see [Team.Done].
func (l *Listener) Accept(ctx context.Context) (*Team, error) {
	if err := engine.CheckMayWait(); err != nil {
		return nil, wrapError("Accept", err)
	}
	select {
	case t := <-l.acceptQueue:
		return t, nil
	case <-l.closed:
		return nil, wrapError("Accept", errListenerClosed)
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// Addr returns the listener's address, with its port.
func (l *Listener) Addr() net.Addr { return l.service.Addr() }

// Close stops listening, and closes the connections that have not been accepted. Accept then fails
// with [ErrClosed], as does a second Close.
func (l *Listener) Close() error {
	err := errListenerClosed
	l.closeOnce.Do(func() {
		close(l.closed)
		err = l.service.Close()
		l.endpoint.listeners.remove(l)
		for {
			select {
			case t := <-l.acceptQueue:
				rejectConnection(t)
			default:
				return
			}
		}
	})
	return wrapError("Close", err)
}

func (e *Endpoint) closeListeners() {
	for _, l := range e.listeners.list() {
		_ = l.Close() // fails only if the program has just closed it
	}
}
