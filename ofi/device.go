package ofi

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"

	"github.com/weft/weft/internal/memory"
	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/ofi/internal/fabric"
)

// With FI_HMEM, a NIC accesses the target's device memory in place. A late access is excluded at each end:
//
//   - An operation cannot be canceled, so the origin's memory is a bounce buffer, which the engine reuses only after the completion.
//   - A lease keeps the target's memory from being closed. If the holder's link ends first, closing the region has to end
//     its writes. That needs a NIC that checks the key of each packet, so providers whose CPU serves RMA are not used.
//     The region is then quarantined, so that no later one accepts them.

// deviceProviders are those whose NICs can serve RMA on device memory.
var deviceProviders = []string{"efa", "cxi", "verbs;ofi_rxm"}

// deviceHandleBit is set in the handle of a segment on a device, and in no other.
const deviceHandleBit = 1

func isDeviceHandle(handle uint64) bool { return handle&deviceHandleBit != 0 }

var (
	errNoDevices       = errors.New("the endpoint has no device memory")
	errBondedDevicePut = errors.New("libfabric cannot put to or from device memory where either end has several NICs")
	errDeviceRights    = errors.New("libfabric can access a device segment only if its rights are exactly ReadWrite")
)

// deviceOffers is the domains that offer FI_HMEM, or else why none may be used.
type deviceOffers struct {
	infos []fabric.Info
	free  func()
	err   error
}

// listDeviceOffers follows the selection of the provider, so that it has no effect on that.
func (p *provider) listDeviceOffers(library *fabric.Library, name string) deviceOffers {
	err := errNoDevices
	switch {
	case !p.policy.HasDevices:
	case !slices.Contains(deviceProviders, name):
		err = fmt.Errorf("weft uses FI_HMEM only with the providers %v", deviceProviders)
	default:
		var offers deviceOffers
		if offers.infos, offers.free, err = library.ListDeviceDomains(); err == nil {
			return offers
		}
	}
	return deviceOffers{free: func() {}, err: err}
}

// open opens an endpoint with FI_HMEM on the domain of info.
func (o deviceOffers) open(info fabric.Info, dscp int) (*fabric.Endpoint, error) {
	if o.err != nil {
		return nil, o.err
	}
	index := slices.IndexFunc(o.infos, func(offer fabric.Info) bool {
		return offer.Provider == info.Provider && offer.Fabric == info.Fabric && offer.Domain == info.Domain &&
			offer.AddressFormat == info.AddressFormat && offer.IP == info.IP
	})
	if index < 0 {
		return nil, errors.New("libfabric does not offer FI_HMEM there (is it built with CUDA?)")
	}
	endpoint, err := o.infos[index].Open(dscp)
	if err == nil && !hasHardwareRMA(info.Provider, endpoint) {
		return nil, errors.Join(errors.New("it emulates RMA with messages"), endpoint.Close())
	}
	return endpoint, err
}

func hasHardwareRMA(name string, endpoint *fabric.Endpoint) bool {
	return slices.Contains(deviceProviders, name) && (name != "efa" || endpoint.HasEFAHardwareRMA())
}

// deviceSupport is a domain's state for device memory.
type deviceSupport struct {
	// These say why the domain cannot access this rank's device memory, and a peer's. They are constant, and nil if it can.
	localErr, remoteErr error
	// fragments keeps every buffer that is forDevice reachable, and free is the first of the unused ones.
	fragments []*buffer
	free      *buffer
}

// initDeviceSupport takes the error of deviceOffers.open.
func (d *domain) initDeviceSupport(cause error) {
	if cause != nil {
		d.devices.localErr = fmt.Errorf("%s cannot access device memory: %w", d, cause)
	}
	if !hasHardwareRMA(d.info.Provider, d.endpoint) {
		d.devices.remoteErr = fmt.Errorf("%s cannot access a peer's device memory: it emulates RMA with messages", d)
	}
}

