package memory

import (
	"os"
	"runtime"
	"strings"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/weft/weft/internal/raw"
)

// pages is page-aligned memory of the Go heap, which may have a memory file
// mapped over it. A slice of it keeps its addresses from being reused, so a
// slice that outlives a segment neither faults nor reaches other memory.
type pages struct {
	bytes []byte
	// block is the start of the allocation, while a file is mapped over it.
	block *byte
	// skip is the offset of bytes in the allocation.
	skip int
}

// hugePageSize is the size of a huge page with 4 KiB base pages.
const hugePageSize = 2 << 20

// overlaidRanges maps the address of each range of the heap that has a file mapped over it to its length.
var overlaidRanges sync.Map

// isOverlaid reports whether the pages of buf, which is on the heap, may be replaced while it is alive.
func isOverlaid(buf []byte) bool {
	for start, length := range overlaidRanges.Range {
		if raw.Address(buf)-start.(uintptr) < length.(uintptr) { //nolint:forcetypeassert // newPages stores these types
			return true
		}
	}
	return false
}

// Unmap frees the result of Map, which must not be accessed afterwards.
func Unmap(mapped []byte) error {
	return unix.MunmapPtr(unsafe.Pointer(unsafe.SliceData(mapped)), uintptr(len(mapped)))
}

func roundToPages(size int) int { return (size + os.Getpagesize() - 1) &^ (os.Getpagesize() - 1) }

// chooseAlignment returns the address alignment that lets a file mapping of length bytes use huge pages.
func chooseAlignment(length int) int {
	if length >= hugePageSize {
		return hugePageSize
	}
	return os.Getpagesize()
}

// newPages returns length bytes, a whole number of pages: those of file, or private ones if it is nil.
func newPages(length int, file *os.File) (*pages, error) {
	if file == nil {
		heap := make([]byte, length+os.Getpagesize())
		skip := int(-raw.Address(heap)) & (os.Getpagesize() - 1)
		return &pages{bytes: heap[skip : skip+length : skip+length]}, nil
	}
	if err := reserveVMAs(overlayVMAs, totalVMALimit()); err != nil {
		return nil, err
	}
	alignment := chooseAlignment(length)
	heap := allocateUninitialized(length + alignment)
	skip := int(-raw.Address(heap)) & (alignment - 1)
	p := &pages{bytes: heap[skip : skip+length : skip+length], block: &heap[0], skip: skip}
	overlaidRanges.Store(raw.Address(p.bytes), uintptr(length))
	p.setFinalizer(false)
	if err := overlay(p.bytes, file); err != nil {
		return nil, err
	}
	return p, nil
}

// setFinalizer unmaps the file before the heap reuses the addresses. Unlike a cleanup, a finalizer runs while
// the memory is still allocated. If freeFile is set, it also frees the file's pages, which idle peers may still map.
func (p *pages) setFinalizer(freeFile bool) {
	skip, length := p.skip, len(p.bytes)
	runtime.SetFinalizer(p.block, nil)
	runtime.SetFinalizer(p.block, func(block *byte) {
		bytes := unsafe.Slice(block, skip+length)[skip:]
		// A finalizer cannot report an error.
		if freeFile {
			_ = Discard(bytes)
		}
		_ = overlay(bytes, nil)
		overlaidRanges.Delete(raw.Address(bytes))
		vmaCount.Add(-overlayVMAs)
	})
}

// allocateUninitialized returns heap memory with any contents. To clear it, as make does, would
// fault in every page just before a file replaces them. A Builder grows without clearing.
func allocateUninitialized(size int) []byte {
	var b strings.Builder
	b.Grow(size)
	b.WriteByte(0)
	return unsafe.Slice(unsafe.StringData(b.String()), size)
}

// detach replaces the file's pages by private ones that read as zero.
func (p *pages) detach() error {
	if p.block == nil {
		return nil
	}
	err := overlay(p.bytes, nil)
	if err == nil {
		runtime.SetFinalizer(p.block, nil)
		p.block = nil
		overlaidRanges.Delete(raw.Address(p.bytes))
		vmaCount.Add(-overlayVMAs)
	}
	return err
}

// splitControlPage divides the pages of a memory file into its control page and its data.
func splitControlPage(pages []byte) (*Control, []byte) {
	return (*Control)(unsafe.Pointer(&pages[0])), pages[os.Getpagesize():]
}
