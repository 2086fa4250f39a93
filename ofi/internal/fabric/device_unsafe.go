package fabric

import (
	"os"
	"runtime"
	"unsafe"

	"github.com/weft/weft/internal/ccall"
)

// DeviceRange is memory of a CUDA device.
type DeviceRange struct {
	Address       uintptr
	Size, Ordinal int
	// DMABuf, unless it is nil, has the memory at Offset. It needs an endpoint that TakesDMABuf.
	DMABuf *os.File
	Offset int
}

// setDeviceOptions has the NIC access device memory itself. A copy by the provider would call CUDA during a poll.
func (e *Endpoint) setDeviceOptions() error {
	err := setOption(e, "FI_OPT_FI_HMEM_P2P", optionPeerToPeer, int32(peerToPeerRequired))
	if hasStatus(err, statusUnknownOption) || hasStatus(err, statusNotImplemented) {
		// Only a provider that has another way to do RMA needs the option.
		err = nil
	}
	if err != nil || e.deviceVersion < cudaOptionVersion {
		return err
	}
	return setOption(e, "FI_OPT_CUDA_API_PERMITTED", optionCUDAPermitted, false)
}

// HasEFAHardwareRMA reports whether an endpoint of the provider efa is known to emulate neither reads nor writes with messages.
func (e *Endpoint) HasEFAHardwareRMA() bool {
	emulatesRead, knowsRead := getOption[bool](e, optionEFAEmulatesRead)
	emulatesWrite, knowsWrite := getOption[bool](e, optionEFAEmulatesWrite)
	return knowsRead && knowsWrite && !emulatesRead && !emulatesWrite
}

// TakesDMABuf reports whether the endpoint's version of the API has FI_MR_DMABUF.
func (e *Endpoint) TakesDMABuf() bool { return e.deviceVersion >= dmaBufVersion }

// RegisterDevice is Register for device memory, on an endpoint from ListDeviceDomains.
func (e *Endpoint) RegisterDevice(memory DeviceRange, access Access) (*Region, error) {
	var pinner runtime.Pinner
	defer pinner.Unpin()
	defer runtime.KeepAlive(memory.DMABuf)
	ranges, flags := unsafe.Pointer(&cIOVec{memory.Address, memory.Size}), uintptr(0)
	if memory.DMABuf != nil {
		base := memory.Address - uintptr(memory.Offset)
		ranges, flags = unsafe.Pointer(&cDMABuf{int32(memory.DMABuf.Fd()), memory.Offset, memory.Size, base}), flagDMABuf
	}
	pinner.Pin(ranges)
	return e.openRegion(memory.Address, memory.Size, access, func(r *Region, key uint64) error {
		attributes := cMRAttr{
			ranges: uintptr(ranges), rangeCount: 1, access: access, key: key, deviceKind: interfaceCUDA, device: int32(memory.Ordinal),
		}
		return e.callForStatus("fi_mr_regattr", ccall.PointerTo[cDomain](e.domain).mr.registerWithAttributes,
			e.domain, uintptr(unsafe.Pointer(&attributes)), flags, uintptr(unsafe.Pointer(&r.object)))
	})
}
