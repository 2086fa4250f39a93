package engine

import (
	"context"
	"strings"
	"testing"
	"time"

	"github.com/weft/weft/internal/arith"
	"github.com/weft/weft/internal/device"
	"github.com/weft/weft/internal/wire"
)

// idleDevice is a device whose work does nothing.
type idleDevice struct {
	device.Driver
	device.Queue
}

func (idleDevice) AllocatePinned(size int) ([]byte, error) { return make([]byte, size), nil }
func (d idleDevice) NewQueue() (device.Queue, error)       { return d, nil }
func (idleDevice) GetGate() *device.Gate                   { return device.NewGate() }
func (idleDevice) LoadCopyKernel() error                   { return nil }
func (idleDevice) Upload(uint64, []byte) error             { return nil }
func (idleDevice) Download([]byte, uint64) error           { return nil }
func (idleDevice) CopyBlocks(uint64, int) error            { return nil }
func (idleDevice) Wait() error                             { return nil }
func (idleDevice) Close() error                            { return nil }

func (idleDevice) Allocate(size int) (device.Allocation, error) {
	return device.Allocation{Size: size}, nil
}

// runScriptOnDevice is runScriptOnSegment for a device segment. It fails if a chunk is leaked.
func runScriptOnDevice(t *testing.T, script func(key uint64) []frame) (sent []wire.Header, peerErr error) {
	devices := device.NewManager(func(int) (device.Driver, error) { return idleDevice{}, nil }, nil, nil, nil, nil)
	region, err := devices.NewRegion(0, func(d device.Driver) (device.Allocation, error) { return d.Allocate(2 * device.ChunkSize) })
	if err != nil {
		t.Fatal(err)
	}
	sent, peerErr = runScriptOnSegment(t, region.NewSegment(), script)
	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Second)
	defer cancel()
	if err := devices.Close(ctx); err != nil {
		t.Fatal(err)
	}
	return sent, peerErr
}

func newDeviceRequest(kind wire.Kind, aux uint16, id uint64, remoteRange wire.RemoteRange, rest []byte) frame {
	h := newHeader(kind, wire.RMAChannel, aux, id)
	h.Meta |= wire.ToDevice
	return frame{h, append(remoteRange.Append(nil), rest...)}
}

func TestCreditBoundsUnfinishedPutsToADevice(t *testing.T) {
	_, peerErr := runScriptOnDevice(t, func(key uint64) (script []frame) {
		for id := uint64(1); id <= 400; id++ {
			script = append(script, newDeviceRequest(wire.Put, 0, id, wire.RemoteRange{Key: key, Size: device.ChunkSize}, nil))
		}
		return script
	})
	if peerErr == nil || !strings.Contains(peerErr.Error(), "protocol violation") {
		t.Errorf("the peer ended with %v", peerErr)
	}
}

func FuzzDeviceRequest(f *testing.F) {
	blocks := wire.AppendBlock(wire.AppendBlock(nil, 8, 4), 2*device.ChunkSize-4, 4)
	for kind := wire.Put; kind <= wire.Atomic; kind++ {
		f.Add(uint8(kind), wire.HasBlocks, uint64(0), uint64(8), blocks)
		f.Add(uint8(kind), wire.HasBlocks, uint64(0), uint64(12), wire.AppendBlock(blocks, 1<<63, 4))
		f.Add(uint8(kind), uint16(arith.Sum.On(arith.Uint64)), uint64(8), uint64(8), make([]byte, 8))
		f.Add(uint8(kind), uint16(0), uint64(1), uint64(device.ChunkSize+1), []byte{})
	}
	f.Fuzz(func(t *testing.T, kind uint8, aux uint16, offset, size uint64, rest []byte) {
		// Any error is the peer's. The request must not cause a panic, a hang or a leak.
		_, _ = runScriptOnDevice(t, func(key uint64) []frame {
			request := newDeviceRequest(wire.Put+(wire.Kind(kind)-wire.Put)%(wire.Flush-wire.Put), aux, 1,
				wire.RemoteRange{Key: key, Offset: offset, Size: size}, rest[:min(len(rest), wire.MaxInline)])
			return []frame{request, {newHeader(wire.Data, wire.RMAChannel, 0, 1), make([]byte, size%64)}}
		})
	})
}
