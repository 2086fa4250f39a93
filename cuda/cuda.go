// Package cuda lets weft move and reduce data in the memory of NVIDIA GPUs:
//
//	weft.Main(body, cuda.Memory())
//
// [weft.Endpoint.NewDeviceSegment] then allocates on a GPU. The package loads the
// CUDA driver on first use, and needs no C toolchain and no CUDA toolkit. A program
// that has it still runs on a host with no driver or GPU.
//
// It has been checked against NVIDIA's headers and assembler, but has not run on a GPU.
package cuda

import (
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/weft/weft"
	"github.com/weft/weft/internal/config"
	"github.com/weft/weft/internal/device"
)

// Memory adds GPU memory to an endpoint. Devices are numbered as CUDA numbers
// them, and weft works in the primary context of each, as the CUDA runtime does.
// An address is a CUdeviceptr, and a stream is a CUstream or cudaStream_t of that context.
//
// Among otherwise equal NICs, a rank prefers the one nearest to its GPU. That is taken to be its index
// on its host, modulo the number of GPUs that it can see. On such a host, joining a job loads the driver.
func Memory() weft.Option {
	return func(c *config.Config) {
		c.Devices = func(index int) (device.Driver, error) {
			l, err := systemLibrary()
			if err != nil {
				return nil, err
			}
			return l.open(index)
		}
		c.NICs.LocateGPU = func(localRank int) string {
			l, err := systemLibrary()
			if err != nil {
				return ""
			}
			return l.locateGPU(localRank)
		}
	}
}

// locateGPU returns the PCI address of the GPU that a rank uses by convention, or "" if the driver does not give it.
func (l *library) locateGPU(localRank int) string {
	var address [32]byte
	handle, err := l.getDeviceHandle(localRank % l.deviceCount)
	if err != nil || l.call(cuDeviceGetPCIBusID, &address, len(address)-1, handle) != nil {
		return ""
	}
	return unix.ByteSliceToString(address[:])
}

// Device describes a GPU.
type Device struct {
	Name string
	// Memory is its size in bytes.
	Memory int
}

// Devices lists the GPUs that this process can use, by number. If there is none,
// or no driver, the error says why and wraps [errors.ErrUnsupported].
func Devices() ([]Device, error) {
	l, err := systemLibrary()
	if err != nil {
		return nil, fmt.Errorf("cuda: %w", err)
	}
	return l.listDevices()
}

func (l *library) listDevices() ([]Device, error) {
	list := make([]Device, l.deviceCount)
	for i := range list {
		var name [256]byte
		handle, err := l.getDeviceHandle(i)
		if err == nil {
			err = l.call(cuDeviceGetName, &name, len(name)-1, handle)
		}
		if err == nil {
			err = l.call(cuDeviceTotalMem, &list[i].Memory, handle)
		}
		if err != nil {
			return nil, fmt.Errorf("cuda: GPU %d: %w", i, err)
		}
		list[i].Name = unix.ByteSliceToString(name[:])
	}
	return list, nil
}
