package device

import (
	"cmp"
	"context"
	"encoding/binary"
	"fmt"

	"github.com/weft/weft/internal/layout"
)

// Noncontiguous device memory is copied by one kernel, which reads a table of blocks from the device. To or from the
// host, that kernel packs or unpacks a chunk in device memory, which one contiguous copy moves.

const (
	// BlockEntrySize is the size of an entry in a table of blocks: the destination, the source and the size, as
	// little-endian 64-bit words.
	BlockEntrySize = 24
	// maxBlockSize splits long runs, so that many groups of threads copy them.
	maxBlockSize = 64 << 10
	// workerScratchSize holds a table and then a packed chunk.
	workerScratchSize = 2 * ChunkSize
)

// AppendBlock appends an entry to a table of blocks.
func AppendBlock(table []byte, to, from uint64, size int) []byte {
	for _, word := range [...]uint64{to, from, uint64(size)} {
		table = binary.LittleEndian.AppendUint64(table, word)
	}
	return table
}

// Selection is the bytes of a span that a cursor has yet to cover.
type Selection struct {
	Span
	Cursor layout.Cursor
}

// TakeContiguous advances by size bytes and returns them, if they are contiguous. size is from 1 to Cursor.Left.
func (s *Selection) TakeContiguous(size int) (Span, bool) {
	offset, run := s.Cursor.PeekRun()
	if run < size {
		return Span{}, false
	}
	s.Cursor.SkipRun(size)
	return s.Slice(offset, offset+size), true
}

// Pack fills dst, of 1 to ChunkSize bytes, with the next bytes of s.
func (s *Selection) Pack(ctx context.Context, dst []byte) error {
	if s.Region == nil {
		s.Cursor.Pack(dst, s.Host)
		return nil
	}
	if run, ok := s.TakeContiguous(len(dst)); ok {
		return run.Download(ctx, dst)
	}
	return s.Region.runBlocks(ctx, func(b blockCopier) error {
		if err := b.copyRuns(ctx, runs{address: b.packed}, s.getRuns(), len(dst)); err != nil {
			return err
		}
		return b.Download(dst, b.packed)
	})
}

// Unpack is the inverse of Pack.
func (s *Selection) Unpack(ctx context.Context, src []byte) error {
	if s.Region == nil {
		s.Cursor.Unpack(s.Host, src)
		return nil
	}
	if run, ok := s.TakeContiguous(len(src)); ok {
		return run.Upload(ctx, src)
	}
	return s.Region.runBlocks(ctx, func(b blockCopier) error {
		if err := b.Upload(b.packed, src); err != nil {
			return err
		}
		return b.copyRuns(ctx, s.getRuns(), runs{address: b.packed}, len(src))
	})
}

// CopySelection copies between selections that are ready, and have equally many bytes left, which is not 0.
// One in a region that IsCopyOnly must be contiguous.
func CopySelection(ctx context.Context, dst, src *Selection) error {
	size := src.Cursor.Left()
	_, dstRun := dst.Cursor.PeekRun()
	_, srcRun := src.Cursor.PeekRun()
	switch {
	case dstRun == size && srcRun == size:
		to, _ := dst.TakeContiguous(size)
		from, _ := src.TakeContiguous(size)
		return Copy(ctx, to, from)
	case dst.Region == nil && src.Region == nil:
		layout.Copy(dst.Host, &dst.Cursor, src.Host, &src.Cursor)
		return nil
	case dst.Region == nil || src.Region == nil || !dst.Region.sharesKernelsWith(src.Region):
		return copyThroughChunk(ctx, dst, src)
	}
	if err := src.Region.Acquire(); err != nil {
		return err
	}
	defer src.Region.Release()
	return dst.Region.runBlocks(ctx, func(b blockCopier) error { return b.copyRuns(ctx, dst.getRuns(), src.getRuns(), size) })
}

// sharesKernelsWith reports whether one kernel can access both regions.
func (r *Region) sharesKernelsWith(other *Region) bool {
	return r.Device == other.Device && !r.IsCopyOnly && !other.IsCopyOnly
}

func copyThroughChunk(ctx context.Context, dst, src *Selection) (err error) {
	chunk := cmp.Or(dst.Region, src.Region).Device.GetChunk(min(src.Cursor.Left(), ChunkSize))
	defer chunk.Release()
	for src.Cursor.Left() > 0 && err == nil {
		packed := chunk.Bytes[:min(src.Cursor.Left(), ChunkSize)]
		err = src.Pack(ctx, packed)
		if err == nil {
			err = dst.Unpack(ctx, packed)
		}
	}
	return err
}

// runs iterates over the contiguous parts of device memory. With no cursor there is one, which starts at address.
type runs struct {
	address uint64
	cursor  *layout.Cursor
}

func (s *Selection) getRuns() runs { return runs{s.Address(), &s.Cursor} }

func (r *runs) peek() (address uint64, size int) {
	if r.cursor == nil {
		return r.address, maxBlockSize
	}
	offset, size := r.cursor.PeekRun()
	return r.address + uint64(offset), size
}

func (r *runs) skip(size int) {
	if r.cursor == nil {
		r.address += uint64(size)
	} else {
		r.cursor.SkipRun(size)
	}
}

// blockCopier is a worker with its scratch memory.
type blockCopier struct {
	*worker
	hostTable     []byte
	table, packed uint64
}

// runBlocks is run for work that copies blocks.
func (r *Region) runBlocks(ctx context.Context, submit func(blockCopier) error) error {
	return r.run(ctx, func(w *worker) error {
		scratch, err := r.Device.prepareBlockCopies()
		if err != nil {
			return err
		}
		scratch += uint64(w.index * workerScratchSize)
		w.chunks[0] = r.Device.GetChunk(ChunkSize)
		return submit(blockCopier{w, w.chunks[0].Bytes, scratch, scratch + ChunkSize})
	})
}

// prepareBlockCopies loads the kernel and allocates the workers' scratch memory on first use, and returns its address.
func (d *Device) prepareBlockCopies() (uint64, error) {
	d.blocksMu.Lock()
	defer d.blocksMu.Unlock()
	if d.blockScratch.Size > 0 {
		return d.blockScratch.Address, nil
	}
	err := d.driver.LoadCopyKernel()
	if err == nil {
		d.blockScratch, err = d.driver.Allocate(workerCount * workerScratchSize)
	}
	if err != nil {
		return 0, fmt.Errorf("preparing to copy blocks: %w", err)
	}
	return d.blockScratch.Address, nil
}

// copyRuns submits the copy of size bytes: one kernel for as many blocks as a table holds.
func (b blockCopier) copyRuns(ctx context.Context, dst, src runs, size int) error {
	for {
		table := b.hostTable[:0]
		for size > 0 && len(table)+BlockEntrySize <= len(b.hostTable) {
			to, dstRun := dst.peek()
			from, srcRun := src.peek()
			blockSize := min(dstRun, srcRun, size, maxBlockSize)
			table = AppendBlock(table, to, from, blockSize)
			dst.skip(blockSize)
			src.skip(blockSize)
			size -= blockSize
		}
		if err := b.Upload(b.table, table); err != nil {
			return err
		}
		if err := b.CopyBlocks(b.table, len(table)/BlockEntrySize); err != nil || size == 0 {
			return err
		}
		if err := cmp.Or(b.Wait(), ctx.Err()); err != nil {
			return err
		}
	}
}
