// Package rdma lets weft use InfiniBand and RoCE NICs:
//
//	weft.Main(body, rdma.Transport())
//
// It loads libibverbs when an endpoint starts, and needs no C toolchain. A
// program that uses it still runs on a host with no such library or NIC.
//
// Ranks authenticate with the job's secret before they use RDMA, but the data
// that they then send through it is not encrypted.
package rdma

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"sync"

	"github.com/weft/weft"
	"github.com/weft/weft/internal/config"
	"github.com/weft/weft/internal/inflight"
	"github.com/weft/weft/internal/memory"
	"github.com/weft/weft/internal/nic"
	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/rdma/internal/verbs"
)

// Transport adds the transport "rdma". Under "auto" it is used between ranks
// that share no memory, once a probe transfer between them has succeeded, and TCP
// is used otherwise. Named in [weft.WithTransport] or WEFT_TRANSPORT, it is used or fails.
func Transport() weft.Option {
	return func(c *config.Config) { c.AddProvider(newProvider) }
}

func newProvider(policy nic.Policy) transport.Provider {
	return &provider{library: verbs.SystemLibrary, policy: policy}
}

const transportName = "rdma"

// provider is the transport.Provider and the memory.Registrar of one endpoint.
type provider struct {
	library string
	policy  nic.Policy
	// ports holds those in use, best first, and devices holds their devices.
	ports   []*port
	devices []*device

	// mu guards the fields of ports and devices that change.
	mu sync.Mutex
	// users counts the handshakes and links, including closed links that are sending their last frames.
	users inflight.Group
}

func (*provider) Name() string { return transportName }

func (t *provider) Start() error {
	if t.policy.Root == nil {
		t.policy.Root = os.DirFS("/")
	}
	opened, openErr := verbs.Open(t.library)
	// A device that the kernel lists but libibverbs cannot open is a fault.
	if listed, _ := fs.ReadDir(t.policy.Root, "sys/class/infiniband"); len(opened) == 0 && len(listed) == 0 {
		return transport.NotPresentError{Cause: openErr}
	}
	if len(opened) == 0 {
		return openErr
	}
	verbs.RaiseMemlockLimit()
	for _, d := range opened {
		t.devices = append(t.devices, newDevice(d, t.policy.Root))
	}
	if err := t.selectPorts(); err != nil {
		return errors.Join(openErr, err, t.Close())
	}
	t.closeUnusedDevices()
	return nil
}

func (t *provider) NICs() (all []transport.NIC) {
	for _, p := range t.ports {
		all = append(all, transport.NIC{Name: p.name})
	}
	return all
}

func (t *provider) Close() (err error) {
	t.users.CloseAndWait()
	for _, d := range t.devices {
		err = errors.Join(err, d.close())
	}
	return err
}

// Register implements memory.Registrar.
func (t *provider) Register(bytes []byte, address uint64, flags memory.Flags) (*memory.Registration, error) {
	return t.registerWithEach(len(bytes), address, func(d *verbs.Device) (verbs.Region, error) {
		return d.Register(bytes, address, convertFlags(flags))
	})
}

// RegisterDevice implements memory.DeviceRegistrar.
func (t *provider) RegisterDevice(m memory.DeviceMemory, address uint64, flags memory.Flags) (*memory.Registration, error) {
	buf, err := m.ExportDMABuf()
	if err != nil {
		return nil, err
	}
	defer buf.File.Close() //nolint:errcheck // nothing was written to it
	return t.registerWithEach(buf.Size, address, func(d *verbs.Device) (verbs.Region, error) {
		return d.RegisterDMABuf(buf.File, buf.Offset, buf.Size, address, convertFlags(flags))
	})
}

// registerWithEach leaves out a device that fails, so that a broken NIC does not disable the others.
func (t *provider) registerWithEach(
	size int, address uint64, register func(*verbs.Device) (verbs.Region, error),
) (*memory.Registration, error) {
	var regions []verbs.Region
	registration := &memory.Registration{Close: func() (err error) {
		for _, region := range regions {
			err = errors.Join(err, region.Close())
		}
		return err
	}}
	var err error
	for _, d := range t.devices {
		region, cause := register(d.Device)
		if cause == nil {
			regions = append(regions, region)
			keys := memory.Region{NIC: d.nic, Address: address, LocalKey: uint64(region.Local), RemoteKey: uint64(region.Remote)}
			registration.Regions = append(registration.Regions, keys)
			continue
		}
		err = fmt.Errorf("registering %d bytes with device %s: %w", size, d.Name, cause)
		if errors.Is(err, verbs.ErrLockedMemory) {
			return nil, errors.Join(err, registration.Close())
		}
	}
	if len(regions) == 0 {
		return nil, err
	}
	return registration, nil
}

func convertFlags(flags memory.Flags) (access verbs.Access) {
	if flags&memory.Readable != 0 {
		access |= verbs.RemoteRead
	}
	if flags&memory.Writable != 0 {
		access |= verbs.LocalWrite | verbs.RemoteWrite
	}
	if flags&memory.LocallyWritable != 0 {
		access |= verbs.LocalWrite
	}
	if flags&memory.RelaxedOrdering != 0 {
		access |= verbs.RelaxedOrdering
	}
	return access
}
