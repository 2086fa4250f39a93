package memory

import (
	"encoding/binary"
	"errors"
	"math"
	"slices"
)

// Registrar registers memory with the NICs of a transport. It is safe for concurrent use.
type Registrar interface {
	// Register grants peers the access in flags to bytes. They should address it from preferredAddress on, but the
	// registrar may choose another base. Peers keep stale keys, so after Close no later region may accept the same
	// combination of address and remote key. preferredAddress ensures that, as does a random 64-bit key.
	// The local NIC may always read bytes, and may write them if flags has Writable or LocallyWritable.
	// A registrar declines memory that it cannot protect by returning no regions. Such a Registration need not be closed.
	Register(bytes []byte, preferredAddress uint64, flags Flags) (*Registration, error)
}

// Registration is the RDMA memory regions of a range of memory.
type Registration struct {
	// Regions has a region for each NIC that has the memory, and at most MaxRegions. It never changes.
	Regions []Region
	// Close returns once no NIC accesses the memory.
	Close func() error
	// IsInUse, unless it is nil, reports whether this endpoint's puts and gets may still access the memory, even canceled ones.
	IsInUse func() bool
}

// NIC identifies one of an endpoint's NICs. The ends of a link tell each other theirs.
type NIC uint8

// Each transport numbers its NICs consecutively from one of these, so that none uses another's keys.
const (
	FirstVerbsNIC  NIC = 0
	FirstFabricNIC NIC = 128
)

// MaxRegions bounds the NICs that share a Registration.
const MaxRegions = 16

// Region is registered memory as one NIC knows it.
type Region struct {
	NIC NIC
	// Address is that of its first byte: an I/O virtual address, a virtual address, or 0.
	Address uint64
	// LocalKey is the lkey or descriptor, which peers do not learn. RemoteKey is the rkey.
	LocalKey, RemoteKey uint64
}

// EncodedRegionSize is the length of a region in a frame:
//
//	+-----+---------+------------+
//	| NIC | address | remote key |   1, 8 and 8 bytes, little-endian
//	+-----+---------+------------+
const EncodedRegionSize = 17

// AppendRegions appends what a peer needs of regions to b.
func AppendRegions(b []byte, regions []Region) []byte {
	for _, r := range regions {
		b = binary.LittleEndian.AppendUint64(append(b, byte(r.NIC)), r.Address)
		b = binary.LittleEndian.AppendUint64(b, r.RemoteKey)
	}
	return b
}

// ParseRegions appends the regions in encoded to regions. ok is false unless that is at most MaxRegions whole ones.
func ParseRegions(regions []Region, encoded []byte) (_ []Region, ok bool) {
	if len(encoded)%EncodedRegionSize != 0 || len(encoded) > MaxRegions*EncodedRegionSize {
		return regions, false
	}
	for ; len(encoded) > 0; encoded = encoded[EncodedRegionSize:] {
		address, key := binary.LittleEndian.Uint64(encoded[1:]), binary.LittleEndian.Uint64(encoded[9:])
		regions = append(regions, Region{NIC: NIC(encoded[0]), Address: address, RemoteKey: key})
	}
	return regions, true
}

// Registrars is a Registrar for the NICs of several transports.
type Registrars []Registrar

// Register implements Registrar. It fails if any of the registrars does.
func (all Registrars) Register(bytes []byte, preferredAddress uint64, flags Flags) (*Registration, error) {
	var parts []*Registration
	for _, r := range all {
		part, err := r.Register(bytes, preferredAddress, flags)
		if err != nil {
			return nil, errors.Join(err, combineRegistrations(parts).Close())
		}
		parts = append(parts, part)
	}
	return combineRegistrations(parts), nil
}

func combineRegistrations(parts []*Registration) *Registration {
	var regions []Region
	for _, part := range parts {
		regions = append(regions, part.Regions...)
	}
	return &Registration{
		Regions: regions[:min(len(regions), MaxRegions)],
		Close: func() (err error) {
			for _, part := range parts {
				err = errors.Join(err, part.Close())
			}
			return err
		},
		IsInUse: func() bool {
			return slices.ContainsFunc(parts, func(part *Registration) bool { return part.IsInUse != nil && part.IsInUse() })
		},
	}
}

// Address returns the preferred I/O virtual address of a registered segment. NICs soon reuse an rkey, and check only it and the
// address. The address is therefore a hash of the rest of the key, so a stale or corrupt key matches no region. Its offset in
// a huge page is that of the virtual address, or else the NIC would need a translation entry for each base page.
func (k Key) Address() uint64 {
	const odd, largestPage = 0x9e3779b97f4a7c15, 1 << 16
	mixed := (k.ID ^ (uint64(k.Size)*largestPage+uint64(k.PageOffset))*odd) * odd
	return 1<<62 | mixed>>3&^(hugePageSize-1) | k.ID%pagesPerHugePage*smallestPageSize | uint64(k.PageOffset)
}

// Regions returns the region that a Registered key holds, or nil.
func (k Key) Regions() []Region {
	if k.Flags&Registered == 0 {
		return nil
	}
	return []Region{{NIC: FirstVerbsNIC, Address: k.Address(), RemoteKey: uint64(k.Handle)}}
}

// minRelaxedSize is the size from which a segment is registered with RelaxedOrdering, which raises only the bandwidth of long
// transfers. A shorter segment keeps strict ordering, so that a NIC can write a signal there with no wait for its data.
const minRelaxedSize = 1 << 20

// Register registers the segment of a binding before it is added to a table.
func (b *Binding) Register(r Registrar) (err error) {
	if b.Key.Size == 0 {
		return nil
	}
	flags := b.Key.Flags
	if len(b.Segment.Bytes) >= minRelaxedSize {
		flags |= RelaxedOrdering
	}
	if b.Segment.Device != nil {
		b.Registration, err = RegisterDevice(r, b.Segment.Device, b.Key.Address(), flags)
	} else {
		b.Registration, err = r.Register(b.Segment.Bytes, b.Key.Address(), flags)
	}
	if err != nil {
		return err
	}
	regions := b.Registration.Regions
	if len(regions) == 0 {
		b.Registration = nil
		return nil
	}
	if r := regions[0]; len(regions) == 1 && r.NIC == FirstVerbsNIC && r.Address == b.Key.Address() && r.RemoteKey <= math.MaxUint32 {
		b.Key.Flags, b.Key.Handle = flags|Registered, uint32(r.RemoteKey)
	} else {
		b.Key.Flags = flags | RemoteKeyOnRequest
	}
	return nil
}

// Regions returns the regions of b, or nil if b is nil or not registered.
func (b *Binding) Regions() []Region {
	if b == nil || b.Registration == nil {
		return nil
	}
	return b.Registration.Regions
}
