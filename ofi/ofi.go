// Package ofi lets weft use the networks that libfabric drives, such as AWS EFA, Slingshot and Omni-Path:
//
//	weft.Main(body, ofi.Transport())
//
// It loads libfabric when an endpoint starts, and needs no C toolchain. A
// program that uses it still runs on a host with no such library or NIC.
//
// Ranks authenticate with the job's secret before they use the fabric, but the
// data that they then send through it is not encrypted.
package ofi

import (
	"errors"
	"sync"

	"github.com/weft/weft"
	"github.com/weft/weft/internal/config"
	"github.com/weft/weft/internal/inflight"
	"github.com/weft/weft/internal/nic"
	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/ofi/internal/fabric"
)

// Transport adds the transport "ofi". Under "auto" it is used between ranks that share no memory, and only with
// libfabric's providers efa, cxi and opx. Named in [weft.WithTransport] or WEFT_TRANSPORT, it is used or fails,
// with the provider that FI_PROVIDER names or else the one that libfabric prefers.
//
// Of several transports that work, "auto" takes the one whose option comes first.
func Transport() weft.Option {
	return func(c *config.Config) { c.AddProvider(newProvider) }
}

func newProvider(policy nic.Policy) transport.Provider {
	return &provider{library: fabric.SystemLibrary, policy: policy}
}

const transportName = "ofi"

// provider is the transport.Provider of one endpoint.
type provider struct {
	library string
	policy  nic.Policy
	// domains is in order of preference. It is constant after Start.
	domains []*domain
	// users counts the handshakes and links, including closed links that are sending their last frames.
	users inflight.Group

	// mu serializes the calls of libfabric, and guards all that changes in the provider, its domains and its links.
	// They share completion queues, so whoever polls one does the work of all. Exported methods lock it, and others need it held.
	mu sync.Mutex
	// links holds the links by their local token.
	links map[uint64]*fabricLink
	// segments holds the registered segments by handle.
	segments map[uint64]*segment
	// retained holds the segments that the last put of a link that has ended may still reach.
	retained map[*segment]retention
	events   eventSet
	progress progressLoop
}

func (*provider) Name() string { return transportName }

func (p *provider) Start() (err error) {
	if err := p.openDomains(); err != nil {
		return err
	}
	p.links, p.segments, p.retained = map[uint64]*fabricLink{}, map[uint64]*segment{}, map[*segment]retention{}
	if err := p.events.open(p); err != nil {
		return errors.Join(err, p.closeDomains())
	}
	if err := p.progress.start(p); err != nil {
		return errors.Join(err, p.events.close(), p.closeDomains())
	}
	return nil
}

func (p *provider) NICs() (nics []transport.NIC) {
	for _, d := range p.domains {
		nics = append(nics, transport.NIC{Name: d.info.Domain, Interface: &p.events})
	}
	return nics
}

func (p *provider) Close() error {
	p.users.CloseAndWait()
	err := p.progress.stop(p)
	p.mu.Lock()
	defer p.mu.Unlock()
	defer clear(p.retained)
	return errors.Join(err, p.events.close(), p.closeDomains())
}

func (p *provider) closeDomains() (err error) {
	for _, d := range p.domains {
		err = errors.Join(err, d.close())
	}
	return err
}
