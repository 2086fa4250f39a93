package cuda

import (
	"bytes"
	"cmp"
	"crypto/sha512"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"
)

// block is an allocation.
type block struct {
	bytes []byte
	id    uint64
	gpu   int
	owner *process
	// userOwned is set if the test has allocated it, and pooled if it then has no IPC handle.
	userOwned, pooled bool
	importers         int
	// pool is the owner's handle of the pool that has it, if that is from cuMemPoolCreate.
	pool          uintptr
	poolInode     uint64
	isReservation bool
}

// mapping is a block at an address of one process.
type mapping struct {
	*block
	address uintptr
	// opens counts the times that another process's block has been opened here.
	opens  int
	pieces []*mappedPiece
}

// mappedHostOffset makes the device address of pinned memory differ from its host address.
const mappedHostOffset = 1 << 60

func (b *block) handle() [64]byte { return sha512.Sum512(fmt.Append(nil, os.Getpid(), b.id)) }

// mapFile returns the memory in a machine's directory that has a handle. A size above 0 makes it.
func (m *machine) mapFile(handle [64]byte, size int) []byte {
	path := filepath.Join(m.directory, fmt.Sprintf("%x", handle[:8]))
	if size > 0 {
		requireNoError(os.WriteFile(path, make([]byte, size), 0o600))
	}
	file := requireValue(os.OpenFile(path, os.O_RDWR, 0))
	mapped := requireValue(unix.Mmap(int(file.Fd()), 0, int(requireValue(file.Stat()).Size()), unix.PROT_READ|unix.PROT_WRITE,
		unix.MAP_SHARED))
	requireNoError(file.Close())
	return mapped
}

// mapBlock maps a block at the first free address, so that addresses are soon reused.
func (p *process) mapBlock(b *block) *mapping {
	const alignment = 256
	mapped, i := &mapping{block: b, address: p.baseAddress}, 0
	for ; i < len(p.mappings) && p.mappings[i].address < mapped.address+uintptr(len(b.bytes)+alignment); i++ {
		mapped.address = (p.mappings[i].address + uintptr(len(p.mappings[i].bytes)) + 2*alignment) &^ (alignment - 1)
	}
	p.mappings = slices.Insert(p.mappings, i, mapped)
	return mapped
}

// find returns some bytes of a device, or nil if they are not all in one mapping.
func (p *process) find(address, size uintptr) (*mapping, []byte) {
	if mapped, inside := p.findRange(address, size); mapped != nil && mapped.isAccessible(address, size) {
		return mapped, inside
	}
	return nil, nil
}

// findRange is find, but includes the parts of a reservation that are not accessible.
func (p *process) findRange(address, size uintptr) (*mapping, []byte) {
	for _, mapped := range p.mappings {
		if offset := address - mapped.address; offset < uintptr(len(mapped.bytes)) && size <= uintptr(len(mapped.bytes))-offset {
			return mapped, mapped.bytes[offset:][:size]
		}
	}
	return nil, nil
}

// fillBytes is used on new memory, most of which is never accessed again, and needs no shadow memory of the race detector.
//
//go:norace
func fillBytes(memory []byte, value byte) {
	for filled := copy(memory, []byte{value}); filled < len(memory); {
		filled += copy(memory[filled:], memory[:filled])
	}
}

func (p *process) allocate(size, gpu int) *mapping {
	p.lastID++
	b := &block{bytes: make([]byte, size), id: uint64(p.lastID), gpu: gpu, owner: p}
	fillBytes(b.bytes, 0xa5)
	if p.directory != "" {
		b.bytes = p.mapFile(b.handle(), size)
	}
	p.blocks[b.id] = b
	p.used += size
	return p.mapBlock(b)
}

func (p *process) unmap(mapped *mapping) result {
	if p.inUse(mapped) {
		return p.reportMisuse("memory is freed or closed while a stream has work on it")
	}
	p.mappings = slices.DeleteFunc(p.mappings, func(other *mapping) bool { return other == mapped })
	if mapped.owner != p {
		mapped.importers--
		return success
	}
	delete(p.blocks, mapped.id)
	p.used -= len(mapped.bytes)
	return success
}

func (t *resource) hasPinned(address, size uintptr) bool {
	return size <= uintptr(len(t.pinned)) && t.pinned != nil && address-addressOf(&t.pinned[0]) <= uintptr(len(t.pinned))-size
}

func (p *process) isPinned(address, size uintptr) bool {
	for _, t := range p.objects {
		if t.hasPinned(address, size) {
			return true
		}
	}
	return false
}

