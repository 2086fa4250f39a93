// Package wireup connects an endpoint to its peers. It publishes the addresses on which this
// rank listens, selects a transport and an address for each peer, and runs the handshake.
package wireup

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"sync"
	"syscall"

	"github.com/weft/weft/internal/bootstrap"
	"github.com/weft/weft/internal/config"
	"github.com/weft/weft/internal/inflight"
	"github.com/weft/weft/internal/memory"
	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/internal/transport/shm"
	"github.com/weft/weft/internal/transport/tcp"
)

// The names of transports.
const (
	// Auto selects the best transport for each peer.
	Auto = "auto"
	SHM  = "shm"
	OFI  = "ofi"
	RDMA = "rdma"
	TCP  = "tcp"
	// TLS is TCP that is encrypted even on the loopback interface.
	TLS = "tls"
)

// Connector opens the links between one endpoint and its peers. It is safe for concurrent use.
type Connector struct {
	config config.Config
	job    bootstrap.Job
	secret []byte
	local  addressRecord
	// peerRecords caches the addressRecord of each rank.
	peerRecords sync.Map
	// newcomerAddresses has the encoded addressRecord of each rank that did not start with the job.
	newcomerAddresses sync.Map
	// shmFailures has, by rank, the error of a shared-memory link that both ends know to have failed.
	shmFailures sync.Map
	// providerFailures has, by rank, why the selected provider was unusable when that rank dialed.
	providerFailures sync.Map
	// reachableHosts has, as its keys, the other hosts that have accepted a dial.
	reachableHosts sync.Map

	// shm is nil if it has not started.
	shm       *shm.Transport
	tcp       *tcp.Transport
	providers []transport.Provider
	// disabled lists the transports that failed to start. Serve logs them.
	disabled       []disabledTransport
	external       externalPeers
	listeners      []listener
	localPrefixes  func() []netip.Prefix
	localAddresses func() ([]localAddress, error)
	bonds          bondGroup

	// Serve sets these.
	acceptor LinkAcceptor
	segments *memory.Table

	// closing is canceled by Close, which then waits for operations.
	closing    context.Context
	beginClose context.CancelFunc
	operations inflight.Group
}

type listener struct {
	net.Listener
	transport transport.Transport
}

// New starts the transports that settings selects, for the rank settings.Job. It opens no listener.
func New(settings config.Config) (*Connector, error) {
	host, err := os.Hostname()
	if err != nil {
		return nil, err
	}
	c := &Connector{
		config:        settings,
		job:           settings.Job,
		secret:        bootstrap.NewSecret(),
		local:         addressRecord{host: host, networkStack: getNetworkStackID(), incarnation: rand.Uint64() | 1},
		tcp:           newTCPTransport(settings, tcp.PlaintextOnLoopback),
		localPrefixes: sync.OnceValue(listLocalPrefixes),
	}
	c.localAddresses = sync.OnceValues(func() ([]localAddress, error) { return listLocalAddresses(settings.GetInterfacePolicy()) })
	c.external.tcp = newTCPTransport(settings, tcp.PlaintextNever)
	c.external.tcp.TLS = settings.TLS
	c.closing, c.beginClose = context.WithCancel(context.Background())
	if err := c.startTransports(); err != nil {
		return nil, errors.Join(err, c.Close())
	}
	return c, nil
}

// newTCPTransport applies policy unless settings overrides it.
func newTCPTransport(settings config.Config, policy tcp.PlaintextPolicy) *tcp.Transport {
	if settings.Transport == TLS {
		policy = tcp.PlaintextNever
	} else if settings.Plaintext {
		policy = tcp.PlaintextAlways
	}
	return &tcp.Transport{Plaintext: policy, KeepAlive: settings.KeepAlive, TrafficClass: settings.NICs.TrafficClass}
}

func (c *Connector) startTransports() error {
	if _, err := c.startTransport(SHM, c.startSHM); err != nil {
		return err
	}
	for _, newProvider := range c.config.Providers {
		provider := newProvider(c.config.GetNICPolicy())
		started, err := c.startTransport(provider.Name(), provider.Start)
		if err != nil {
			return err
		}
		if started {
			c.providers = append(c.providers, provider)
		}
	}
	selected := c.config.Transport
	if selected == Auto || selected == TCP || selected == TLS {
		c.local.transports = append(c.local.transports, TCP)
	}
	if len(c.local.transports) == 0 {
		return fmt.Errorf("transport %s: the program was not given the option of package weft/%[1]s", selected)
	}
	return nil
}

func (c *Connector) startSHM() (err error) {
	c.shm, err = shm.New(c.config.BufferLimit / 10)
	return err
}

