package rdma

import (
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/netip"
	"path"
	"slices"

	"github.com/weft/weft/internal/memory"
	"github.com/weft/weft/internal/nic"
	"github.com/weft/weft/rdma/internal/verbs"
)

// device is an open RDMA device. Its ports share its memory keys.
type device struct {
	*verbs.Device
	nic memory.NIC
	// ignoresLocalIOVA is set if its driver looks up a local key by virtual address, whatever the region's IOVA is.
	ignoresLocalIOVA bool
	// isSoftRoCE enables the workarounds for that device, in rma_queue.go and watchdog.go.
	isSoftRoCE bool
	// pool is the receive pool of its next link, or nil.
	pool *receivePool
}

func newDevice(d *verbs.Device, root fs.FS) *device {
	// These are the drivers on the kernel's rdmavt, for Omni-Path and TrueScale. udev may rename their devices.
	driver, _ := fs.ReadLink(root, nic.RDMALink(d.Name)+"/device/driver")
	ignoresLocalIOVA := slices.Contains([]string{"hfi1", "ib_qib"}, path.Base(driver))
	// Soft-RoCE has no driver link, and names its network interface in this file.
	_, err := fs.Stat(root, nic.RDMALink(d.Name)+"/parent")
	return &device{Device: d, ignoresLocalIOVA: ignoresLocalIOVA, isSoftRoCE: err == nil}
}

func (d *device) close() (err error) {
	if d.pool != nil {
		err = d.pool.release()
	}
	return errors.Join(err, d.Close())
}

// completionError is the failure of a work request.
type completionError struct {
	status verbs.Status
	text   string
}

func (e completionError) Error() string { return e.text }

func (d *device) newError(status verbs.Status) completionError {
	return completionError{status, d.Describe(status)}
}

// port is a port of a device, and so one transport.NIC.
type port struct {
	name      string
	device    *device
	number    uint8
	pkeyIndex uint16
	// index is its index in provider.ports.
	index int
	// gids caches its table of addresses. It is nil once that may have changed.
	gids []portGID
	// probeResults is true for a GID once a probe from it has succeeded, and false if all have failed.
	probeResults map[portGID]bool
}

type portGID struct {
	verbs.GID
	subnetBits int
}

// selectPorts sets t.ports, and allocates the receive pool of the first. That detects a locked-memory limit that is too low.
func (t *provider) selectPorts() error {
	var ports []*port
	var candidates []nic.Device
	for _, d := range t.devices {
		for i := range d.CountPorts() {
			p := &port{name: fmt.Sprint(d.Name, ":", i+1), device: d, number: uint8(i + 1), probeResults: map[portGID]bool{}}
			ports, candidates = append(ports, p), append(candidates, p.describe(t.policy))
		}
	}
	t.policy.IsGPUDirect = true
	for {
		selection := t.policy.Select(candidates, memory.MaxRegions)
		if err := selection.Err(); err != nil {
			return err
		}
		best := selection.Used[0].Index
		d := ports[best].device
		if d.pool, candidates[best].Unusable = newReceivePool(d); d.pool == nil {
			continue
		}
		for i, choice := range selection.Used {
			ports[choice.Index].index = i
			t.ports = append(t.ports, ports[choice.Index])
		}
		return nil
	}
}

// describe returns p for the policy. It also sets p.pkeyIndex.
func (p *port) describe(policy nic.Policy) nic.Device {
	candidate := nic.Device{Name: p.name, SysfsLink: nic.RDMALink(p.device.Name)}
	state, err := p.device.QueryPort(p.number)
	if err == nil && policy.PartitionKey != 0 {
		p.pkeyIndex, err = p.device.FindPKeyIndex(state, uint16(policy.PartitionKey))
	}
	if err != nil {
		candidate.Unusable = err
		return candidate
	}
	addresses := limitAddresses(p.listAddresses(state, policy.Filter))
	if len(addresses) == 0 {
		candidate.Unusable = errors.New("the port has no address")
		return candidate
	}
	candidate.Speed, candidate.Priority = state.Speed, addresses[0].priority()
	for _, a := range addresses {
		candidate.Addresses = append(candidate.Addresses, a.GID)
	}
	return candidate
}

// closeUnusedDevices also numbers the others.
func (t *provider) closeUnusedDevices() {
	var used []*device
	for _, d := range t.devices {
		if slices.ContainsFunc(t.ports, func(p *port) bool { return p.device == d }) {
			d.nic = memory.FirstVerbsNIC + memory.NIC(len(used))
			used = append(used, d)
		} else {
			_ = d.close() // the rank does not depend on it
		}
	}
	t.devices = used
}

func (p *port) listAddresses(state verbs.Port, filter nic.Filter) (all []address) {
	if p.gids == nil {
		p.gids = readGIDs(p.device, state)
	}
	for _, gid := range p.gids {
		if filter.Allows(p.name, gid.Address) {
			hasSucceeded, wasProbed := p.probeResults[gid]
			all = append(all, address{
				Device: p.device.Name, Port: p.number, Index: gid.Index, Kind: gid.Kind, GID: gid.Address,
				LID: state.LID, Global: state.Global, MTU: state.MTU, MaxReads: p.device.MaxReads(), NIC: p.device.nic,
				SubnetBits: gid.subnetBits, Suspect: wasProbed && !hasSucceeded, port: p,
			})
		}
	}
	return all
}

func readGIDs(d *device, state verbs.Port) (gids []portGID) {
	const infiniBandSubnetBits = 64
	interfaceAddresses, _ := net.InterfaceAddrs() // without them, no route is preferred for its subnet
	for _, gid := range d.ListGIDs(state) {
		switch {
		case gid.Address.IsUnspecified():
		case gid.Kind == verbs.InfiniBand:
			return []portGID{{gid, infiniBandSubnetBits}} // the other GIDs identify the same port
		default:
			gids = append(gids, portGID{gid, findSubnetBits(gid.Address, interfaceAddresses)})
		}
	}
	return gids
}

func findSubnetBits(gid netip.Addr, interfaceAddresses []net.Addr) int {
	for _, a := range interfaceAddresses {
		if subnet, err := netip.ParsePrefix(a.String()); err == nil && subnet.Addr() == gid {
			return subnet.Bits()
		}
	}
	return 0
}

// listAddresses returns the current addresses of the active ports at indexes, or of all if there is no index.
func (t *provider) listAddresses(indexes []int) (all []address) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, p := range t.ports {
		order := slices.Index(indexes, p.index)
		if len(indexes) == 0 {
			order = p.index
		}
		if order < 0 {
			continue
		}
		state, err := p.device.QueryPort(p.number)
		if err != nil {
			p.gids = nil
			continue
		}
		for _, a := range p.listAddresses(state, t.policy.Filter) {
			a.Order = order
			all = append(all, a)
		}
	}
	return limitAddresses(all)
}

// recordProbe makes later links try an address last while no probe from it has succeeded.
func (t *provider) recordProbe(from address, hasSucceeded bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	p, gid := from.port, portGID{verbs.GID{Index: from.Index, Kind: from.Kind, Address: from.GID}, from.SubnetBits}
	p.probeResults[gid] = p.probeResults[gid] || hasSucceeded
	if !hasSucceeded {
		p.gids = nil
	}
}