func (p *process) callMemoryAPI(a arguments, gpu int) result {
	switch a.f {
	case cuMemAlloc:
		size := int(a.get("bytesize"))
		if size == 0 {
			return errorValue
		} else if size > p.capacity-p.used {
			return errorOutOfMemory
		}
		a.set("dptr", p.allocate(size, gpu).address)
		return success
	case cuMemHostAlloc:
		pinned, err := unix.Mmap(-1, 0, int(a.get("bytesize")), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
		if err != nil {
			return errorOutOfMemory
		}
		p.objects[addressOf(&pinned[0])] = &resource{createdBy: a.f, pinned: pinned, isDeviceMapped: a.get("Flags")&hostAllocDeviceMap != 0}
		a.set("pp", addressOf(&pinned[0]))
		return success
	case cuMemHostGetDevicePointer:
		if t := p.objects[a.get("p")]; t == nil || !t.isDeviceMapped || a.get("Flags") != 0 {
			return errorValue
		}
		a.set("pdptr", a.get("p")+mappedHostOffset)
		return success
	case cuMemFreeHost:
		t := p.objects[a.get("p")]
		if t != nil && p.hasTask(func(j task) bool { return t.hasPinned(addressOf(j.semaphore), 4) || t.hasPinned(j.hostAddress, 1) }) {
			return p.reportMisuse("pinned memory is freed that a stream has yet to access")
		}
		delete(p.objects, a.get("p"))
		if t == nil || unix.Munmap(t.pinned) != nil {
			return p.reportMisuse("memory that is not pinned is freed")
		}
		return success
	case cuMemGetHandleForAddressRange:
		address, size, pageSize := a.get("dptr"), a.get("size"), uintptr(os.Getpagesize())
		if address%pageSize != 0 || size%pageSize != 0 || size == 0 || a.get("handleType") != rangeHandleDMABuf || a.get("flags") != 0 {
			return p.reportMisuse("a dma-buf of %d bytes at %#x is not aligned to pages, or has the wrong type or flags", size, address)
		}
		if mapped, _ := p.find(address, size); mapped == nil || mapped.pooled {
			return errorValue
		}
		store(a.get("handle"), 4, uint64(requireValue(unix.MemfdCreate("dma-buf", unix.MFD_CLOEXEC))))
		return success
	case cuPointerGetAttribute:
		return p.getAttribute(a)
	case cuIpcOpenMemHandle:
		return p.openHandle(a, gpu)
	}
	mapped, _ := p.find(a.get("dptr"), 1)
	switch {
	case mapped == nil || mapped.isReservation:
		return errorValue
	case a.f == cuMemGetAddressRange:
		a.set("pbase", mapped.address)
		a.set("psize", uintptr(len(mapped.bytes)))
	case mapped.address != a.get("dptr") || (mapped.owner != p && mapped.pool == 0) != (a.f == cuIpcCloseMemHandle):
		return p.reportMisuse("%s is not given the start of an allocation that it can take", symbols[a.f])
	case a.f == cuIpcGetMemHandle && mapped.pooled:
		return errorValue
	case a.f == cuIpcGetMemHandle:
		pointerAt[ipcHandle](a.get("pHandle")).Reserved = mapped.handle()
	case a.f == cuMemFree && mapped.owner == p && (mapped.importers > 0 || mapped.userOwned):
		return p.reportMisuse("memory is freed that is the user's, or that another process has open")
	default:
		mapped.opens--
		if mapped.opens <= 0 {
			return p.unmap(mapped)
		}
	}
	return success
}

func (p *process) getAttribute(a arguments) result {
	data := a.get("data")
	mapped, _ := p.find(a.get("ptr"), 1)
	switch attribute := a.get("attribute"); {
	case attribute == attributeMemoryType && p.isPinned(a.get("ptr"), 1):
		store(data, 4, memoryTypeHost)
	case mapped == nil:
		return errorValue
	case attribute == attributeMemoryType:
		store(data, 4, memoryTypeDevice)
	case attribute == attributeDeviceOrdinal:
		store(data, 4, uint64(mapped.gpu))
	case attribute == attributeBufferID:
		store(data, 8, mapped.id)
	case attribute == attributeRangeStart:
		store(data, 8, uint64(mapped.address))
	case attribute == attributeRangeSize:
		store(data, 8, uint64(len(mapped.bytes)))
	case attribute == attributePool:
		store(data, 8, uint64(mapped.pool))
	case attribute == attributeMappingBase && mapped.isReservation:
		store(data, 8, uint64(p.findPiece(a.get("ptr")).address))
	case attribute == attributeMappingSize && mapped.isReservation:
		store(data, 8, uint64(p.findPiece(a.get("ptr")).size))
	default:
		return p.reportMisuse("the attribute %d is not known", attribute)
	}
	return success
}

func (p *process) openHandle(a arguments, gpu int) result {
	for _, b := range p.blocks {
		switch {
		case b.handle() != pointerAt[ipcHandle](a.get("handle")).Reserved:
			continue
		case b.owner == p || a.get("Flags") != ipcLazyPeerAccess:
			p.reportMisuse("a process opens its own handle, or gives the wrong flags")
			return errorContext
		case b.gpu != gpu && p.noPeerAccess:
			return errorPeerAccess
		}
		var mapped *mapping
		if i := slices.IndexFunc(p.mappings, func(mapped *mapping) bool { return mapped.block == b }); i >= 0 {
			mapped = p.mappings[i]
		} else {
			mapped = p.mapBlock(b)
			b.importers++
		}
		mapped.opens++
		p.usage.opened++
		a.set("pdptr", mapped.address)
		return success
	}
	if p.directory == "" {
		return p.reportMisuse("a handle is opened that names no memory")
	}
	p.usage.opened++
	a.set("pdptr", p.mapBlock(&block{bytes: p.mapFile(pointerAt[ipcHandle](a.get("handle")).Reserved, 0), gpu: gpu}).address)
	return success
}

func (p *process) startCopy(a arguments, stream *resource) result {
	var j task
	var ends [2][]byte
	size := a.words[max(a.index("ByteCount"), a.index("N"))]
	for i, end := range [...]struct{ device, host, context string }{
		{"dstDevice", "dstHost", "dstContext"}, {"srcDevice", "srcHost", "srcContext"},
	} {
		if a.index(end.host) >= 0 {
			ends[i], j.hostAddress = bytesAt(a.get(end.host), int(size)), a.get(end.host)
			if !p.isPinned(a.get(end.host), size) {
				p.usage.pageable += int(size)
			}
		} else if a.index(end.device) >= 0 {
			mapped, inside := p.find(a.get(end.device), size)
			if mapped == nil || size == 0 {
				return p.reportMisuse("%s is given %d bytes that are not all in one allocation", symbols[a.f], size)
			}
			switch isOwn := mapped.owner == p; {
			case a.f == cuMemcpyPeerAsync && isOwn && a.get(end.context) != uintptr(contextBase+mapped.gpu):
				return p.reportMisuse("%s is not the context of %s", end.context, end.device)
			case a.f != cuMemcpyPeerAsync && isOwn && mapped.gpu != stream.gpu && (mapped.isReservation || mapped.pooled):
				return p.reportMisuse("%s is given mapped or pooled memory of another GPU, to which it has no access", symbols[a.f])
			}
			ends[i], j.mappings = inside, append(j.mappings, mapped)
		}
	}
	switch a.f {
	case cuMemcpyHtoDAsync:
		p.usage.uploaded += int(size)
	case cuMemcpyDtoHAsync:
		p.usage.downloaded += int(size)
	case cuMemcpyDtoDAsync, cuMemcpyPeerAsync:
		if x, y := addressOf(&ends[0][0]), addressOf(&ends[1][0]); x < y+size && y < x+size {
			return p.reportMisuse("the ends of a copy overlap")
		}
		p.usage.copied += int(size)
	}
	j.run = func() error {
		copy(ends[0], ends[1])
		return nil
	}
	if a.f == cuMemsetD8Async {
		value := byte(a.get("uc"))
		j.run = func() error {
			fillBytes(ends[0], value)
			return nil
		}
	}
	stream.work = append(stream.work, j)
	return success
}

// These methods simulate another library, or a user's kernel.

func (p *process) userAllocate(size int, pooled bool) uintptr {
	p.mu.Lock()
	defer p.mu.Unlock()
	mapped := p.allocate(size, 0)
	mapped.userOwned, mapped.pooled = true, pooled
	return mapped.address
}

// userFree returns how many other processes still had the memory open.
func (p *process) userFree(address uintptr) (importers int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	mapped, _ := p.find(address, 1)
	p.unmap(mapped)
	return mapped.importers
}

func (p *process) readMemory(address uintptr, size int) []byte {
	p.mu.Lock()
	defer p.mu.Unlock()
	_, inside := p.find(address, uintptr(size))
	return bytes.Clone(inside)
}

func (p *process) writeMemory(address uintptr, data []byte) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.writeMemoryLocked(address, data)
}

func (p *process) writeMemoryLocked(address uintptr, data []byte) {
	_, inside := p.find(address, uintptr(cmp.Or(len(data), 1)))
	copy(inside, data)
}