// startTransport calls start, unless the configuration selects another transport.
func (c *Connector) startTransport(name string, start func() error) (started bool, err error) {
	if c.config.Transport != Auto && c.config.Transport != name {
		return false, nil
	}
	if err := start(); err != nil {
		return false, c.disableTransport(name, err)
	}
	c.local.transports = append(c.local.transports, name)
	return true, nil
}

// Join opens the listeners, and exchanges address records with the other ranks. The caller must call Close, even after an error.
func (c *Connector) Join(ctx context.Context) (err error) {
	if c.SharesMemory() {
		if err := c.listenOnSHM(); err != nil {
			return err
		}
	}
	if c.config.Transport != SHM {
		if err := c.listenOnTCP(); err != nil {
			return err
		}
	}
	c.secret, err = c.job.Exchange(ctx, c.local.encode())
	c.local.bindToRank(c.job.Rank())
	if c.shm != nil {
		c.shm.SetLocalRankCount(c.job.LocalSize())
	}
	if c.config.Secret != nil {
		// The configured secret alone must not admit a rank, because this rank's clients hold it too.
		combined := sha256.Sum256(slices.Concat(c.secret, c.config.Secret))
		c.secret = combined[:]
	}
	return err
}

func (c *Connector) listenOnSHM() error {
	l, err := c.shm.Listen()
	if err != nil {
		return c.disableTransport(SHM, err)
	}
	c.listeners = append(c.listeners, listener{l, c.shm})
	c.local.shmAddress = l.Addr().String()
	return nil
}

// SharesMemory reports whether peers may be able to map this rank's segments.
func (c *Connector) SharesMemory() bool { return slices.Contains(c.local.transports, SHM) }

// Hostname returns the name of this rank's host.
func (c *Connector) Hostname() string { return c.local.host }

// SharedMemoryDomain returns a string that is equal for ranks that can share memory, and for no others.
func (c *Connector) SharedMemoryDomain() string {
	if !c.SharesMemory() {
		return strconv.FormatUint(c.local.incarnation, 16)
	}
	return c.local.networkStack + " " + c.local.host
}

// Providers returns the providers that have started.
func (c *Connector) Providers() []transport.Provider { return c.providers }

// Secret returns the secret with which the ranks of the job authenticate.
func (c *Connector) Secret() []byte { return c.secret }

// Close closes the listeners and aborts the handshakes in progress. Every link must be closed first.
func (c *Connector) Close() (err error) {
	c.beginClose()
	c.operations.CloseAndWait()
	err = c.bonds.close()
	for _, l := range c.listeners {
		_ = l.Close() // it is closed already if it was served
	}
	for _, provider := range c.providers {
		err = errors.Join(err, provider.Close())
	}
	if c.shm != nil {
		err = errors.Join(err, c.shm.Close())
	}
	return err
}

// CheckTransport returns an error if no transport has the name.
func CheckTransport(name string) error {
	if !slices.Contains([]string{Auto, SHM, OFI, RDMA, TCP, TLS}, name) {
		return fmt.Errorf("unknown transport %q: use auto, shm, ofi, rdma, tcp or tls", name)
	}
	return nil
}

// reservedDescriptors stay free, so that a rank at its limit can still accept a connection and report the limit.
const reservedDescriptors = 8

// descriptorLimitError reports that a process has reached RLIMIT_NOFILE.
type descriptorLimitError struct {
	process string
	limit   uint64
}

func (e descriptorLimitError) Error() string {
	return fmt.Sprintf("%s has reached its limit of %d open files (ulimit -n)", e.process, e.limit)
}

func (descriptorLimitError) Unwrap() error { return syscall.EMFILE }

func getDescriptorLimit() uint64 {
	var limit syscall.Rlimit
	_ = syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit) // fails only on bad arguments
	return limit.Cur
}

// checkDescriptorReserve fails if conn uses a reserved descriptor. The kernel assigns the lowest free number.
func checkDescriptorReserve(conn net.Conn) error {
	raw, err := conn.(syscall.Conn).SyscallConn()
	if err != nil {
		return err
	}
	var number uint64
	err = raw.Control(func(fd uintptr) { number = uint64(fd) })
	if err == nil && number+reservedDescriptors >= getDescriptorLimit() {
		return syscall.EMFILE
	}
	return err
}

// annotateDescriptorError adds the limit and the job's requirement to an EMFILE error.
func (c *Connector) annotateDescriptorError(err error) error {
	if !errors.Is(err, syscall.EMFILE) {
		return err
	}
	e, ok := errors.AsType[descriptorLimitError](err)
	if !ok {
		e = descriptorLimitError{"this process", getDescriptorLimit()}
	}
	if c.job.Size() == 1 {
		return e
	}
	// A link uses one. During set-up, each of two simultaneous dials uses up to two more.
	const perRank, overhead = 4, 64
	return fmt.Errorf("%w; talking to all %d ranks needs up to %d", e, c.job.Size(), perRank*c.job.Size()+overhead)
}
