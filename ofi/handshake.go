package ofi

import (
	"cmp"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/internal/transport/tcp"
)

const (
	// The probe is repeated in rounds of probeInterval. There are enough for a provider that makes a connection of its own first.
	probeInterval  = 100 * time.Millisecond
	maxProbeRounds = 50
	// maxRoutes bounds the pairs of domains that are probed for one link.
	maxRoutes = 4
)

// endpointInfo describes one end's endpoint on a domain.
type endpointInfo struct {
	Provider, Fabric, Domain  string
	AddressFormat, PacketSize int
	Name                      []byte
}

func (e endpointInfo) String() string {
	return fmt.Sprintf("%s (%s, %s)", e.Domain, e.Provider, e.Fabric)
}

// greeting is the first message of each end.
type greeting struct {
	// Endpoints has those that the link may use, of DomainCount.
	Endpoints   []endpointInfo
	DomainCount int
}

// route is a pair of indexes in the two ends' endpoints.
type route struct{ dialer, listener int }

// listRoutes returns the pairs of compatible endpoints: first those on one fabric, and then by the preferences of both ends.
func listRoutes(dialer, listener []endpointInfo) (routes []route) {
	for i, from := range dialer[:min(len(dialer), transport.MaxNICs)] {
		for j, to := range listener[:min(len(listener), transport.MaxNICs)] {
			isCompatible := from.Provider == to.Provider && from.AddressFormat == to.AddressFormat
			if isCompatible && min(from.PacketSize, to.PacketSize) >= smallPacketSize {
				routes = append(routes, route{i, j})
			}
		}
	}
	getCost := func(r route) int {
		if dialer[r.dialer].Fabric != listener[r.listener].Fabric {
			return 2*transport.MaxNICs + r.dialer + r.listener
		}
		return r.dialer + r.listener
	}
	slices.SortStableFunc(routes, func(a, b route) int { return getCost(a) - getCost(b) })
	return routes[:min(len(routes), maxRoutes)]
}

// listEndpoints returns the domains with the given indexes, or else all, and their endpoints.
func (p *provider) listEndpoints(indexes []int) (domains []*domain, endpoints []endpointInfo) {
	for _, i := range indexes {
		domains = append(domains, p.domains[i])
	}
	if domains == nil {
		domains = p.domains
	}
	for _, d := range domains {
		i := d.info
		endpoints = append(endpoints, endpointInfo{i.Provider, i.Fabric, i.Domain, i.AddressFormat, d.large.size, d.endpoint.Name})
	}
	return domains, endpoints
}

// Open tries the likely routes in turn, and keeps the first that carries packets both ways.
func (p *provider) Open(s transport.Session, options transport.OpenOptions) (transport.Link, error) {
	if err := p.users.Begin(); err != nil {
		return nil, err
	}
	defer p.users.End()
	domains, local := p.listEndpoints(options.NICs)
	peer, err := transport.ExchangeStep(s, greeting{local, len(p.domains)}, nil)
	if err != nil {
		return nil, err
	}
	remote := peer.Endpoints
	dialer, listener := local, remote
	if !options.IsDialer {
		dialer, listener = remote, local
	}
	var failures []string
	for _, r := range listRoutes(dialer, listener) {
		from, to := r.dialer, r.listener
		if !options.IsDialer {
			from, to = to, from
		}
		l, err := p.tryRoute(s, domains[from], remote[to], cmp.Or(options.KeepAlive, tcp.DefaultKeepAlive))
		if err == nil {
			l.isBonded = len(p.domains) > 1 || peer.DomainCount > 1
			return l, nil
		}
		if _, isRecoverable := errors.AsType[transport.StepError](err); !isRecoverable {
			return nil, err
		}
		failures = append(failures, fmt.Sprintf("from %v to %v: %v", local[from], remote[to], err))
	}
	if failures == nil {
		failures = []string{fmt.Sprintf("none of the domains %v is compatible with the peer's %v", local, remote)}
	}
	return nil, fmt.Errorf("libfabric is %w: %s", transport.ErrUnusable, strings.Join(failures, "; "))
}

// tryRoute creates a link from d to peer and probes it. If that succeeds, s becomes its control connection.
func (p *provider) tryRoute(s transport.Session, d *domain, peer endpointInfo, keepAlive time.Duration) (*fabricLink, error) {
	if err := p.users.Begin(); err != nil {
		return nil, err
	}
	l, err := p.newLink(d, peer, keepAlive)
	peerToken, err := transport.ExchangeStep(s, l.token, err)
	if err == nil {
		err = l.probe(s, peerToken)
	}
	var control transport.Link
	if err == nil {
		control, err = s.Open()
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if err == nil {
		err = l.attachControl(control)
	}
	if err != nil {
		_ = l.free() // err is the root cause
		return nil, err
	}
	return l, nil
}

// newLink returns a link that must be freed, even after an error. It locks p.mu.
func (p *provider) newLink(d *domain, peer endpointInfo, keepAlive time.Duration) (l *fabricLink, err error) {
	var random [8]byte
	_, _ = rand.Read(random[:]) // it never fails
	l = &fabricLink{
		provider: p, domain: d, token: binary.LittleEndian.Uint64(random[:]) >> 8, packetSize: min(d.large.size, peer.PacketSize),
		control: controlState{keepAlive: keepAlive}, direct: directState{peerName: peer.Name},
		leases: leaseState{held: map[uint64]*lease{}, granted: map[uint64]*segment{}},
	}
	l.backloggedNode.Item, l.readyNode.Item = l, l
	p.mu.Lock()
	defer p.mu.Unlock()
	p.links[l.token] = l
	d.linkCount++
	l.peer, err = d.endpoint.Insert(peer.Name)
	return l, err
}

// probe has each end send a packet and acknowledge the other's: the provider shm can hang if only one end starts.
// The ends exchange their results after each round, so a peer that exits is noticed at once,
// and one that is stopped uses up no round.
func (l *fabricLink) probe(s transport.Session, peerToken uint64) error {
	for round := 1; ; round++ {
		isDone, err := l.runProbeRound(peerToken, round == maxProbeRounds)
		isPeerDone, err := transport.ExchangeStep(s, isDone, err)
		if err != nil || isDone && isPeerDone {
			return err
		}
		if round == maxProbeRounds {
			return errors.New("the peer has not ended the probe")
		}
	}
}

// runProbeRound reports whether this end's part of the probe has succeeded. It locks the provider.
func (l *fabricLink) runProbeRound(peerToken uint64, isLast bool) (isDone bool, err error) {
	const spinDuration = 200 * time.Microsecond
	p, s := l.provider, &l.sender
	p.mu.Lock()
	defer p.mu.Unlock()
	l.peerToken = peerToken
	l.retransmit(0)
	if s.sent == 0 {
		l.trySendMessage(framePacket|ackRequested, nil)
	}
	for start := time.Now(); time.Since(start) < probeInterval; {
		l.loadPacket()
		if l.err != nil || s.acknowledged > 0 && l.receiver.consumed > 0 && l.backlog.Empty() {
			return true, l.err
		}
		p.mu.Unlock()
		if time.Since(start) > spinDuration {
			time.Sleep(spinDuration)
		}
		p.mu.Lock()
	}
	if isLast {
		err = errors.Join(fmt.Errorf("no probe packet arrived within %v", maxProbeRounds*probeInterval), l.getSendFailure())
	}
	return false, err
}
