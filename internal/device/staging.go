package device

import (
	"cmp"
	"context"

	"github.com/weft/weft/internal/memory"
)

// ChunkSize is the most bytes that are staged in host memory by one copy.
const ChunkSize = 512 << 10

// Chunk is host memory for staging. Getting and releasing one never calls the driver.
type Chunk struct {
	Bytes []byte
	// device is set if Bytes is its pinned memory, and pageable otherwise.
	device   *Device
	pageable *memory.Buffer
}

// GetChunk returns a chunk of size bytes, up to ChunkSize. It is pinned unless the device's pinned memory is all in use.
func (d *Device) GetChunk(size int) Chunk {
	if d.manager.beginUse() {
		if pinned, ok := d.pinned.get(); ok {
			return Chunk{Bytes: pinned[:size], device: d}
		}
		d.manager.users.End()
	}
	return GetPageableChunk(&d.manager.buffers, size)
}

// GetPageableChunk returns a chunk of size bytes from pool.
func GetPageableChunk(pool *memory.Pool, size int) Chunk {
	buffer := pool.Get(size)
	return Chunk{Bytes: buffer.Bytes, pageable: buffer}
}

// Release returns the memory of c, which may be the zero Chunk, and makes c that.
func (c *Chunk) Release() {
	if c.device != nil {
		c.device.pinned.put(c.Bytes[:ChunkSize])
		c.device.manager.users.End()
	} else if c.pageable != nil {
		c.pageable.Release()
	}
	*c = Chunk{}
}

// Download copies a span to dst, which is as long and should be a Chunk.
func (s Span) Download(ctx context.Context, dst []byte) error {
	if s.Region == nil {
		copy(dst, s.Host)
		return nil
	}
	return s.Region.run(ctx, func(w *worker) error { return w.Download(dst, s.Address()) })
}

// Upload is the inverse of Download.
func (s Span) Upload(ctx context.Context, src []byte) error {
	if s.Region == nil {
		copy(s.Host, src)
		return nil
	}
	return s.Region.run(ctx, func(w *worker) error { return w.Upload(s.Address(), src) })
}

// copyStaged copies between a span of a device and pageable memory that is as long. It uses two chunks, so that the
// device copies one while the CPU copies the other.
func (s Span) copyStaged(ctx context.Context, host []byte, isUpload bool) error {
	// Each worker is held for a bounded time, since other transfers wait for it.
	const maxSizePerRun = 32 * ChunkSize
	var err error
	for start := 0; start < s.Size && err == nil; start += maxSizePerRun {
		address, part := s.Address()+uint64(start), host[start:min(start+maxSizePerRun, s.Size)]
		err = s.Region.run(ctx, func(w *worker) error {
			for i := range min(len(w.chunks), (len(part)+ChunkSize-1)/ChunkSize) {
				w.chunks[i] = s.Region.Device.GetChunk(min(len(part), ChunkSize))
			}
			if isUpload {
				return w.uploadThrough(ctx, address, part)
			}
			return w.downloadThrough(ctx, part, address)
		})
	}
	return err
}

func (w *worker) uploadThrough(ctx context.Context, to uint64, src []byte) error {
	for i := 0; i*ChunkSize < len(src); i++ {
		staged := w.chunks[i%2].Bytes
		staged = staged[:copy(staged, src[i*ChunkSize:])]
		if i > 0 {
			if err := cmp.Or(w.Wait(), ctx.Err()); err != nil {
				return err
			}
		}
		if err := w.Upload(to+uint64(i*ChunkSize), staged); err != nil {
			return err
		}
	}
	return nil
}

func (w *worker) downloadThrough(ctx context.Context, dst []byte, from uint64) error {
	var previous []byte
	for i := 0; i*ChunkSize < len(dst); i++ {
		staged := w.chunks[i%2].Bytes[:min(len(dst)-i*ChunkSize, ChunkSize)]
		if err := w.Download(staged, from+uint64(i*ChunkSize)); err != nil {
			return err
		}
		copy(dst[i*ChunkSize-len(previous):], previous)
		if err := cmp.Or(w.Wait(), ctx.Err()); err != nil {
			return err
		}
		previous = staged
	}
	copy(dst[len(dst)-len(previous):], previous)
	w.hasWaited = true
	return nil
}
