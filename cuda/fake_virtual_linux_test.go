package cuda

import (
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Physical memory and exportable pools are memory files, and a reservation is a range of real addresses, so that pieces are
// adjacent where they are mapped. A device address still differs from the real one.

const granularity = 2 << 20

// physical is an allocation of cuMemCreate, or a pool, as one process sees it.
type physical struct {
	fd, gpu, size            int
	isExportable, isImported bool
	// referenceCount counts the handles and mappings of an allocation.
	referenceCount int
	// accessMask has a bit for each GPU that has been given access to a pool.
	accessMask  uint
	wasExported bool
}

// mappedPiece is a part of a reservation.
type mappedPiece struct {
	handle        uintptr
	address, size uintptr
	hasAccess     bool
}

func getInode(fd int) uint64 {
	var status unix.Stat_t
	if unix.Fstat(fd, &status) != nil {
		return 0
	}
	return status.Ino
}

func (p *process) addPhysical(maker function, memory *physical) uintptr {
	if !memory.isImported {
		memory.fd = requireValue(unix.MemfdCreate("gpu", unix.MFD_CLOEXEC))
		requireNoError(unix.Ftruncate(memory.fd, int64(memory.size)))
		p.physicalByInode[getInode(memory.fd)] = memory
	}
	memory.referenceCount = 1
	return p.addResource(&resource{createdBy: maker, memory: memory})
}

func (p *process) releasePhysical(handle uintptr) {
	memory := p.objects[handle].memory
	memory.referenceCount--
	if memory.referenceCount == 0 {
		requireNoError(unix.Close(memory.fd))
		delete(p.objects, handle)
	}
}

func (p *process) findPhysical(handle uintptr, maker function) *physical {
	if t := p.objects[handle]; t != nil && t.createdBy == maker {
		return t.memory
	}
	return nil
}

func (p *process) importPhysical(maker function, fd int, result string, a arguments) result {
	original := p.physicalByInode[getInode(fd)]
	if original == nil {
		return p.reportMisuse("%s is not given an exported descriptor by value", symbols[a.f])
	}
	own := requireValue(unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0))
	a.set(result, p.addPhysical(maker, &physical{fd: own, gpu: original.gpu, size: original.size, isImported: true}))
	p.usage.opened++
	return success
}

func exportPhysical(memory *physical, result uintptr) result {
	if !memory.isExportable {
		return errorValue
	}
	memory.wasExported = true
	store(result, 4, uint64(requireValue(unix.FcntlInt(uintptr(memory.fd), unix.F_DUPFD_CLOEXEC, 0))))
	return success
}

// checkAccess checks the descriptors of a call that gives the current GPU access to memory.
func (p *process) checkAccess(a arguments, name string, gpu int, memory *physical) result {
	expected := accessDescriptor{location{locationDevice, int32(gpu)}, accessReadWrite}
	if a.get("count") != 1 || *pointerAt[accessDescriptor](a.get(name)) != expected {
		return p.reportMisuse("%s is given other access than the current GPU's", symbols[a.f])
	}
	if memory.gpu != gpu && p.noPeerAccess {
		return errorDevice
	}
	return success
}

// findPiece returns the piece of a reservation that has an address, or nil.
func (p *process) findPiece(address uintptr) *mappedPiece {
	for _, mapped := range p.mappings {
		for _, piece := range mapped.pieces {
			if address-piece.address < piece.size {
				return piece
			}
		}
	}
	return nil
}

// isAccessible reports whether a range of a mapping has memory that the GPU may access.
func (m *mapping) isAccessible(address, size uintptr) bool {
	var covered uintptr
	for _, piece := range m.pieces {
		if start, end := max(address, piece.address), min(address+size, piece.address+piece.size); piece.hasAccess && start < end {
			covered += end - start
		}
	}
	return !m.isReservation || covered == size
}

