package device

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/weft/weft/internal/memory"
)

// fakeNIC registers device memory unless err is set. It uses all of that while isBusy is set.
type fakeNIC struct {
	memory.Registrar
	err               error
	isBusy            bool
	registrationCount int
}

func (n *fakeNIC) RegisterDevice(memory.DeviceMemory, uint64, memory.Flags) (*memory.Registration, error) {
	n.registrationCount++
	isInUse := func() bool { return n.isBusy }
	return &memory.Registration{Regions: make([]memory.Region, 1), Close: func() error { return nil }, IsInUse: isInUse}, n.err
}

// addressOnlyDriver has allocations with no memory.
type addressOnlyDriver struct{ fakeDriver }

func (*addressOnlyDriver) Allocate(size int) (Allocation, error) { return Allocation{Size: size}, nil }

func openDeviceWithNIC(t *testing.T, nic *fakeNIC) (*Device, *strings.Builder) {
	log := new(strings.Builder)
	fallbacks := &memory.FallbackLog{Warn: func(_ string, args ...any) { fmt.Fprintln(log, args...) }}
	m := NewManager(func(int) (Driver, error) { return new(addressOnlyDriver), nil }, new(memory.Table), nil, fallbacks, func() {})
	m.Registrar = memory.Registrars{nic}
	d, err := m.openDevice(0)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = m.Close(t.Context()) }) // the context has ended
	return d, log
}

func TestBounceBuffersThatANICUsesAreBoundedAndNotReused(t *testing.T) {
	nic := new(fakeNIC)
	d, log := openDeviceWithNIC(t, nic)
	var buffers []*Region
	for range maxBounceBuffers {
		buffers = append(buffers, d.GetBounceBuffer())
	}
	nic.isBusy = true
	d.PutBounceBuffer(buffers[maxBounceBuffers-1])
	if r := d.GetBounceBuffer(); r != nil || !strings.Contains(log.String(), errNoBounceBuffer.Error()) {
		t.Errorf("got the buffer %p and the log %q, expected none and a cause", r, log)
	}
	nic.isBusy = false
	if r := d.GetBounceBuffer(); r == nil || r != buffers[maxBounceBuffers-1] {
		t.Errorf("got the buffer %p, expected the one that was returned", r)
	}
}

func TestABounceBufferThatCannotBeRegisteredIsTheLast(t *testing.T) {
	nic := &fakeNIC{err: errors.New("no peer-to-peer access")}
	d, log := openDeviceWithNIC(t, nic)
	first, second := d.GetBounceBuffer(), d.GetBounceBuffer()
	if first != nil || second != nil || nic.registrationCount != 1 || !strings.Contains(log.String(), nic.err.Error()) {
		t.Errorf("got the buffers %p and %p after %d registrations, and the log %q", first, second, nic.registrationCount, log)
	}
}
