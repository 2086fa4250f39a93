// Package config holds what a weft.Option sets. It is separate from the root
// package so that wefttest can make options of its own.
package config

import (
	"cmp"
	"crypto/tls"
	"fmt"
	"log/slog"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/weft/weft/internal/bootstrap"
	"github.com/weft/weft/internal/device"
	"github.com/weft/weft/internal/nic"
	"github.com/weft/weft/internal/topology"
	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/internal/transport/tcp"
)

// The defaults.
const (
	DefaultBufferLimit  = 256 << 20
	DefaultStallTimeout = 30 * time.Second
)

// Config is the settings of an endpoint.
type Config struct {
	Transport string
	// Providers are transports from outside the root package, best first. Each endpoint creates its own.
	Providers []func(nic.Policy) transport.Provider
	// Devices is nil unless an option from outside the root package has added a kind of memory.
	Devices      device.Opener
	BufferLimit  int
	StallTimeout time.Duration
	// Interfaces, if not empty, holds the names, patterns and subnets of the interfaces that TCP may use.
	Interfaces []string
	// NICs is the policy for the providers' devices, without the rank's position. See GetNICPolicy.
	NICs      nic.Policy
	Ports     Ports
	Plaintext bool
	KeepAlive time.Duration
	// Logger may be nil.
	Logger *slog.Logger
	// TLS, if not nil, is for Listen and Dial.
	TLS *tls.Config
	// TraceCapacity is the number of trace events that the launcher requests.
	TraceCapacity int
	// Secret, if not nil, is for Listen and Dial, and is mixed into the job's own.
	Secret []byte
	// Job, if not nil, replaces the launcher's.
	Job bootstrap.Job
	// ConnectPMIx is nil unless the option of package pmix was given.
	ConnectPMIx bootstrap.PMIxConnector
	// Host, if set, overrides the host name that teams use for this rank, so that a test can simulate several hosts.
	Host string
	// SharesProcess says that the other ranks are in this process.
	SharesProcess bool
	// ForceSingleCopy uses the single-copy protocol wherever possible, so that a test covers it on any CPU topology.
	ForceSingleCopy bool
	// DeviceChunkSize, if not 0, replaces the size of the chunks of a collective on buffers, so that a test's vectors can be short.
	DeviceChunkSize int
}

// AddProvider adds a transport, unless one of its name has been added.
func (c *Config) AddProvider(newProvider func(nic.Policy) transport.Provider) {
	name := newProvider(nic.Policy{}).Name()
	if !slices.ContainsFunc(c.Providers, func(other func(nic.Policy) transport.Provider) bool { return other(nic.Policy{}).Name() == name }) {
		c.Providers = append(slices.Clip(c.Providers), newProvider)
	}
}

// Ports is a range that includes both ends. The zero value means any free port.
type Ports struct{ First, Last int }

// TransportVariable is the environment variable that selects the transport.
const TransportVariable = "WEFT_TRANSPORT"

const (
	interfacesVariable = "WEFT_INTERFACES"
	nicsVariable       = "WEFT_NICS"
)

// Default returns the settings before any option.
func Default() (c Config, err error) {
	c = Config{
		Transport:    cmp.Or(os.Getenv(TransportVariable), "auto"),
		BufferLimit:  DefaultBufferLimit,
		StallTimeout: DefaultStallTimeout,
		KeepAlive:    tcp.DefaultKeepAlive,
		Interfaces:   readListVariable(interfacesVariable),
		NICs:         nic.Policy{Filter: nic.Filter{Setting: nicsVariable, Entries: readListVariable(nicsVariable)}},
	}
	parseVariable := func(name, example string, parse func(string) error) {
		if value := strings.TrimSpace(os.Getenv(name)); value != "" && parse(value) != nil {
			err = fmt.Errorf("invalid %s=%q: expected a value like %s", name, value, example)
		}
	}
	parseVariable("WEFT_PORTS", "50000-50100", func(value string) (err error) {
		first, last, isRange := strings.Cut(value, "-")
		if !isRange {
			last = first
		}
		c.Ports.First, err = strconv.Atoi(strings.TrimSpace(first))
		if err == nil {
			c.Ports.Last, err = strconv.Atoi(strings.TrimSpace(last))
		}
		return err
	})
	parseVariable("WEFT_PLAINTEXT", "1 or 0", func(value string) (err error) {
		c.Plaintext, err = strconv.ParseBool(value)
		return err
	})
	parseVariable("WEFT_KEEPALIVE", "30s", func(value string) (err error) {
		c.KeepAlive, err = time.ParseDuration(value)
		return err
	})
	parseInteger := func(target *int) func(string) error {
		return func(value string) error {
			parsed, err := strconv.ParseInt(value, 0, 32)
			*target = int(parsed)
			return err
		}
	}
	parseVariable("WEFT_TRAFFIC_CLASS", "106", parseInteger(&c.NICs.TrafficClass))
	parseVariable("WEFT_SERVICE_LEVEL", "3", parseInteger(&c.NICs.ServiceLevel))
	parseVariable("WEFT_PARTITION_KEY", "0x8001", parseInteger(&c.NICs.PartitionKey))
	parseVariable("WEFT_LOG", "debug or warn", func(value string) error {
		level := new(slog.LevelVar)
		c.Logger = slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: level}))
		return level.UnmarshalText([]byte(value))
	})
	return c, err
}

func readListVariable(name string) []string {
	return strings.Fields(strings.ReplaceAll(os.Getenv(name), ",", " "))
}

// GetNICPolicy returns the policy for the providers' devices, for the calling process as the rank c.Job.
func (c Config) GetNICPolicy() nic.Policy {
	policy := c.NICs
	if policy.CPUs == nil {
		policy.CPUs, _ = topology.GetAffinity() // Without a mask, all devices are equally near.
	}
	if c.Job != nil {
		policy.LocalRank = c.Job.LocalRank()
	}
	policy.IsAutomatic, policy.IsSingleHost = c.Transport == "auto", c.Job == nil || !c.Job.MaySpanHosts()
	policy.HasDevices = c.Devices != nil
	if policy.IsSingleHost {
		policy.LocateGPU = nil
	}
	return policy
}

// GetInterfacePolicy is GetNICPolicy for the interfaces of TCP.
func (c Config) GetInterfacePolicy() nic.Policy {
	policy := c.GetNICPolicy()
	policy.Filter = c.GetInterfaceFilter()
	return policy
}

// GetInterfaceFilter returns the filter that c.Interfaces describes.
func (c Config) GetInterfaceFilter() nic.Filter {
	return nic.Filter{Setting: interfacesVariable, Entries: c.Interfaces}
}
