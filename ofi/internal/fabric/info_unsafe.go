package fabric

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/weft/weft/internal/ccall"
)

// Info describes a domain, which is usually a NIC, on which a provider offers reliable datagram endpoints with RMA.
type Info struct {
	Provider, Fabric, Domain string
	// AddressFormat is equal for endpoints that may be able to reach each other.
	AddressFormat int
	// IP is valid if endpoints have IP addresses.
	IP netip.Addr
	// PCIAddress is like "0000:3b:00.0", or empty.
	PCIAddress string
	// Speed is in Mb/s, or 0.
	Speed  int
	IsDown bool

	library *Library
	c       *cInfo
	// deviceVersion is the version of the API if the domain has FI_HMEM, and otherwise 0.
	deviceVersion uint32
}

var errDupInfo = errors.New("fi_dupinfo: out of memory")

// ListDomains returns the domains in libfabric's order of preference. They are valid until free is called.
func (l *Library) ListDomains() (domains []Info, free func(), err error) {
	domains, free, err = l.listDomains(0)
	if hasStatus(err, statusNoData) {
		err = newNoProviderError()
	}
	return domains, free, err
}

// ListDeviceDomains is ListDomains for those that offer FI_HMEM. It returns none, and no error, if there is none.
func (l *Library) ListDeviceDomains() (domains []Info, free func(), err error) {
	domains, free, err = l.listDomains(min(l.getVersion(), dmaBufVersion))
	if hasStatus(err, statusNoData) {
		return nil, func() {}, nil
	}
	return domains, free, err
}

func (l *Library) listDomains(deviceVersion uint32) (domains []Info, free func(), err error) {
	defer ccall.PreserveSignalHandlers()()
	hints := call(l.dupInfo, 0)
	if hints == 0 {
		return nil, nil, errDupInfo
	}
	defer call(l.freeInfo, hints)
	fillHints(ccall.PointerTo[cInfo](hints), deviceVersion != 0)
	var first uintptr
	version := uintptr(max(apiVersion, deviceVersion))
	err = l.callForStatus("fi_getinfo", l.getInfo, version, 0, 0, 0, hints, uintptr(unsafe.Pointer(&first)))
	if err != nil {
		return nil, nil, err
	}
	for c := ccall.PointerTo[cInfo](first); c != nil; c = c.next {
		info := l.describeDomain(c)
		info.deviceVersion = deviceVersion
		domains = append(domains, info)
	}
	return domains, func() { call(l.freeInfo, first) }, nil
}

func newNoProviderError() error {
	const requirement = "offers reliable datagram endpoints with RMA on this host"
	if name := os.Getenv("FI_PROVIDER"); name != "" {
		return fmt.Errorf("libfabric has no provider %q (FI_PROVIDER) that %s", name, requirement)
	}
	return errors.New("libfabric has no provider that " + requirement)
}

// fillHints asks for no ordering, and offers every mode that weft honors.
func fillHints(hints *cInfo, hasDevices bool) {
	hints.capabilities = flagMessage | flagRMA | uint64(LocalAccess|RemoteRead|RemoteWrite)
	hints.mode = modeContext | modeContext2 | modeAsyncIOV
	hints.endpoint.kind = endpointRDM
	hints.domain.threading = threadDomain
	hints.domain.progress = progressManual
	hints.domain.resourceManagement = resourceManagementEnabled
	hints.domain.mrMode = mrLocal | mrVirtualAddress | mrAllocated | mrProviderKey | mrEndpoint
	if hasDevices {
		hints.capabilities |= flagHMEM
		hints.domain.mrMode |= mrHMEM
	}
}

func (l *Library) describeDomain(c *cInfo) Info {
	info := Info{
		Provider: unix.BytePtrToString(c.fabric.provider), Fabric: unix.BytePtrToString(c.fabric.name),
		Domain: unix.BytePtrToString(c.domain.name), AddressFormat: int(c.addressFormat), library: l, c: c,
	}
	if c.source != nil && c.addressFormat >= formatSockaddr && c.addressFormat <= formatSockaddrIn6 {
		info.IP = parseSocketAddress(unsafe.Slice(c.source, c.sourceLength))
	}
	if c.nic == nil {
		return info
	}
	if bus := c.nic.bus; bus != nil && bus.kind == busPCI {
		info.PCIAddress = fmt.Sprintf("%04x:%02x:%02x.%x", bus.domain, bus.bus, bus.device, bus.function)
	}
	if link := c.nic.link; link != nil {
		info.Speed, info.IsDown = int(link.speed/1e6), link.state == linkDown
	}
	return info
}

// parseSocketAddress returns the IP address in a sockaddr_in or a sockaddr_in6, or the zero value.
func parseSocketAddress(address []byte) netip.Addr {
	switch len(address) {
	case unix.SizeofSockaddrInet4:
		return netip.AddrFrom4([4]byte(address[4:]))
	case unix.SizeofSockaddrInet6:
		return netip.AddrFrom16([16]byte(address[8:]))
	}
	return netip.Addr{}
}