func (p *process) callVirtualAPI(a arguments, gpu int) result {
	for _, name := range []string{"flags", "offset"} {
		if a.index(name) >= 0 && a.get(name) != 0 {
			return p.reportMisuse("the %s of %s must be 0", name, symbols[a.f])
		}
	}
	for _, name := range []string{"handleType", "shHandleType"} {
		if a.index(name) >= 0 && a.get(name) != handleTypeDescriptor {
			return errorValue
		}
	}
	if a.index("size") >= 0 && (a.get("size") == 0 || a.get("size")%granularity != 0) {
		return errorValue
	}
	switch a.f {
	case cuMemCreate:
		properties := *pointerAt[allocationProperties](a.get("prop"))
		if properties.kind != allocationPinned || properties.location != (location{locationDevice, int32(gpu)}) {
			return errorValue
		}
		a.set("handle", p.addPhysical(a.f, &physical{gpu: gpu, size: int(a.get("size")),
			isExportable: properties.handleTypes == handleTypeDescriptor && !p.noDescriptors}))
	case cuMemRetainAllocationHandle:
		piece := p.findPiece(a.get("addr"))
		if piece == nil {
			return errorValue
		}
		p.objects[piece.handle].memory.referenceCount++
		a.set("handle", piece.handle)
	case cuMemImportFromShareableHandle:
		return p.importPhysical(cuMemCreate, int(a.get("osHandle")), "handle", a)
	case cuMemRelease, cuMemExportToShareableHandle:
		memory := p.findPhysical(a.get("handle"), cuMemCreate)
		if memory == nil {
			return p.reportMisuse("%s is given a handle that has been released", symbols[a.f])
		} else if a.f == cuMemExportToShareableHandle {
			return exportPhysical(memory, a.get("shareableHandle"))
		}
		p.releasePhysical(a.get("handle"))
	case cuMemAddressReserve:
		if a.get("size") > 1<<32 {
			return errorOutOfMemory
		}
		p.lastID++
		reserved := requireValue(unix.Mmap(-1, 0, int(a.get("size")), unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANON))
		mapped := p.mapBlock(&block{bytes: reserved, id: uint64(p.lastID), gpu: gpu, owner: p, isReservation: true})
		a.set("ptr", mapped.address)
	case cuMemAddressFree, cuMemMap, cuMemUnmap, cuMemSetAccess:
		return p.changeReservation(a, gpu)
	default:
		return p.callPoolAPI(a, gpu)
	}
	return success
}

func (p *process) changeReservation(a arguments, gpu int) result {
	address, size := a.get("ptr"), a.get("size")
	mapped, inside := p.findRange(address, size)
	if mapped == nil || !mapped.isReservation || (address-mapped.address)%granularity != 0 {
		return p.reportMisuse("%s is given a range that is not in a reservation", symbols[a.f])
	}
	remap := func(protection, flags, fd int) {
		requireValue(unix.MmapPtr(fd, 0, unsafe.Pointer(&inside[0]), size, protection, flags|unix.MAP_FIXED))
	}
	switch piece := p.findPiece(address); a.f {
	case cuMemAddressFree:
		if len(mapped.pieces) > 0 || len(inside) != len(mapped.bytes) {
			return p.reportMisuse("a reservation is freed in part, or while it has mappings")
		}
		p.mappings = slices.DeleteFunc(p.mappings, func(other *mapping) bool { return other == mapped })
		requireNoError(unix.Munmap(mapped.bytes))
	case cuMemMap:
		memory := p.findPhysical(a.get("handle"), cuMemCreate)
		if memory == nil || piece != nil || int(size) != memory.size {
			return errorValue
		}
		memory.referenceCount++
		remap(unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED, memory.fd)
		mapped.pieces = append(mapped.pieces, &mappedPiece{handle: a.get("handle"), address: address, size: size})
	case cuMemUnmap:
		if piece == nil || piece.address != address || piece.size != size || p.inUse(mapped) {
			return p.reportMisuse("cuMemUnmap is given part of a mapping, or one that a stream has work on")
		}
		remap(unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANON, -1)
		mapped.pieces = slices.DeleteFunc(mapped.pieces, func(other *mappedPiece) bool { return other == piece })
		p.releasePhysical(piece.handle)
	default:
		for next := address; next < address+size; next += piece.size {
			if piece = p.findPiece(next); piece == nil {
				return p.reportMisuse("cuMemSetAccess is given a range that is not fully mapped")
			}
			if r := p.checkAccess(a, "desc", gpu, p.objects[piece.handle].memory); r != success {
				return r
			}
			piece.hasAccess = true
		}
	}
	return success
}

