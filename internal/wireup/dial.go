package wireup

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"slices"

	"github.com/weft/weft/internal/admission"
	"github.com/weft/weft/internal/bootstrap"
	"github.com/weft/weft/internal/config"
	"github.com/weft/weft/internal/memory"
	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/internal/transport/shm"
	"github.com/weft/weft/internal/transport/tcp"
	"github.com/weft/weft/internal/wire"
)

// Dial opens a link to rank, which may be this one.
func (c *Connector) Dial(ctx context.Context, rank int, pending transport.PendingDial) (transport.Link, error) {
	if rank == c.job.Rank() {
		return shm.NewLoopback()
	}
	return c.dialRank(ctx, rank, pending)
}

// dialRank uses shared memory if possible, and otherwise the network.
func (c *Connector) dialRank(ctx context.Context, rank int, pending transport.PendingDial) (transport.Link, error) {
	peer, err := c.lookupRecord(ctx, rank)
	if err != nil {
		return nil, err
	}
	if !c.local.sharesMemoryWith(peer) {
		return c.dialNetwork(ctx, rank, peer, pending)
	}
	if c.getSHMFailure(rank) == nil {
		r := c.newSHMRoute(peer, c.secret)
		r.commit = pending.Commit
		link, err := c.dialRoute(ctx, r, slices.Index(peer.transports, SHM), transport.Session.Open)
		if errors.Is(err, transport.ErrUnusable) {
			c.recordSHMFailure(rank, err)
		} else if err == nil || c.getSHMFailure(rank) == nil { // the peer's own dial may have recorded one meanwhile
			return link, err
		}
	}
	if _, err := c.local.selectNetworkTransport(peer); err != nil {
		return nil, c.getSHMFailure(rank)
	}
	link, err := c.dialNetwork(ctx, rank, peer, pending)
	return markMappable(link), err
}

func (c *Connector) dialNetwork(ctx context.Context, rank int, peer addressRecord, pending transport.PendingDial) (transport.Link, error) {
	if _, err := c.local.selectNetworkTransport(peer); err != nil {
		return nil, err
	}
	if cause, hasFailed := c.providerFailures.Load(rank); hasFailed {
		return nil, cause.(error)
	}
	if c.local.networkStack == peer.networkStack {
		return c.dialTCP(ctx, rank, peer, route{commit: pending.Commit})
	}
	return c.dialEitherDirection(ctx, rank, peer, pending)
}

// dialTCP connects over TCP, and opens a link of the best transport that both ends have. It completes r, which has the callbacks.
func (c *Connector) dialTCP(ctx context.Context, rank int, peer addressRecord, r route) (transport.Link, error) {
	index, err := c.local.selectNetworkTransport(peer)
	if err != nil {
		return nil, err
	}
	addresses := c.local.listCandidateAddresses(peer, c.localPrefixes)
	if len(addresses) == 0 {
		return nil, fmt.Errorf("the peer is on host %s or in another network namespace, and none of its addresses %v is reachable",
			peer.host, peer.tcpAddresses)
	}
	r.transport, r.secret, r.incarnation = c.tcp, c.secret, peer.incarnation
	request := linkRequest{transportName: peer.transports[index], peerName: formatRank(rank), isDialer: true, route: r}
	request.route.commit = nil // Further paths belong to a link that exists.
	request.plan = c.planPathsTo(peer, addresses)
	if len(request.plan.paths) > 1 {
		for _, path := range request.plan.paths {
			r.addPath(path)
		}
	}
	// The kernel's choice of a source address works wherever any does.
	for _, address := range addresses {
		r.addPath(tcpPath{remote: address})
	}
	r.connectTimeout = redialPeriod
	var link transport.Link
	err = retryDuringOutage(ctx, c.config.KeepAlive, func() (hasResponded bool, err error) {
		link, err = c.dialRoute(ctx, r, index, func(session transport.Session) (transport.Link, error) {
			hasResponded = true
			return c.openNetworkLink(session.(*tcp.Session), request)
		})
		return hasResponded, err
	})
	return link, err
}

