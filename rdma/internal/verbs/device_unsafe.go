package verbs

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/weft/weft/internal/ccall"
)

// Device is an open NIC, with one protection domain. It is safe for concurrent use.
type Device struct {
	Name string

	library     library
	context, pd uintptr
	limits      cDeviceAttr
}

// Port is the state of an active port of a device.
type Port struct {
	Number uint8
	MTU    MTU
	// Speed is the nominal rate in Mb/s.
	Speed int
	// LID is the address on an InfiniBand subnet. Global says that packets need a GID as well.
	LID    uint16
	Global bool

	gidCount, pkeyCount int
}

// GID is an entry of a port's table of addresses.
type GID struct {
	Index   uint8
	Kind    GIDKind
	Address netip.Addr
}

// Open opens every InfiniBand and RoCE device that it can, and returns why it cannot open the others.
func Open(libraryName string) (devices []*Device, skipped error) {
	l, err := loadLibrary(libraryName)
	if err != nil {
		return nil, err
	}
	var count int32
	list, err := l.callForObject("ibv_get_device_list", uintptr(unsafe.Pointer(&count)))
	if err != nil {
		return nil, fmt.Errorf("this host has no RDMA device: %w", err)
	}
	defer l.call("ibv_free_device_list", list)
	if count == 0 {
		return nil, errors.New("this host has no RDMA device, or no libibverbs provider for it")
	}
	for _, entry := range unsafe.Slice(ccall.PointerTo[uintptr](list), count) {
		d := &Device{Name: unix.ByteSliceToString(ccall.PointerTo[cDevice](entry).name[:]), library: l}
		if err := d.open(entry); err != nil {
			skipped = errors.Join(skipped, fmt.Errorf("device %s: %w", d.Name, err))
		} else {
			devices = append(devices, d)
		}
	}
	return devices, skipped
}

func (d *Device) open(entry uintptr) (err error) {
	if ccall.PointerTo[cDevice](entry).transport != transportInfiniBand {
		return errors.New("it is neither InfiniBand nor RoCE")
	}
	if d.context, err = d.library.callForObject("ibv_open_device", entry); err != nil {
		return err
	}
	err = d.library.callForStatus("ibv_query_device", d.context, uintptr(unsafe.Pointer(&d.limits)))
	if err == nil {
		d.pd, err = d.library.callForObject("ibv_alloc_pd", d.context)
	}
	if err != nil {
		return errors.Join(err, d.library.callForStatus("ibv_close_device", d.context))
	}
	return nil
}

// Close frees the device, after every object that was created from it.
func (d *Device) Close() error {
	return errors.Join(d.library.callForStatus("ibv_dealloc_pd", d.pd), d.library.callForStatus("ibv_close_device", d.context))
}

// CountPorts returns the number of ports, which are numbered from 1.
func (d *Device) CountPorts() int { return int(d.limits.ports) }

var (
	// A port's width and speed are codes for its number of lanes, and for the rate of each in Mb/s.
	laneCounts = map[uint8]int{1: 1, 2: 4, 4: 8, 8: 12, 16: 2}
	laneSpeeds = map[uint8]int{1: 2500, 2: 5000, 4: 10_000, 8: 10_000, 16: 14_000, 32: 25_000, 64: 50_000, 128: 100_000}
)

// QueryPort returns an error unless the port is active.
func (d *Device) QueryPort(number uint8) (Port, error) {
	var attr cPortAttr
	if err := d.library.callForStatus("ibv_query_port", d.context, uintptr(number), uintptr(unsafe.Pointer(&attr))); err != nil {
		return Port{}, err
	}
	if attr.state != portActive {
		return Port{}, errors.New("the port is not active")
	}
	return Port{
		Number: number, MTU: attr.mtu, Speed: laneCounts[attr.width] * laneSpeeds[attr.speed], LID: attr.lid,
		Global:   attr.linkLayer == linkEthernet || attr.flags&portNeedsGRH != 0,
		gidCount: int(attr.gids), pkeyCount: int(attr.pkeys),
	}, nil
}

// FindPKeyIndex returns the index of a partition in the port's table, with full membership if there is a choice.
func (d *Device) FindPKeyIndex(port Port, key uint16) (uint16, error) {
	const fullMember = 0x8000
	found := -1
	for index := range port.pkeyCount {
		var entry [2]byte
		if d.library.callForStatus("ibv_query_pkey", d.context, uintptr(port.Number), uintptr(index), uintptr(unsafe.Pointer(&entry))) != nil {
			continue
		}
		if value := binary.BigEndian.Uint16(entry[:]); value|fullMember == key|fullMember && (found < 0 || value&fullMember != 0) {
			found = index
		}
	}
	if found < 0 {
		return 0, fmt.Errorf("the port is not a member of partition %#04x (WEFT_PARTITION_KEY or its option)", key)
	}
	return uint16(found), nil
}

// ListGIDs returns the port's addresses. It makes a system call for each entry of the table.
func (d *Device) ListGIDs(port Port) (gids []GID) {
	// A path has one byte for the index. An entry that is not in use gives an error.
	for index := range min(port.gidCount, 256) {
		var entry cGIDEntry
		err := d.library.callForStatus("_ibv_query_gid_ex", d.context,
			uintptr(port.Number), uintptr(index), uintptr(unsafe.Pointer(&entry)), 0, unsafe.Sizeof(entry))
		if err == nil {
			gids = append(gids, GID{uint8(entry.index), entry.kind, netip.AddrFrom16(entry.gid).Unmap()})
		}
	}
	return gids
}