func (p *process) callPoolAPI(a arguments, gpu int) result {
	switch a.f {
	case cuMemPoolCreate:
		properties := *pointerAt[poolProperties](a.get("poolProps"))
		if properties.kind != allocationPinned || properties.location != (location{locationDevice, int32(gpu)}) {
			return errorValue
		}
		a.set("pool", p.addPhysical(a.f, &physical{gpu: gpu, isExportable: properties.handleTypes == handleTypeDescriptor && !p.noDescriptors}))
		return success
	case cuMemPoolImportFromShareableHandle:
		// All imports of a pool have one handle.
		for handle, t := range p.objects {
			if t.createdBy == cuMemPoolCreate && t.memory.isImported && getInode(t.memory.fd) == getInode(int(a.get("handle"))) {
				t.memory.referenceCount++
				a.set("pool_out", handle)
				return success
			}
		}
		return p.importPhysical(cuMemPoolCreate, int(a.get("handle")), "pool_out", a)
	case cuMemPoolExportPointer:
		mapped, _ := p.find(a.get("ptr"), 1)
		if mapped == nil || mapped.address != a.get("ptr") || mapped.pool == 0 || !p.objects[mapped.pool].memory.wasExported {
			return p.reportMisuse("cuMemPoolExportPointer is not given an allocation of a pool that has been shared")
		}
		pointerAt[ipcHandle](a.get("shareData_out")).Reserved = mapped.handle()
		return success
	}
	pool := p.findPhysical(a.get("pool"), cuMemPoolCreate)
	if pool == nil {
		return p.reportMisuse("%s is not given a pool", symbols[a.f])
	}
	switch a.f {
	case cuMemPoolDestroy:
		if pool.isImported && slices.ContainsFunc(p.mappings, func(m *mapping) bool { return m.owner != p && m.isFromPool(pool) }) {
			return p.reportMisuse("an imported pool is destroyed before the allocations that were imported from it")
		}
		if pool.referenceCount == 1 && pool.accessMask&^(1<<pool.gpu) != 0 {
			return p.reportMisuse("a pool is destroyed with peer access, which the next pool with its handle would inherit")
		}
		p.releasePhysical(a.get("pool"))
	case cuMemPoolExportToShareableHandle:
		return exportPhysical(pool, a.get("handle_out"))
	case cuMemPoolSetAccess:
		if access := pointerAt[accessDescriptor](a.get("map")); access.flags == accessNone {
			if int(access.location.id) == pool.gpu {
				return errorDevice
			}
			pool.accessMask &^= 1 << access.location.id
			return success
		}
		r := p.checkAccess(a, "map", gpu, pool)
		pool.accessMask |= uint(boolToBit(r == success)) << gpu
		return r
	case cuMemAllocFromPoolAsync:
		mapped := p.allocate(int(a.get("bytesize")), gpu)
		mapped.pooled, mapped.pool, mapped.poolInode = true, a.get("pool"), getInode(pool.fd)
		a.set("dptr", mapped.address)
	default:
		return p.importPointer(a, gpu, pool)
	}
	return success
}

func (b *block) isFromPool(pool *physical) bool {
	return b.pool != 0 && b.poolInode == getInode(pool.fd)
}

func (p *process) importPointer(a arguments, gpu int, pool *physical) result {
	for _, b := range p.blocks {
		if b.pool == 0 || b.handle() != pointerAt[ipcHandle](a.get("shareData")).Reserved {
			continue
		}
		if !pool.isImported || !b.isFromPool(pool) || b.gpu != gpu && pool.accessMask&(1<<gpu) == 0 {
			return p.reportMisuse("an allocation is imported from another pool than its own, or from one that the GPU cannot access")
		}
		// The driver does not count repeated imports, so the first cuMemFree unmaps them all.
		if i := slices.IndexFunc(p.mappings, func(mapped *mapping) bool { return mapped.block == b }); i >= 0 {
			a.set("ptr_out", p.mappings[i].address)
			return success
		}
		b.importers++
		a.set("ptr_out", p.mapBlock(b).address)
		return success
	}
	return errorValue
}
