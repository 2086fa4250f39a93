package weft

import (
	"bytes"
	"cmp"
	"crypto/tls"
	"log/slog"
	"slices"
	"time"

	"github.com/weft/weft/internal/config"
	"github.com/weft/weft/internal/transport/tcp"
	"github.com/weft/weft/internal/wireup"
)

// An Option changes a setting of an endpoint. It overrides the setting's environment variable, and
// any earlier option for it. An invalid value is an [ErrInvalid] from the call that is given it.
type Option func(*config.Config)

// WithTransport selects the transport to other ranks: "shm", "ofi", "rdma", "tcp", "tls" for TCP that is encrypted
// even within a host, or "auto" for the best that both ends allow. A named transport is used or fails;
// "ofi" and "rdma" need the option of their package too. The default is the variable WEFT_TRANSPORT, or else "auto".
func WithTransport(name string) Option { return func(c *config.Config) { c.Transport = name } }

// WithBudget sets the receive-buffer limit: the memory that peers can make this rank hold, beyond a fixed window
// for each connected peer. Half is for unexpected messages, which have no receive or handler yet. Half is for
// long active messages in transit to a handler, and so bounds a payload for which [Team.HandleInto] supplies no
// buffer. The default is 256 MiB. Up to a further tenth of the limit enlarges the busiest shared-memory rings.
func WithBudget(bytes int) Option { return func(c *config.Config) { c.BufferLimit = bytes } }

// WithStallLimit sets the stall timeout: how long an operation may be blocked behind unreceived or unhandled messages
// before it fails with [ErrStalled]. Waiting for a rank that is merely slow has no timeout. The default is 30 seconds.
func WithStallLimit(d time.Duration) Option { return func(c *config.Config) { c.StallTimeout = d } }

// WithSecret sets the secret that the two ends of [Endpoint.Dial] and [Endpoint.Listen] must prove
// that they hold. It has at least 16 bytes, and should be random. All ranks of a job must give the
// same one. It does not admit a process to the job: ranks also prove a secret that their launcher
// distributes, or that they are given in WEFT_SECRET, which should differ from this one.
func WithSecret(secret []byte) Option {
	secret = append([]byte{}, secret...)
	return func(c *config.Config) { c.Secret = bytes.Clone(secret) }
}

// WithLogger makes the endpoint log connections and closing at level Debug, and peer failures, stalls and failed
// collectives at level Warn. The logger is called on a goroutine of its own, which [Endpoint.Close] waits for until
// its context ends. The default is no log, or if the variable WEFT_LOG names a level, text on standard error.
func WithLogger(logger *slog.Logger) Option { return func(c *config.Config) { c.Logger = logger } }

// WithInterfaces limits where a rank listens for the ranks of other hosts. Each
// entry is the name of an interface, a pattern such as "ib*", or a subnet such
// as "10.1.0.0/16". The default is the variable WEFT_INTERFACES, with commas
// between entries, or else no limit.
func WithInterfaces(allowed ...string) Option {
	allowed = slices.Clone(allowed)
	return func(c *config.Config) { c.Interfaces = allowed }
}

// WithNICs limits the devices that the transports "rdma" and "ofi" use. Each entry is the name of a device or a
// libfabric domain, a port such as "mlx5_0:1", a pattern such as "mlx5_[0-3]", or a subnet. It does not affect
// TCP: see [WithInterfaces]. The default is the variable WEFT_NICS, with commas between entries, or else no limit.
func WithNICs(allowed ...string) Option {
	allowed = slices.Clone(allowed)
	return func(c *config.Config) { c.NICs.Filter.Entries = allowed }
}

// WithTrafficClass sets the traffic class (TOS) byte of the packets that a rank sends, from 0 to 255. It is the
// DSCP times 4, plus the ECN bits. The default is the variable WEFT_TRAFFIC_CLASS, or else 0.
func WithTrafficClass(class int) Option {
	return func(c *config.Config) { c.NICs.TrafficClass = class }
}