// RegisterDevice implements memory.DeviceRegistrar.
func (p *provider) RegisterDevice(m memory.DeviceMemory, _ uint64, flags memory.Flags) (*memory.Registration, error) {
	for _, d := range p.domains {
		if d.devices.localErr != nil {
			return nil, d.devices.localErr
		}
	}
	_, size, _ := m.Describe()
	s := &segment{size: size, access: fabric.LocalAccess}
	switch flags & (memory.Readable | memory.Writable | memory.Revocable | memory.LocallyWritable) {
	case memory.Readable | memory.LocallyWritable:
		// A late read of the source of a message is harmless, since the sender confirms each.
		s.access |= fabric.RemoteRead
	case memory.Readable | memory.Writable:
		s.access, s.held = s.access|fabric.RemoteRead|fabric.RemoteWrite, m
	default:
		return nil, errDeviceRights
	}
	// The context is valid as long as the memory.
	if err := m.Acquire(); err != nil {
		return nil, err
	}
	defer m.Release()
	// cxi calls cuMemGetAddressRange for each registration, which fails on a thread with no context.
	var registration *memory.Registration
	err := m.RunInContext(func() (err error) {
		registration, err = p.addDeviceSegment(s, m)
		return err
	})
	if err != nil && registration != nil {
		return nil, errors.Join(err, registration.Close())
	}
	return registration, err
}

func (p *provider) addDeviceSegment(s *segment, m memory.DeviceMemory) (*memory.Registration, error) {
	if s.held != nil {
		if err := s.held.Acquire(); err != nil {
			return nil, err
		}
	}
	address, size, _ := m.Describe()
	byAddress := fabric.DeviceRange{Address: uintptr(address), Size: size, Ordinal: m.GetDeviceIndex()}
	byFile := byAddress
	var exportErr error
	if p.domains[0].endpoint.TakesDMABuf() {
		var exported memory.DMABuf
		if exported, exportErr = m.ExportDMABuf(); exportErr == nil {
			defer exported.File.Close() //nolint:errcheck // nothing was written to it
			byFile.DMABuf, byFile.Offset = exported.File, exported.Offset
		}
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.addSegment(s, rand.Uint64()|deviceHandleBit, func(d *domain) (*fabric.Region, error) {
		region, err := d.endpoint.RegisterDevice(byFile, s.access)
		cause := errors.Join(exportErr, err)
		if err != nil && byFile.DMABuf != nil && !errors.Is(err, fabric.ErrQuarantined) {
			// A kernel without dma-buf may have the module nvidia-peermem.
			region, err = d.endpoint.RegisterDevice(byAddress, s.access)
			cause = errors.Join(cause, err)
		}
		if err != nil {
			return nil, fmt.Errorf("registering %d bytes of device memory with %s: %w", size, d, cause)
		}
		return region, nil
	})
}

// checkDeviceRMA returns why the link cannot do an operation with device memory at either end. handle is that of its target.
func (l *fabricLink) checkDeviceRMA(request transport.RMAOp, handle uint64) error {
	switch support := &l.domain.devices; {
	case !request.IsLocalOnDevice && !isDeviceHandle(handle):
		return nil
	case request.Put && l.isBonded:
		return errBondedDevicePut
	case request.IsLocalOnDevice:
		return support.localErr
	default:
		return support.remoteErr
	}
}

// postDeviceFragment is postFragment for local memory on a device.
func (l *fabricLink) postDeviceFragment(op *rmaOperation) error {
	d, s := l.domain, op.registered
	if s == nil || s.closed != nil {
		return transport.ErrNoLocalKey
	}
	b := d.devices.free
	if b == nil {
		b = &buffer{role: forDevice}
		b.node.Item, d.devices.fragments = b, append(d.devices.fragments, b)
	}
	d.devices.free = b.nextFree
	b.bytes = op.getNextBytes(min(maxDirectSize, d.endpoint.MaxRMASize))
	b.cost = getCost(len(b.bytes))
	b.request.SetLocalRange(s.regions[d], op.registeredOffset+uint64(op.unposted.LocalOffset), len(b.bytes))
	s.countLocalUse(1)
	l.postBuffer(op, b)
	return nil
}

func (d *domain) releaseDeviceFragment(b *buffer) {
	b.op.registered.countLocalUse(-1)
	b.bytes, b.link = nil, nil
	b.nextFree, d.devices.free = d.devices.free, b
}
