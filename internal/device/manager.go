package device

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/weft/weft/internal/inflight"
	"github.com/weft/weft/internal/memory"
)

const (
	// pinnedChunkCount is the number of pinned staging chunks per device. Further chunks are pageable.
	pinnedChunkCount = 32
)

var errManagerClosed = fmt.Errorf("the endpoint is %w", memory.ErrClosed)

// Manager holds the devices of an endpoint, each opened on first use. It is safe for concurrent use.
type Manager struct {
	// Registrar, if it is set before first use, has the NICs that may access device memory.
	Registrar     memory.Registrar
	registrations localRegistrations

	openDriver Opener
	segments   *memory.Table
	// fetch returns a lease on a rank's segment.
	fetch     memory.FetchFunc
	fallbacks *memory.FallbackLog
	// onProgress is called, with no lock held, when an event has completed or failed, or an import is resolved.
	onProgress func()
	buffers    memory.Pool

	// Canceling closing closes every region. users counts the regions, and the calls that may create one.
	closing    context.Context
	beginClose context.CancelFunc
	users      inflight.Group

	mu      sync.Mutex
	devices map[int]*Device
}

// NewManager returns a manager that exports its memory to node-local peers through segments.
func NewManager(
	open Opener, segments *memory.Table, fetch memory.FetchFunc, fallbacks *memory.FallbackLog, onProgress func(),
) *Manager {
	m := &Manager{openDriver: open, segments: segments, fetch: fetch, fallbacks: fallbacks, onProgress: onProgress}
	m.devices, m.registrations.byRegion = map[int]*Device{}, map[*Region]*memory.Registration{}
	m.closing, m.beginClose = context.WithCancel(context.Background())
	return m
}

// beginUse blocks Close until users.End is called. It reports false if Close has begun.
func (m *Manager) beginUse() bool { return m.closing.Err() == nil && m.users.Begin() == nil }

// NewRegion calls allocate on device index. The region has a key if peers can import it.
func (m *Manager) NewRegion(index int, allocate func(Driver) (Allocation, error)) (*Region, error) {
	if !m.beginUse() {
		return nil, errManagerClosed
	}
	defer m.users.End()
	d, err := m.openDevice(index)
	if err != nil {
		return nil, err
	}
	a, err := allocate(d.driver)
	if err != nil {
		return nil, err
	}
	return d.newExportedRegion(a), nil
}

// newExportedRegion is newRegion, and gives the region a key if peers can import it.
func (d *Device) newExportedRegion(a Allocation) *Region {
	m, r := d.manager, d.newRegion(a)
	if a.ExportErr != nil {
		m.fallbacks.Report("cannot export a device segment; node-local peers will stage through host memory", a.ExportErr)
	}
	if a.Export != nil {
		// A key with no access flags permits only a lease.
		b := m.segments.Bind(r.NewSegment(), 0, nil)
		r.Key = b.Key.ID
		context.AfterFunc(r.closing, func() { m.segments.Unbind(b) })
	}
	return r
}

func (m *Manager) openDevice(index int) (*Device, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if d := m.devices[index]; d != nil {
		return d, nil
	}
	driver, err := m.openDriver(index)
	if err != nil {
		return nil, err
	}
	// Pin in advance: it is slow, and transfers take their chunks under the engine's lock.
	pinned, err := driver.AllocatePinned(pinnedChunkCount * ChunkSize)
	if err != nil {
		return nil, errors.Join(err, driver.Close())
	}
	d := &Device{manager: m, driver: driver, gate: driver.GetGate(), workerSlots: make(chan struct{}, workerCount)}
	d.imports = map[importKey]*Import{}
	for index := range workerCount {
		d.workers.put(&worker{index: index})
	}
	for ; len(pinned) > 0; pinned = pinned[ChunkSize:] {
		d.pinned.put(pinned[:ChunkSize:ChunkSize])
	}
	m.devices[index] = d
	d.gate.update(func() { d.gate.unprepared[d] = true })
	return d, nil
}

// Close frees every region and device once they are unused. If ctx ends first, that continues in the background.
func (m *Manager) Close(ctx context.Context) error {
	if m == nil { // the endpoint has no device support
		return nil
	}
	m.beginClose()
	// The NICs are closed next, even if ctx ends.
	failure := m.registrations.close(nil)
	done := make(chan struct{})
	go func() {
		defer close(done)
		m.users.CloseAndWait()
		for _, d := range m.devices {
			failure = errors.Join(failure, d.close())
		}
	}()
	if err := memory.Await(ctx, done); err != nil {
		return err
	}
	return failure
}

// Device is an open device with the pooled resources of its transfers.
type Device struct {
	manager *Manager
	driver  Driver
	// A goroutine has a slot while it has one of workers.
	workerSlots chan struct{}
	workers     freeList[*worker]
	pinned      freeList[[]byte]
	scratch     scratchPool
	bounce      bouncePool

	gate *Gate
	// deferredCalls has the description of each call that runOrDefer has yet to make.
	deferredCalls sync.Map
	// blocksMu is held while blockScratch is allocated.
	blocksMu     sync.Mutex
	blockScratch Allocation

	mu      sync.Mutex
	imports map[importKey]*Import
}

func (d *Device) close() (err error) {
	d.gate.update(func() { delete(d.gate.unprepared, d) })
	d.gate.beginCall()
	defer d.gate.endCall()
	if d.blockScratch.Free != nil {
		err = d.blockScratch.Free()
	}
	return errors.Join(err, d.driver.Close())
}

// freeList is a stack that is safe for concurrent use.
type freeList[T any] struct {
	mu    sync.Mutex
	items []T
}

func (s *freeList[T]) put(item T) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.items = append(s.items, item)
}

func (s *freeList[T]) get() (item T, ok bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	last := len(s.items) - 1
	if last >= 0 {
		item, s.items = s.items[last], s.items[:last]
	}
	return item, last >= 0
}