// WithServiceLevel sets the InfiniBand service level, from 0 to 15. The default is the variable WEFT_SERVICE_LEVEL, or else 0.
func WithServiceLevel(level int) Option {
	return func(c *config.Config) { c.NICs.ServiceLevel = level }
}

// WithPartitionKey selects an InfiniBand partition by its P_Key, such as 0x8001. The default is
// the variable WEFT_PARTITION_KEY, or else 0, which selects the first key in each port's table.
func WithPartitionKey(key int) Option { return func(c *config.Config) { c.NICs.PartitionKey = key } }

// WithPorts limits a rank's TCP listeners to the ports from first to last. Each
// rank of a host needs one. The default is the variable WEFT_PORTS, such as
// "50000-50100", or else any free port.
func WithPorts(first, last int) Option {
	return func(c *config.Config) { c.Ports = config.Ports{First: first, Last: last} }
}

// WithPlaintext allows plaintext TCP to peers that allow it too, as does WEFT_PLAINTEXT=1. Peers still
// authenticate when they connect, but anyone on the network between them can then read and modify the data.
func WithPlaintext() Option { return func(c *config.Config) { c.Plaintext = true } }

// WithKeepAlive sets the keep-alive timeout: the longest outage of the network, from 2 seconds to an hour, that is no failure.
// A host that is silent for longer becomes a [*PeerError] soon after. A process that is busy or stopped is alive as
// long as its host responds. The default is the variable WEFT_KEEPALIVE, or else 30 seconds.
func WithKeepAlive(d time.Duration) Option { return func(c *config.Config) { c.KeepAlive = d } }

// WithTLS makes [Endpoint.Listen] and [Endpoint.Dial] use the caller's TLS configuration. If it names no server,
// Dial takes the name from the address. It alone authenticates peers, so a listener's configuration should require
// client certificates, unless both ends are also given [WithSecret]. Ranks of a job do not use it among themselves.
func WithTLS(c *tls.Config) Option {
	c = c.Clone()
	return func(settings *config.Config) { settings.TLS = c }
}

// loadConfig returns the default configuration with opts applied.
func loadConfig(opts []Option) (config.Config, error) {
	c, err := config.Default()
	if err != nil {
		return c, newInvalidError("%v", err)
	}
	return applyOptions(c, opts)
}

func applyOptions(c config.Config, opts []Option) (config.Config, error) {
	const minSecretSize = 16
	for i, opt := range opts {
		if opt == nil {
			return c, newInvalidError("option %d of %d is nil", i+1, len(opts))
		}
		opt(&c)
	}
	switch ports, transportErr := c.Ports, wireup.CheckTransport(c.Transport); {
	case c.BufferLimit < 0:
		return c, newInvalidError("the receive-buffer limit of %d bytes (WithBudget) is negative", c.BufferLimit)
	case c.StallTimeout <= 0:
		return c, newInvalidError("the stall timeout of %v (WithStallLimit) is not positive", c.StallTimeout)
	case c.Secret != nil && len(c.Secret) < minSecretSize:
		return c, newInvalidError("the secret has %d bytes, and needs at least %d", len(c.Secret), minSecretSize)
	case transportErr != nil:
		return c, newInvalidError("%v", transportErr)
	case ports != config.Ports{} && (ports.First < 1 || ports.Last < ports.First || ports.Last > 65535):
		return c, newInvalidError("the port range %d to %d is empty or outside 1 to 65535", ports.First, ports.Last)
	case c.KeepAlive < tcp.MinKeepAlive || c.KeepAlive > tcp.MaxKeepAlive:
		return c, newInvalidError("the keep-alive timeout of %v is not in the range from %v to %v",
			c.KeepAlive, tcp.MinKeepAlive, tcp.MaxKeepAlive)
	}
	if err := cmp.Or(c.GetInterfaceFilter().Check(), c.NICs.Filter.Check(), c.NICs.Check()); err != nil {
		return c, newInvalidError("%v", err)
	}
	return c, nil
}
