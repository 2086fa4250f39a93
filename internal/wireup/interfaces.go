package wireup

import (
	"cmp"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/weft/weft/internal/config"
	"github.com/weft/weft/internal/nic"
	"github.com/weft/weft/internal/transport/tcp"
)

const (
	// maxAddresses is how many non-loopback addresses a rank publishes, and maxPerFamily how many IPv4 or IPv6 of one interface.
	maxAddresses, maxPerFamily = 8, 2
	noInterface                = -1
)

// localAddress is an address on which other hosts may reach this one.
type localAddress struct {
	prefix netip.Prefix
	// interfaceIndex is the position of its interface in the rank's order of preference.
	interfaceIndex int
	isPhysical     bool
}

// listenOnTCP listens on loopback, and on this host's own addresses if the job may have other hosts.
func (c *Connector) listenOnTCP() error {
	err := c.listenAt(netip.AddrFrom4([4]byte{127, 0, 0, 1}), noInterface)
	if errors.Is(err, syscall.EADDRNOTAVAIL) {
		err = c.listenAt(netip.IPv6Loopback(), noInterface)
	}
	if c.job.MaySpanHosts() {
		addresses, listErr := c.localAddresses()
		if listErr != nil {
			return listErr
		}
		for _, address := range addresses {
			// An IPv6 address is unavailable during duplicate address detection.
			if err := c.listenAt(address.prefix.Addr(), address.interfaceIndex); err != nil && !errors.Is(err, syscall.EADDRNOTAVAIL) {
				return err
			}
		}
	}
	if len(c.listeners) > 0 && (c.SharesMemory() || errors.Is(err, syscall.EADDRNOTAVAIL)) {
		return nil
	}
	return err
}

func (c *Connector) listenAt(address netip.Addr, interfaceIndex int) error {
	ports := c.config.Ports
	count := ports.Last - ports.First + 1
	// If all ranks started at the first port, the number of attempts would be quadratic.
	start := rand.IntN(count)
	for i := range count {
		l, err := tcp.Listen(netip.AddrPortFrom(address, uint16(ports.First+(start+i)%count)).String())
		if err == nil {
			c.listeners = append(c.listeners, listener{l, c.tcp})
			port := uint16(l.Addr().(*net.TCPAddr).Port)
			c.local.addTCPAddress(netip.AddrPortFrom(address, port), interfaceIndex)
		}
		if !errors.Is(err, syscall.EADDRINUSE) || ports == (config.Ports{}) {
			return err
		}
	}
	return fmt.Errorf("every port from %d to %d is in use on %v, and each rank of a host needs one", ports.First, ports.Last, address)
}

// ListAddresses returns the non-loopback addresses on which other hosts may reach this one, those of the preferred
// interface first. It gives every interface but loopback to policy.Select.
func ListAddresses(policy nic.Policy) (addresses []netip.Addr, err error) {
	found, err := listLocalAddresses(policy)
	for _, address := range found {
		addresses = append(addresses, address.prefix.Addr())
	}
	return addresses, err
}

func listLocalAddresses(policy nic.Policy) (found []localAddress, err error) {
	interfaces, err := net.Interfaces()
	if err != nil {
		return nil, err
	}
	// A host can have hundreds of unconnected interfaces, so those that have received the most bytes come first.
	received := readReceivedBytes()
	slices.SortStableFunc(interfaces, func(a, b net.Interface) int { return cmp.Compare(received[b.Name], received[a.Name]) })
	var devices []nic.Device
	var prefixes [][]netip.Prefix
	var usableCount int
	var hasMatch bool
	for _, i := range interfaces {
		if usableCount >= maxExaminedInterfaces {
			break
		}
		device, usable, matches := describeInterface(i, policy)
		hasMatch = hasMatch || matches
		if i.Flags&net.FlagLoopback != 0 && len(usable) == 0 {
			continue
		}
		device.Priority = usableCount / maxAddresses
		usableCount += min(len(usable), 1)
		devices, prefixes = append(devices, device), append(prefixes, usable)
	}
	used := policy.Select(devices, maxAddresses).Used
	if !hasMatch && len(policy.Filter.Entries) > 0 {
		return nil, fmt.Errorf("no interface of this host is up, has an address and matches %q", strings.Join(policy.Filter.Entries, ","))
	}
	// Each interface gets one address before any gets a second.
	for position := range 2 * maxPerFamily {
		for index, choice := range used {
			usable := prefixes[choice.Index]
			if position < len(usable) && len(found) < maxAddresses &&
				!slices.ContainsFunc(found, func(a localAddress) bool { return a.prefix.Addr() == usable[position].Addr() }) {
				found = append(found, localAddress{usable[position], index, choice.Location.Path != nil})
			}
		}
	}
	slices.SortStableFunc(found, func(a, b localAddress) int { return a.interfaceIndex - b.interfaceIndex })
	return found, nil
}

// maxExaminedInterfaces bounds the time of startup, since the addresses of each interface cost a dump of those of all.
const maxExaminedInterfaces = 2 * maxAddresses

// describeInterface also returns the addresses that may be published, and whether the filter allows any address of it at all.
func describeInterface(i net.Interface, policy nic.Policy) (device nic.Device, usable []netip.Prefix, matchesFilter bool) {
	device = nic.Device{Name: i.Name, SysfsLink: nic.InterfaceLink(i.Name)}
	if i.Flags&net.FlagUp == 0 {
		device.Unusable = errors.New("it is down")
		return device, nil, false
	}
	assigned, _ := i.Addrs() // An interface that has just been removed has no addresses.
	countByFamily := map[bool]int{}
	for _, prefix := range parsePrefixes(assigned) {
		address := prefix.Addr()
		device.Addresses = append(device.Addresses, address)
		if !policy.Filter.Allows(i.Name, address) {
			continue
		}
		matchesFilter = true
		if address.IsGlobalUnicast() && countByFamily[address.Is4()] < maxPerFamily {
			countByFamily[address.Is4()]++
			usable = append(usable, prefix)
		}
	}
	if len(usable) == 0 {
		device.Unusable = errors.New("it has no address that other hosts can use")
	} else {
		device.Speed = policy.ReadInterfaceSpeed(i.Name)
	}
	return device, usable, matchesFilter
}

func parsePrefixes(assigned []net.Addr) (all []netip.Prefix) {
	for _, a := range assigned {
		if prefix, err := netip.ParsePrefix(a.String()); err == nil {
			all = append(all, prefix)
		}
	}
	return all
}

// readReceivedBytes returns the receive counter of each interface. The result is empty without /proc.
func readReceivedBytes() map[string]uint64 {
	table, _ := os.ReadFile("/proc/net/dev")
	received := map[string]uint64{}
	for line := range strings.Lines(string(table)) {
		if fields := strings.Fields(strings.Replace(line, ":", " ", 1)); len(fields) > 1 {
			received[fields[0]], _ = strconv.ParseUint(fields[1], 10, 64)
		}
	}
	return received
}

// listLocalPrefixes returns this host's addresses with their subnets. They only order a peer's addresses, so errors are ignored.
func listLocalPrefixes() []netip.Prefix {
	assigned, _ := net.InterfaceAddrs()
	return parsePrefixes(assigned)
}
