package cuda

import (
	"errors"
	"slices"
	"sync"
)

// The driver has one handle for all of a process's imports of a pool, and one mapping for all its imports of an allocation.
// The first cuMemFree removes that mapping, and cuMemPoolDestroy fails while the pool has one. So imports are counted here.

// poolImports holds the pools that a process has imported.
type poolImports struct {
	// mu is held during the driver's calls, so that no import finds a mapping that is about to be removed.
	mu       sync.Mutex
	byHandle map[uintptr]*importedPool
}

type importedPool struct {
	handle uintptr
	// referenceCount is the number of calls of cuMemPoolDestroy that the driver expects.
	referenceCount int
	// gpus has those that have been given access.
	gpus []int
	// pointers has an element for each import, so an allocation may have several.
	pointers []importedPointer
}

type importedPointer struct {
	exported ipcHandle
	address  uint64
}

// importFromPool returns the address of an allocation of the pool that fd refers to. releasePoolImport frees it.
func (d *gpuContext) importFromPool(fd int, exported ipcHandle) (*importedPool, importedPointer, error) {
	imports, pointer := &d.poolImports, importedPointer{exported: exported}
	imports.mu.Lock()
	defer imports.mu.Unlock()
	var handle uintptr
	if err := d.callInContext(cuMemPoolImportFromShareableHandle, &handle, fd, handleTypeDescriptor, 0); err != nil {
		return nil, pointer, err
	}
	pool := imports.byHandle[handle]
	if pool == nil {
		pool = &importedPool{handle: handle}
		imports.byHandle[handle] = pool
	}
	pool.referenceCount++
	err := d.grantPoolAccess(pool)
	if index := slices.IndexFunc(pool.pointers, func(p importedPointer) bool { return p.exported == exported }); index >= 0 {
		pointer = pool.pointers[index]
	} else if err == nil {
		err = d.callInContext(cuMemPoolImportPointer, &pointer.address, handle, &exported)
	}
	if err != nil {
		return nil, pointer, errors.Join(err, d.destroyPoolIfUnused(pool))
	}
	pool.pointers = append(pool.pointers, pointer)
	return pool, pointer, nil
}

func (d *gpuContext) grantPoolAccess(pool *importedPool) error {
	if slices.Contains(pool.gpus, d.index) {
		return nil
	}
	err := d.callInContext(cuMemPoolSetAccess, pool.handle, newAccessDescriptor(d.index, accessReadWrite), 1)
	if err == nil {
		pool.gpus = append(pool.gpus, d.index)
	}
	return err
}

func (d *gpuContext) releasePoolImport(pool *importedPool, pointer importedPointer) (err error) {
	d.poolImports.mu.Lock()
	defer d.poolImports.mu.Unlock()
	index := slices.Index(pool.pointers, pointer)
	pool.pointers = slices.Delete(pool.pointers, index, index+1)
	if !slices.ContainsFunc(pool.pointers, func(p importedPointer) bool { return p.address == pointer.address }) {
		err = d.callInContext(cuMemFree, pointer.address)
	}
	return errors.Join(err, d.destroyPoolIfUnused(pool))
}

func (d *gpuContext) destroyPoolIfUnused(pool *importedPool) (err error) {
	if len(pool.pointers) > 0 {
		return nil
	}
	delete(d.poolImports.byHandle, pool.handle)
	for _, index := range pool.gpus {
		// A later pool that reuses the handle would inherit the access. The call fails for the pool's own GPU.
		_ = d.callInContext(cuMemPoolSetAccess, pool.handle, newAccessDescriptor(index, accessNone), 1)
	}
	for range pool.referenceCount {
		err = errors.Join(err, d.callInContext(cuMemPoolDestroy, pool.handle))
	}
	return err
}
