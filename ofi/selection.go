package ofi

import (
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"slices"
	"strings"

	"github.com/weft/weft/internal/nic"
	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/ofi/internal/fabric"
)

// automaticProviders are those that "auto" takes: they drive hardware that no other transport does, or does well.
var automaticProviders = []string{"efa", "cxi", "opx"}

// hardwarePatterns match the sysfs entries of their devices. Looking there first saves most hosts from loading libfabric.
var hardwarePatterns = []string{"sys/bus/pci/drivers/efa/*:*", "sys/bus/pci/drivers/hfi1/*:*", "sys/class/cxi/*"}

var errNoHardware = errors.New("the host has no EFA, Slingshot or Omni-Path device")

func hasHardware(root fs.FS) bool {
	if root == nil {
		root = os.DirFS("/")
	}
	return slices.ContainsFunc(hardwarePatterns, func(pattern string) bool {
		matches, _ := fs.Glob(root, pattern) // the patterns are well-formed
		return len(matches) > 0
	})
}

// openDomains opens the domains that the policy selects, of libfabric's first provider that it allows.
func (p *provider) openDomains() error {
	if p.policy.IsAutomatic && !hasHardware(p.policy.Root) {
		return transport.NotPresentError{Cause: errNoHardware}
	}
	library, err := fabric.Load(p.library)
	if err != nil {
		return err
	}
	infos, free, err := library.ListDomains()
	if err != nil {
		return err
	}
	defer free()
	infos, err = p.keepOneProvider(infos)
	if err != nil {
		return err
	}
	devices := make([]nic.Device, len(infos))
	for i, info := range infos {
		devices[i] = p.describeDevice(info)
	}
	offers := p.listDeviceOffers(library, infos[0].Provider)
	defer offers.free()
	p.policy.IsGPUDirect = len(offers.infos) > 0
	return p.openSelected(infos, devices, offers).Err()
}

// keepOneProvider returns the domains of the first provider that may be used. A domain is listed
// for each of its IP addresses and modes, of which the first is kept.
func (p *provider) keepOneProvider(infos []fabric.Info) (kept []fabric.Info, err error) {
	first := slices.IndexFunc(infos, func(info fabric.Info) bool {
		return !p.policy.IsAutomatic || slices.Contains(automaticProviders, info.Provider)
	})
	if first < 0 {
		return nil, fmt.Errorf("libfabric offers none of the providers %v; its first is %q", automaticProviders, infos[0].Provider)
	}
	for _, info := range infos {
		isSameDomain := func(other fabric.Info) bool { return other.Domain == info.Domain }
		if info.Provider == infos[first].Provider && !info.IP.IsLinkLocalUnicast() && !slices.ContainsFunc(kept, isSameDomain) {
			kept = append(kept, info)
		}
	}
	return kept, nil
}

func (p *provider) describeDevice(info fabric.Info) nic.Device {
	device := nic.Device{Name: info.Domain, Speed: info.Speed}
	if info.IP.IsValid() {
		device.Addresses = []netip.Addr{info.IP}
	}
	isSocket := usesSockets(info.Provider)
	switch {
	case info.PCIAddress != "":
		device.SysfsLink = nic.PCILink(info.PCIAddress)
	case isSocket:
		device.SysfsLink, device.Speed = nic.InterfaceLink(info.Domain), p.policy.ReadInterfaceSpeed(info.Domain)
	default:
		device.SysfsLink = nic.RDMALink(info.Domain)
	}
	switch {
	case info.IsDown:
		device.Unusable = errors.New("its link is down")
	case !isSocket || len(p.policy.Filter.Entries) > 0:
	case p.policy.IsSingleHost && !info.IP.IsLoopback():
		device.Unusable = errors.New("a job on one host opens no port beyond loopback")
	case !p.policy.IsSingleHost && info.IP.IsLoopback():
		device.Unusable = errors.New("it reaches no other host")
	}
	return device
}

// usesSockets reports whether the endpoints of a provider, such as "tcp;ofi_rxm", are the kernel's IP sockets.
func usesSockets(name string) bool {
	core, _, _ := strings.Cut(name, ";")
	return slices.Contains([]string{"tcp", "udp", "net", "sockets"}, core)
}

// openSelected sets p.domains. A device that fails to open is marked unusable, and the selection is repeated.
func (p *provider) openSelected(infos []fabric.Info, devices []nic.Device, offers deviceOffers) nic.Selection {
	opened := make([]*domain, len(infos))
	for {
		selection := p.policy.Select(devices, transport.MaxNICs)
		p.domains = nil
		for _, choice := range selection.Used {
			i := choice.Index
			if opened[i] == nil {
				opened[i], devices[i].Unusable = openDomain(p, infos[i], offers)
			}
			p.domains = append(p.domains, opened[i])
		}
		if !slices.Contains(p.domains, nil) {
			return selection
		}
	}
}
