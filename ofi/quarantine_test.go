//go:build libfabric

package ofi

import (
	"bytes"
	"errors"
	"testing"
	"time"

	"github.com/weft/weft/internal/device/devicetest"
	"github.com/weft/weft/internal/memory"
	"github.com/weft/weft/internal/nic"
	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/ofi/internal/fabric"
)

const stubMemorySize = 64

// stubMemory is device memory that has no dma-buf.
type stubMemory struct{ address uint64 }

func (m stubMemory) Describe() (uint64, int, bool) { return m.address, stubMemorySize, false }
func (stubMemory) ExportDMABuf() (memory.DMABuf, error) {
	return memory.DMABuf{}, errors.ErrUnsupported
}
func (stubMemory) RunInContext(work func() error) error { return work() }
func (stubMemory) GetDeviceIndex() int                  { return 0 }
func (stubMemory) Acquire() error                       { return nil }
func (stubMemory) Release()                             {}

// leasedDevice is a pair of links whose origin has a lease on the first half of the target's device memory.
type leasedDevice struct {
	*readPair
	mock         mock
	address      uint64
	bytes        []byte
	registration *memory.Registration
}

func newLeasedDevice(t *testing.T, profile settings) *leasedDevice {
	var driver devicetest.Device
	allocation := requireValue(driver.Allocate(2 * stubMemorySize))
	t.Cleanup(func() { requireNoError(t, allocation.Free()) })
	d := &leasedDevice{mock: newMock(t, withHMEM, profile), address: allocation.Address}
	d.bytes = driver.GetBytes(d.address, stubMemorySize)
	origin, target := openLinksWith(t, d.mock.path, nic.Policy{IsSingleHost: true, HasDevices: true})
	d.readPair = &readPair{t: t, origin: origin, target: target}
	d.registration = requireValue(d.register(0))
	d.request.Remote = transport.RMAAddress{Regions: d.registration.Regions}
	d.start(make([]byte, stubMemorySize))
	requireNoError(t, d.wait())
	return d
}

func (d *leasedDevice) register(offset uint64) (*memory.Registration, error) {
	return d.target.provider.RegisterDevice(stubMemory{d.address + offset}, 0, memory.Readable|memory.Writable)
}

func (d *leasedDevice) getKey(r *memory.Registration) uint64 {
	return evaluateLocked(d.target, func() uint64 { return d.target.provider.segments[r.Regions[0].RemoteKey].regions[d.target.domain].Key })
}

// closeAll ends the link, and then the registration.
func (d *leasedDevice) closeAll() {
	requireNoError(d.t, d.origin.Close())
	pollUntil(d.t, "the link ends", d.target, d.target, func() bool { return d.target.Err() != nil })
	requireNoError(d.t, errors.Join(d.target.Close(), d.registration.Close()))
}

func (d *leasedDevice) closeAllDuringPut() {
	d.mock.set("expects_stale_keys", 1)
	d.mock.set("holds_rma", 1)
	d.request.Put = true
	d.start(newRandomBytes(stubMemorySize, 1))
	d.closeAll()
}

func TestMockALatePutDoesNotReachTheNextDeviceSegment(t *testing.T) {
	for name, profile := range map[string]settings{"addresses": strictest, "offsets": {"mr_mode": mrProvider}} {
		t.Run(name, func(t *testing.T) {
			d := newLeasedDevice(t, profile)
			d.closeAllDuringPut()
			// The mock would reuse the key at once.
			if _, err := d.register(0); !errors.Is(err, fabric.ErrQuarantined) {
				t.Errorf("registering the same address returned %v, expected %v", err, fabric.ErrQuarantined)
			}
			if _, err := d.register(stubMemorySize); (err == nil) != (name == "addresses") {
				t.Errorf("registering the adjacent address returned %v", err)
			}
			host := make([]byte, stubMemorySize)
			requireValue(d.target.provider.Register(host, 0, memory.Mappable))
			d.mock.resumeRMA()
			// An interface polls no domain that has no link.
			isDrained := func(l *fabricLink) bool {
				return evaluateLocked(l, func() bool {
					l.domain.drain()
					return l.rma.usedWindow == 0
				})
			}
			waitUntil(t, "the put ends", func() bool { return isDrained(d.target) && isDrained(d.origin) })
			if zeros := make([]byte, stubMemorySize); !bytes.Equal(d.bytes, zeros) || !bytes.Equal(host, zeros) {
				t.Error("the put has reached a later segment")
			}
			d.target.provider.mu.Lock()
			d.target.provider.expireRetained(time.Now().Add(2 * retentionTimeout))
			d.target.provider.mu.Unlock()
			requireValue(d.register(0))
		})
	}
}

func TestMockAQuarantinedKeyIsNotRequestedAgain(t *testing.T) {
	d := newLeasedDevice(t, profiles["cxi"])
	key := d.getKey(d.registration)
	d.closeAllDuringPut()
	// The profile has 256 keys.
	for range 16 * 256 {
		registration := requireValue(d.register(0))
		if d.getKey(registration) == key {
			t.Fatalf("the key %d was reused", key)
		}
		requireNoError(t, registration.Close())
	}
}

func TestMockALinkThatClosesWithNoPutCausesNoQuarantine(t *testing.T) {
	d := newLeasedDevice(t, strictest)
	d.closeAll()
	requireValue(d.register(0))
}
