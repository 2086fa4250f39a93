package device

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/weft/weft/internal/arith"
	"github.com/weft/weft/internal/memory"
)

// fakeDriver is a device with one allocation at a time, whose addresses are indexes in bytes.
type fakeDriver struct {
	Driver
	bytes       []byte
	eventResult chan error
	importErr   error
	// importCount is the number of open imports, and importsAtFree its value when the allocation was freed.
	importCount, importsAtFree atomic.Int32
}

func (d *fakeDriver) Allocate(size int) (Allocation, error) {
	d.bytes = make([]byte, size)
	export := func(send Sender) error { return send([]byte("handle"), NoDescriptor) }
	free := func() error {
		d.importsAtFree.Store(d.importCount.Load())
		return nil
	}
	return Allocation{Size: size, Export: export, Free: free}, nil
}

func (d *fakeDriver) Import(Receiver) (Allocation, error) {
	if d.importErr != nil {
		return Allocation{}, d.importErr
	}
	d.importCount.Add(1)
	free := func() error {
		d.importCount.Add(-1)
		return nil
	}
	return Allocation{Size: len(d.bytes), Free: free}, nil
}

func (*fakeDriver) RecordEvent(uintptr) (uintptr, error)    { return 0, nil }
func (d *fakeDriver) WaitForEvent(uintptr) error            { return <-d.eventResult }
func (*fakeDriver) GetGate() *Gate                          { return NewGate() }
func (*fakeDriver) AllocatePinned(size int) ([]byte, error) { return make([]byte, size), nil }
func (d *fakeDriver) NewQueue() (Queue, error)              { return &fakeQueue{driver: d}, nil }
func (*fakeDriver) Close() error                            { return nil }

// fakeQueue copies only in Wait, so a missing Wait gives wrong data.
type fakeQueue struct {
	Queue
	driver   *fakeDriver
	dst, src []byte
}

func (q *fakeQueue) Upload(to uint64, src []byte) error {
	q.dst, q.src = q.driver.bytes[to:], src
	return nil
}

func (q *fakeQueue) Download(dst []byte, from uint64) error {
	q.dst, q.src = dst, q.driver.bytes[from:]
	return nil
}

func (q *fakeQueue) Wait() error {
	copy(q.dst, q.src)
	return nil
}

// fixture is a region whose manager leases to itself.
type fixture struct {
	*Region
	driver   *fakeDriver
	progress chan struct{}
	warnings chan string
}

func newFixture(t *testing.T, size int) *fixture {
	f := &fixture{driver: &fakeDriver{eventResult: make(chan error)}, progress: make(chan struct{}, 8),
		warnings: make(chan string, 8)}
	segments := new(memory.Table)
	fetch := func(_ context.Context, _ int, id uint64) (*os.File, error) { return NewLease(segments, id), nil }
	fallbacks := &memory.FallbackLog{Warn: func(message string, args ...any) { f.warnings <- fmt.Sprint(message, args) }}
	m := NewManager(func(int) (Driver, error) { return f.driver, nil }, segments, fetch, fallbacks,
		func() { f.progress <- struct{}{} })
	t.Cleanup(func() { requireNoError(t, m.Close(context.WithoutCancel(t.Context()))) })
	var err error
	f.Region, err = m.NewRegion(0, func(d Driver) (Allocation, error) { return d.Allocate(size) })
	requireNoError(t, err)
	return f
}