// dialRoute calls open for a link of the transport at index in the peer's list.
func (c *Connector) dialRoute(
	ctx context.Context, r route, index int, open func(transport.Session) (transport.Link, error),
) (link transport.Link, err error) {
	err = c.dialAndHandshake(ctx, r, wire.ForLink, uint64(index), func(session transport.Session) (err error) {
		link, err = open(session)
		return err
	})
	return link, c.annotateDescriptorError(err)
}

// FetchFile returns the memory file of segment key, or memory.ErrNoSharedMemory. rank may be an ExternalPeer.Index.
func (c *Connector) FetchFile(ctx context.Context, rank int, key uint64) (file *os.File, err error) {
	if !c.SharesMemory() {
		return nil, memory.ErrNoSharedMemory
	}
	peer := peerInfo{shmSecret: c.secret}
	switch {
	case rank == c.job.Rank():
		return c.duplicateLocalFile(key)
	case rank < wire.JobRankLimit:
		peer.addressRecord, err = c.lookupRecord(ctx, rank)
	default:
		peer, err = c.external.lookupPeer(rank)
	}
	if err != nil {
		return nil, err
	}
	if !c.local.sharesMemoryWith(peer.addressRecord) {
		return nil, memory.ErrNoSharedMemory
	}
	r := c.newSHMRoute(peer.addressRecord, peer.shmSecret)
	err = c.dialAndHandshake(ctx, r, wire.ForMemory, key, func(session transport.Session) (err error) {
		file, err = session.(transport.FileSession).ReceiveFile()
		return err
	})
	return file, err
}

func (c *Connector) duplicateLocalFile(key uint64) (*os.File, error) {
	file := c.segments.File(key)
	if file == nil {
		return nil, transport.ErrDeclined
	}
	fd, err := transport.Detach(file)
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fd), file.Name()), nil
}

// AddNewcomer makes known the address of a process that has joined the running job.
func (c *Connector) AddNewcomer(process admission.Process) {
	c.newcomerAddresses.Store(process.JobRank, process.Address)
}

func (c *Connector) lookupRecord(ctx context.Context, rank int) (record addressRecord, err error) {
	if cached, ok := c.peerRecords.Load(rank); ok {
		return cached.(addressRecord), nil
	}
	stored, _ := c.newcomerAddresses.Load(rank)
	text, isNewcomer := stored.([]byte)
	if !isNewcomer {
		text, err = c.job.LookupAddress(ctx, rank)
	}
	if err == nil {
		record, err = parseAddressRecord(text)
	}
	if err == nil {
		record.bindToRank(rank)
		c.peerRecords.Store(rank, record)
	}
	return record, err
}

// ProbeTransport opens a link to this process over settings.Transport, and returns its capabilities.
func ProbeTransport(ctx context.Context, settings config.Config) (capabilities transport.Capabilities, err error) {
	settings.Job = bootstrap.NewLocalJobs(1)[0]
	c, err := New(settings)
	if err != nil {
		return capabilities, err
	}
	err = c.Join(ctx)
	if err == nil {
		c.Serve(discardingAcceptor{}, new(memory.Table))
		var link transport.Link
		link, err = c.dialRank(ctx, 0, uncontestedDial{})
		if err == nil {
			capabilities = link.Capabilities()
			err = link.Close()
		}
	}
	return capabilities, cmp.Or(err, c.Close())
}

// uncontestedDial is the transport.PendingDial of a dial that no engine has started.
type uncontestedDial struct{}

func (uncontestedDial) Commit() bool        { return true }
func (uncontestedDial) RequestReverseDial() {}

type discardingAcceptor struct{}

func (discardingAcceptor) Log(slog.Level, string, ...any) {}

func (discardingAcceptor) AdmitPeer(int) bool { return true }

func (discardingAcceptor) AttachLink(_ int, link transport.Link) {
	if link != nil {
		_ = link.Close() // it was never used
	}
}
