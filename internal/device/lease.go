package device

import (
	"context"
	"os"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weft/weft/internal/memory"
	"github.com/weft/weft/internal/socketpair"
)

// A node-local peer imports device memory under a lease, which is a socket. The owner sends its export through it,
// and later a recall. The peer then finishes its copies, closes its import and closes the socket. Only then is the
// memory freed, so no import outlives it, and the kernel notifies each side if the other exits.

// NewLease returns the peer's end of a new lease on the segment with key id, or nil. The caller closes it.
func NewLease(segments *memory.Table, id uint64) *os.File {
	b := segments.Find(id)
	if b == nil || b.Key.Flags&memory.Importable == 0 {
		return nil
	}
	r := RegionOf(b.Segment)
	if r.Acquire() != nil {
		return nil
	}
	fds, err := socketpair.New(unix.SOCK_SEQPACKET)
	if err != nil {
		r.Release()
		return nil
	}
	ownerEnd, peerEnd := os.NewFile(uintptr(fds[0]), "lease"), os.NewFile(uintptr(fds[1]), "lease")
	go func() {
		defer r.Release()
		// Calls on the socket fail only if the peer has closed it, which ends the lease.
		if r.Export(func(message []byte, fd int) error { return sendMessage(ownerEnd, message, fd) }) != nil {
			_ = sendMessage(ownerEnd, []byte{exportFailed}, NoDescriptor)
		}
		stop := context.AfterFunc(r.closing, func() { _ = sendMessage(ownerEnd, []byte{recall}, NoDescriptor) })
		_, _ = ownerEnd.Read(make([]byte, 1))
		stop()
		_ = ownerEnd.Close()
	}()
	return peerEnd
}

// Import is a peer's device segment, opened on a local device.
type Import struct {
	// region is written before resolved is set.
	region   *Region
	resolved atomic.Bool
	// isDeferred is set once the import has had to wait for a held stream.
	isDeferred atomic.Bool
}

// Import returns the import of a rank's segment, and starts it on first use. It does not wait.
func (d *Device) Import(rank int, id uint64) *Import {
	d.mu.Lock()
	defer d.mu.Unlock()
	key := importKey{rank, id}
	i := d.imports[key]
	if i != nil {
		return i
	}
	i = new(Import)
	if d.manager.beginUse() {
		d.imports[key] = i
		go d.runImport(key, i)
	} else {
		i.resolved.Store(true)
	}
	return i
}

// Resolved reports whether the import has succeeded or failed, or must not be waited for because a stream is held.
func (i *Import) Resolved() bool { return i.resolved.Load() || i.isDeferred.Load() }

// Region returns the memory of an import that has succeeded, or nil if messages must be used.
func (i *Import) Region() *Region {
	if !i.resolved.Load() {
		return nil
	}
	return i.region
}

// runImport keeps an import for the duration of its lease, so one that the driver has refused is not retried.
func (d *Device) runImport(key importKey, i *Import) {
	m := d.manager
	defer m.users.End()
	resolve := func(err error) {
		if err != nil && !memory.IsPermanent(err) && m.closing.Err() == nil {
			m.fallbacks.Report("cannot import a peer's device segment; staging through host memory", err, "peer", key.rank)
		}
		i.resolved.Store(true)
		m.onProgress()
	}
	forget := func() {
		d.mu.Lock()
		defer d.mu.Unlock()
		delete(d.imports, key)
	}
	lease, err := m.fetch(m.closing, key.rank, key.id)
	if err != nil {
		forget()
		resolve(err)
		return
	}
	defer lease.Close() //nolint:errcheck // nothing was written to it
	defer context.AfterFunc(m.closing, func() { _ = lease.SetReadDeadline(time.Unix(1, 0)) })()

	reader := &leaseReader{lease: lease, fd: NoDescriptor}
	resolve(d.openImport(i, reader))
	reader.waitForEnd()
	forget()
	if i.region != nil {
		i.region.BeginClose()
		if err := i.region.WaitUntilFreed(context.Background()); err != nil {
			m.fallbacks.Report("cannot close the import of a peer's device segment, whose memory may stay allocated", err, "peer", key.rank)
		}
	}
}

// openImport sets i.region. It waits for each message outside the gate, since the owner may be stopped.
func (d *Device) openImport(i *Import, reader *leaseReader) error {
	isInCall := false
	endCall := func() {
		if isInCall {
			d.gate.endCall()
		}
	}
	defer endCall()
	allocation, err := d.driver.Import(func() (message []byte, fd int, err error) {
		endCall()
		message, fd, err = reader.receive()
		isInCall = true
		if !d.gate.tryBeginCall() {
			i.isDeferred.Store(true)
			d.manager.onProgress()
			d.gate.beginCall()
		}
		return message, fd, err
	})
	if err == nil {
		i.region = d.newRegion(allocation)
	}
	return err
}

type importKey struct {
	rank int
	id   uint64
}
