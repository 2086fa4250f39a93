// Package nic decides which of a host's NICs a rank uses, and in which order it prefers them. TCP, verbs and libfabric
// each list their own devices, and give them to the same [Policy].
package nic

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"strings"

	"github.com/weft/weft/internal/topology"
)

// Device is a network interface, a port of an RDMA device, or a libfabric domain.
type Device struct {
	// Name is what users select it by, such as "eth0". A port is named like "mlx5_0:1", which "mlx5_0" selects too.
	Name string
	// Addresses are its IP addresses, by which a subnet selects it.
	Addresses []netip.Addr
	// SysfsLink is from InterfaceLink, RDMALink or PCILink. It is empty if the device's location is unknown.
	SysfsLink string
	// Speed is in Mb/s, or 0 if it is unknown.
	Speed int
	// Priority is the transport's own order, lowest first, such as InfiniBand before RoCE. It overrides all else.
	Priority int
	// Unusable, if not nil, is why the transport cannot use it.
	Unusable error
}

// InterfaceLink returns the SysfsLink of a network interface.
func InterfaceLink(name string) string { return "sys/class/net/" + name }

// RDMALink returns the SysfsLink of an RDMA device, such as "mlx5_0".
func RDMALink(name string) string { return "sys/class/infiniband/" + name }

// PCILink returns the SysfsLink of a PCI address, such as "0000:3b:00.0".
func PCILink(address string) string { return "sys/bus/pci/devices/" + strings.ToLower(address) }

// Choice is the decision on one device. Its Unusable, if not nil, is why the rank does not use it.
type Choice struct {
	Device
	// Index is the device's index in the argument of Select.
	Index int
	// Location is the zero value for a virtual device.
	Location topology.PCIDevice
	// Distance is from the rank's CPUs.
	Distance topology.Distance

	gpuDistance      topology.Distance
	gpuSharedBridges int
}

// Selection divides a transport's devices.
type Selection struct {
	// Used is in order of preference. Short messages belong on the first that reaches the peer.
	Used []Choice
	// Unused is in the order given.
	Unused []Choice
}

// Err returns nil if a device is used, and otherwise the reason for each.
func (s Selection) Err() error {
	if len(s.Used) > 0 {
		return nil
	}
	var reasons error
	for _, c := range s.Unused {
		reasons = errors.Join(reasons, fmt.Errorf("device %s: %w", c.Name, c.Unusable))
	}
	return cmp.Or(reasons, errors.New("the host has no device"))
}

// QoS is how a rank marks its traffic. Zero fields mean the network's defaults.
type QoS struct {
	// TrafficClass is the byte in the IP header or the GRH, 0 to 255: the DSCP times 4, plus the ECN bits.
	TrafficClass int
	// ServiceLevel is InfiniBand's, 0 to 15.
	ServiceLevel int
	// PartitionKey is an InfiniBand P_Key. Its low 15 bits name the partition.
	PartitionKey int
}

// Check returns an error if a field is out of range.
func (q QoS) Check() error {
	const membershipBit = 0x8000
	switch {
	case q.TrafficClass < 0 || q.TrafficClass > 255:
		return fmt.Errorf("the traffic class %d is not in the range from 0 to 255", q.TrafficClass)
	case q.ServiceLevel < 0 || q.ServiceLevel > 15:
		return fmt.Errorf("the service level %d is not in the range from 0 to 15", q.ServiceLevel)
	case q.PartitionKey < 0 || q.PartitionKey > 0xffff || q.PartitionKey == membershipBit:
		return fmt.Errorf("the partition key %#x is not in the range from 0x1 to 0x7fff or from 0x8001 to 0xffff", q.PartitionKey)
	}
	return nil
}
