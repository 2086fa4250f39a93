package fabric

import (
	"errors"
	"math/rand/v2"
	"unsafe"

	"github.com/weft/weft/internal/ccall"
	"github.com/weft/weft/internal/raw"
)

// Region is registered memory.
type Region struct {
	// Base is the address by which peers name its first byte, with Key.
	Base, Key uint64

	endpoint           *Endpoint
	object, descriptor uintptr
	// address is that of its first byte, on the host or a device.
	address uintptr
	size    uint64
}

// Unregistered stands for memory that is in no region. It has a null descriptor.
var Unregistered = new(Region)

// Register registers bytes, which must not be on a goroutine's stack. The region does not keep them alive.
func (e *Endpoint) Register(bytes []byte, access Access) (*Region, error) {
	return e.openRegion(raw.Address(bytes), len(bytes), access, func(r *Region, key uint64) error {
		return e.callForStatus("fi_mr_reg", ccall.PointerTo[cDomain](e.domain).mr.register, e.domain,
			r.address, uintptr(len(bytes)), uintptr(access), 0, uintptr(key), 0, uintptr(unsafe.Pointer(&r.object)), 0)
	})
}

// openRegion returns an enabled region at address. register sets its object.
func (e *Endpoint) openRegion(address uintptr, size int, access Access, register func(r *Region, key uint64) error) (*Region, error) {
	r := &Region{endpoint: e, address: address, size: uint64(size)}
	if e.mrMode&mrVirtualAddress != 0 {
		r.Base = uint64(address)
	}
	if e.mrMode&mrProviderKey != 0 && access&RemoteWrite != 0 && r.overlapsQuarantine() {
		return nil, ErrQuarantined
	}
	tryRandomKey := func() error {
		key := rand.Uint64() & e.keyMask
		if e.isKeyQuarantined(key) {
			return e.NewError("choosing a key", statusKeyInUse)
		}
		return register(r, key)
	}
	err := tryRandomKey()
	// A provider's keys may be short, so a random one may be taken.
	const maxAttempts = 16
	for attempt := 1; attempt < maxAttempts && hasStatus(err, statusKeyInUse); attempt++ {
		err = tryRandomKey()
	}
	if err != nil {
		return nil, err
	}
	if e.mrMode&mrEndpoint != 0 {
		err = e.bindObject(r.object, e.endpoint, 0)
		if err == nil {
			err = e.enableObject(r.object)
		}
		if err != nil {
			return nil, errors.Join(err, r.Close())
		}
	}
	c := ccall.PointerTo[cMR](r.object)
	r.descriptor, r.Key = c.descriptor, c.key
	e.regions[r] = struct{}{}
	return r, nil
}

// Close deregisters the memory. It does not stop an access that is in progress. It does nothing after Endpoint.Close.
func (r *Region) Close() error {
	delete(r.endpoint.regions, r)
	return r.endpoint.closeObject(&r.object)
}