func requireNoError(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestPipelineRoundTrip(t *testing.T) {
	for _, size := range []int{1, ChunkSize - 1, ChunkSize, ChunkSize + 1, 3*ChunkSize + 5} {
		f := newFixture(t, size+2)
		span, expected, got := f.Span().Slice(1, 1+size), make([]byte, size), make([]byte, size)
		_, _ = rand.NewChaCha8([32]byte{}).Read(expected)
		requireNoError(t, Copy(t.Context(), span, HostSpan(expected)))
		requireNoError(t, Copy(t.Context(), HostSpan(got), span))
		if !bytes.Equal(got, expected) || f.driver.bytes[0] != 0 || f.driver.bytes[size+1] != 0 {
			t.Errorf("a span of %d bytes differs, or bytes outside it changed", size)
		}
	}
}

func TestAtomicReturnsOldValue(t *testing.T) {
	f, old := newFixture(t, 8), make([]byte, 8)
	for range 2 {
		requireNoError(t, f.Span().Atomic(arith.Sum.On(arith.Uint64), binary.LittleEndian.AppendUint64(nil, 3), nil, old))
	}
	if old[0] != 3 || f.driver.bytes[0] != 6 {
		t.Errorf("got old value %d and new value %d, expected 3 and 6", old[0], f.driver.bytes[0])
	}
}

func TestRegionIsFreedAfterLastRelease(t *testing.T) {
	f := newFixture(t, 8)
	requireNoError(t, f.Acquire())
	f.BeginClose()
	canceled, cancel := context.WithCancel(t.Context())
	cancel()
	if !errors.Is(f.Acquire(), ErrRegionClosed) || f.WaitUntilFreed(canceled) == nil {
		t.Error("a closing region accepted a user, or was freed while in use")
	}
	f.Release()
	requireNoError(t, f.WaitUntilFreed(t.Context()))
}

func TestOrderedSpanWaitsForEvent(t *testing.T) {
	f := newFixture(t, 8)
	for _, result := range []error{nil, errors.New("kernel fault")} {
		requireNoError(t, f.OrderAfter(0))
		span := f.Span().Ordered()
		if span.Resolved() {
			t.Error("the span is resolved before its event")
		}
		f.driver.eventResult <- result
		<-f.progress
		if !span.Resolved() || span.Ready() != (result == nil) || !errors.Is(f.Err(), result) {
			t.Errorf("after event result %v, Ready is %t and Err is %v", result, span.Ready(), f.Err())
		}
	}
}

func TestOwnerRecallsLeaseBeforeFree(t *testing.T) {
	f := newFixture(t, 8)
	imported := f.Device.Import(1, f.Key)
	<-f.progress
	if !imported.Resolved() || imported.Region() == nil {
		t.Fatal("the import failed")
	}
	f.BeginClose()
	requireNoError(t, f.WaitUntilFreed(t.Context()))
	if count := f.driver.importsAtFree.Load(); count != 0 {
		t.Errorf("the memory was freed with %d open imports", count)
	}
}

func TestFailedImportIsLogged(t *testing.T) {
	f := newFixture(t, 8)
	f.driver.importErr = errors.New("no peer access")
	imported := f.Device.Import(1, f.Key)
	<-f.progress
	if warning := <-f.warnings; imported.Region() != nil || !strings.Contains(warning, "no peer access") {
		t.Errorf("got region %v and warning %q", imported.Region(), warning)
	}
}

// tableQueue records the blocks of each kernel, from the table as it is when Wait is called.
type tableQueue struct {
	Queue
	table       []byte
	blocks      []byte
	kernelCount int
}

func (q *tableQueue) Upload(_ uint64, table []byte) error {
	q.table = table
	return nil
}

func (q *tableQueue) CopyBlocks(_ uint64, count int) error {
	q.table = q.table[:count*BlockEntrySize]
	q.kernelCount++
	return nil
}

func (q *tableQueue) Wait() error {
	q.blocks, q.table = append(q.blocks, q.table...), nil
	return nil
}

func TestBlocksThatExceedOneTable(t *testing.T) {
	q, size := new(tableQueue), 5*maxBlockSize+1
	copier := blockCopier{worker: &worker{Queue: q}, hostTable: make([]byte, 2*BlockEntrySize+1)}
	requireNoError(t, errors.Join(copier.copyRuns(t.Context(), runs{address: 1 << 30}, runs{}, size), q.Wait()))
	var expected []byte
	for offset := 0; offset < size; offset += maxBlockSize {
		expected = AppendBlock(expected, uint64(1<<30+offset), uint64(offset), min(size-offset, maxBlockSize))
	}
	if q.kernelCount != 3 || !bytes.Equal(q.blocks, expected) {
		t.Errorf("%d kernels have copied the blocks % x, expected 3 and % x", q.kernelCount, q.blocks, expected)
	}
}
