package cuda

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weft/weft"
	"github.com/weft/weft/internal/device"
	"github.com/weft/weft/internal/memory"
)

// exchange has rank 0 get from rank 1's segment and put to it, and rank 1 then send it.
func exchange(r rank, own testBuffer, seed int) (remote weft.Remote[byte]) {
	size := own.Len() / 2
	if r.Rank() == 1 {
		own.set(randomBytes(seed, 2*size))
		r.sendKey(own.segment.Bind(weft.ReadWrite))
		r.barrier()
		requireNoError(weft.SendBuffer(r.ctx, r.other, 0, own.Slice(0, size)))
		return remote
	}
	remote = r.receiveRemote()
	for range 3 {
		requireNoError(remote.GetBuffer(r.ctx, own.Slice(size, 2*size), size))
		requireNoError(remote.PutBuffer(r.ctx, 0, own.Slice(size, 2*size)))
	}
	r.barrier()
	requireValue(weft.RecvBuffer(r.ctx, r.other, 0, own.Buffer))
	requireEqualBytes(own.get()[:size], randomBytes(seed, 2*size)[size:], "what came back")
	return remote
}

func (r rank) wrapBuffer(address uintptr, size int) testBuffer {
	return r.wrapBufferOn(0, address, size)
}

func (r rank) wrapBufferOn(gpu int, address uintptr, size int) testBuffer {
	s := requireValue(r.Endpoint().DeviceSegmentAt(gpu, address, size))
	return testBuffer{Buffer: weft.OnDevice[byte](s), segment: s, gpu: r.gpu}
}

func TestImportLifetime(t *testing.T) {
	const rounds, size = 4, 1000
	j := newSharedMemoryJob(t)
	j.run(2, func(r rank) {
		var first uintptr
		for round := range rounds {
			// Another library's allocation, of which the segment is a part, has the same address each time.
			allocation := r.gpu.userAllocate(3*size, false)
			if round == 0 {
				first = allocation
			}
			own := r.wrapBuffer(allocation+size+1, size)
			remote := exchange(r, own, round)
			if r.Rank() == 1 {
				require(allocation == first, "the address was not reused")
				requireNoError(own.segment.Close(r.ctx))
				require(r.gpu.userFree(allocation) == 0, "the memory is still open in another process")
			}
			r.barrier()
			if r.Rank() == 0 {
				requireError(remote.PutBuffer(r.ctx, 0, own.Buffer), weft.ErrInvalid, "its segment is closed")
			}
		}
	})
	// Each round has one import for the key, and one for the message.
	if u := j.getUsage(); u.opened != 2*rounds || u.uploaded > 0 {
		t.Errorf("got %+v", u)
	}
}

func TestImportBetweenClientAndServer(t *testing.T) {
	m := newMachine(t)
	var ranks [2]rank
	var endpoints [2]*weft.Endpoint
	for i := range ranks {
		ranks[i] = rank{ctx: t.Context(), gpu: m.newProcess()}
		endpoints[i] = ranks[i].gpu.openEndpoint("shm")
	}
	listener := requireValue(endpoints[0].Listen("127.0.0.1:0"))
	var running sync.WaitGroup
	for i, r := range ranks {
		running.Go(func() {
			if i == 0 {
				r.Team = requireValue(listener.Accept(r.ctx))
			} else {
				r.Team = requireValue(endpoints[i].Dial(r.ctx, listener.Addr().String()))
			}
			r.other = r.Peer(1 - i)
			exchange(r, r.newDeviceBuffer(1000), 1)
			r.barrier()
			requireNoError(endpoints[i].Close(r.ctx))
		})
	}
	running.Wait()
	if u := m.getUsage(); u.opened != 2 || u.uploaded > 0 {
		t.Errorf("got %+v", u)
	}
}

func TestMemoryFreedBeforeSegmentClose(t *testing.T) {
	runPairOnEachTransport(t, func(r rank) {
		address := r.gpu.userAllocate(64, false)
		own := r.wrapBuffer(address, 64)
		r.gpu.userFree(address)
		requireError(weft.SendBuffer(r.ctx, r.other, 0, own.Buffer), weft.ErrInvalid, "was freed before")
		require(r.gpu.userAllocate(64, false) == address, "the address was not reused")
		requireError(weft.SendBuffer(r.ctx, r.other, 0, own.Buffer), weft.ErrInvalid, "was freed before")
		r.sendKey(own.segment.Bind(weft.ReadWrite))
		r.barrier()
	}, func(r rank) {
		requireError(r.receiveRemote().PutBuffer(r.ctx, 0, r.newDeviceBuffer(64).Buffer), weft.ErrInvalid, "closed")
		r.barrier()
	})
}

func TestFallbackWithoutIPC(t *testing.T) {
	const size = 200 << 10
	for _, c := range []struct{ oneProcess, pooled, noPeerAccess bool }{{oneProcess: true}, {pooled: true}, {noPeerAccess: true}} {
		t.Run(fmt.Sprintf("%+v", c), func(t *testing.T) {
			j := newSharedMemoryJob(t)
			j.gpus, j.oneProcess, j.noPeerAccess = 2, c.oneProcess, c.noPeerAccess
			j.run(2, func(r rank) {
				own := r.newDeviceBuffer(size)
				if c.pooled {
					own = r.wrapBuffer(r.gpu.userAllocate(size, true), size)
				}
				exchange(r, own, 1)
			})
			if u := j.getUsage(); u.opened > 0 || (u.uploaded == 0) != c.oneProcess {
				t.Errorf("got %+v", u)
			}
		})
	}
}

func TestRestrictedKeyGivesNoHandle(t *testing.T) {
	j := newSharedMemoryJob(t)
	j.runPair(func(r rank) {
		own, remote := r.newDeviceBuffer(64), r.receiveRemote()
		requireNoError(remote.GetBuffer(r.ctx, own.Buffer, 0))
		requireEqualBytes(own.get(), randomBytes(0, 64), "the get")
		requireError(remote.PutBuffer(r.ctx, 0, own.Buffer), weft.ErrInvalid, "does not allow writing")
		r.barrier()
	}, func(r rank) {
		r.sendKey(r.newDeviceBuffer(64).set(randomBytes(0, 64)).segment.Bind(weft.Readable))
		r.barrier()
	})
	if u := j.getUsage(); u.opened > 0 {
		t.Errorf("got %+v", u)
	}
}

func TestCloseWaitsForPeerCopy(t *testing.T) {
	copying, resume := make(chan struct{}), make(chan struct{})
	newSharedMemoryJob(t).runPair(func(r rank) {
		own, remote := r.newDeviceBuffer(64), r.receiveRemote()
		r.gpu.injectAt(cuStreamSynchronize, 1, func() result {
			close(copying)
			<-resume
			return success
		})
		requireNoError(remote.PutBuffer(r.ctx, 0, own.Buffer))
	}, func(r rank) {
		own := r.newDeviceBuffer(64)
		r.sendKey(own.segment.Bind(weft.ReadWrite))
		<-copying
		ctx, cancel := context.WithTimeout(r.ctx, 20*time.Millisecond)
		defer cancel()
		err := own.segment.Close(ctx)
		close(resume)
		requireError(err, context.DeadlineExceeded, "")
		requireNoError(own.segment.Close(r.ctx))
		require(own.get() == nil, "the memory has not been freed")
	})
}

// newFramework returns another library's access to the rank's driver.
func (r rank) newFramework() device.Framework {
	driver := requireValue(r.gpu.newOpener()(r.Rank() % r.gpu.gpus))
	r.gpu.tb.Cleanup(func() { requireNoError(driver.Close()) })
	return driver.(device.Framework)
}

var frameworkAllocators = map[string]func(device.Framework, int) (device.Allocation, error){
	"mapped": device.Framework.AllocateMapped, "pooled": device.Framework.AllocatePooled,
}

func TestFrameworkMemoryIsImported(t *testing.T) {
	// The segment starts in the second of four pieces.
	const offset, size = granularity + 4096, 2*granularity + 16
	type variant struct{ oneProcess, noDescriptors, noPeerAccess bool }
	for name, allocate := range frameworkAllocators {
		for c, warning := range map[variant]string{
			{}: "", {oneProcess: true}: "", {noDescriptors: true}: "cannot export", {noPeerAccess: true}: "cannot import",
		} {
			t.Run(fmt.Sprintf("%s%+v", name, c), func(t *testing.T) {
				j := newSharedMemoryJob(t)
				j.gpus, j.oneProcess, j.noDescriptors, j.noPeerAccess = 2, c.oneProcess, c.noDescriptors, c.noPeerAccess
				getLog := j.captureLogs(2)
				j.run(2, func(r rank) {
					allocation := requireValue(allocate(r.newFramework(), offset+size))
					own := r.wrapBufferOn(r.Rank(), uintptr(allocation.Address+offset), size)
					exchange(r, own, 1)
					requireNoError(errors.Join(own.segment.Close(r.ctx), allocation.Free()))
				})
				if u, log := j.getUsage(), getLog(); (u.uploaded == 0) != (warning == "") || !strings.Contains(log, warning) {
					t.Errorf("got %+v and the log %q", u, log)
				}
			})
		}
	}
}

func TestClosingASegmentKeepsOthersOfItsAllocation(t *testing.T) {
	const size = 1000
	for name, allocate := range frameworkAllocators {
		t.Run(name, func(t *testing.T) {
			j := newSharedMemoryJob(t)
			j.gpus = 2
			j.run(2, func(r rank) {
				allocation := requireValue(allocate(r.newFramework(), 2*size))
				var halves [2]testBuffer
				var remotes [2]weft.Remote[byte]
				for i := range halves {
					halves[i] = r.wrapBufferOn(r.Rank(), uintptr(allocation.Address)+uintptr(i*size), size)
					r.sendKey(halves[i].set(randomBytes(i, size)).segment.Bind(weft.ReadWrite))
					remotes[i] = r.receiveRemote()
				}
				own := r.newDeviceBuffer(size)
				for closedCount, half := range halves {
					for i := closedCount; i < len(remotes); i++ {
						requireNoError(remotes[i].GetBuffer(r.ctx, own.Buffer, 0))
						requireEqualBytes(own.get(), randomBytes(i, size), "half %d", i)
					}
					r.barrier()
					requireNoError(half.segment.Close(r.ctx))
					r.barrier()
				}
				requireNoError(allocation.Free())
			})
			if u := j.getUsage(); u.uploaded > 0 {
				t.Errorf("got %+v", u)
			}
		})
	}
}

func TestImportsLeakNoDescriptors(t *testing.T) {
	countDescriptors := func() int { return len(requireValue(os.ReadDir("/proc/self/fd"))) }
	newSharedMemoryJob(t).run(2, func(r rank) {
		framework := r.newFramework()
		r.barrier()
		initialCount := countDescriptors()
		r.barrier()
		for seed, name := range slices.Sorted(maps.Keys(frameworkAllocators)) {
			allocation := requireValue(frameworkAllocators[name](framework, granularity+2))
			own := r.wrapBuffer(uintptr(allocation.Address), allocation.Size)
			exchange(r, own, seed)
			requireNoError(errors.Join(own.segment.Close(r.ctx), allocation.Free()))
		}
		r.barrier()
		require(waitUntil(func() bool { return countDescriptors() <= initialCount }), "there were %d descriptors, and are %d",
			initialCount, countDescriptors())
		r.barrier()
	})
}

func TestCopyOfFrameworkMemoryBetweenGPUs(t *testing.T) {
	j := newSharedMemoryJob(t)
	j.gpus = 2
	j.run(1, func(r rank) {
		segment := requireValue(r.Endpoint().NewDeviceSegment(1, 16))
		second := testBuffer{Buffer: weft.OnDevice[byte](segment), segment: segment, gpu: r.gpu}
		for name, allocate := range frameworkAllocators {
			allocation := requireValue(allocate(r.newFramework(), 16))
			first := r.wrapBuffer(uintptr(allocation.Address), 16).set(randomBytes(0, 8))
			requireNoError(weft.CopyBuffer(r.ctx, second.Slice(0, 8), first.Slice(0, 8)))
			requireNoError(weft.CopyBuffer(r.ctx, first.Slice(8, 16), second.Slice(0, 8)))
			requireEqualBytes(first.get()[8:], randomBytes(0, 8), "the %s memory", name)
			requireNoError(errors.Join(first.segment.Close(r.ctx), allocation.Free()))
		}
	})
}

func TestMappedRangeWithAHoleIsRejected(t *testing.T) {
	newSharedMemoryJob(t).run(1, func(r rank) {
		framework := r.newFramework()
		allocation := requireValue(framework.AllocateMapped(3 * granularity))
		r.gpu.findPiece(uintptr(allocation.Address) + granularity).hasAccess = false
		requireError(dropValue(r.Endpoint().DeviceSegmentAt(0, uintptr(allocation.Address), allocation.Size)), weft.ErrInvalid, "not mapped")
		requireNoError(allocation.Free())
	})
}

func TestExportThatFailsMidwayIsStaged(t *testing.T) {
	j := newSharedMemoryJob(t)
	getLog := j.captureLogs(2)
	j.runPair(func(r rank) {
		own := r.newDeviceBuffer(8)
		requireNoError(r.receiveRemote().GetBuffer(r.ctx, own.Buffer, granularity))
		requireEqualBytes(own.get(), randomBytes(0, 8), "the get")
		r.barrier()
	}, func(r rank) {
		allocation := requireValue(r.newFramework().AllocateMapped(2 * granularity))
		own := r.wrapBuffer(uintptr(allocation.Address), allocation.Size)
		r.gpu.writeMemory(own.segment.Address()+granularity, randomBytes(0, 8))
		r.gpu.failAt(cuMemExportToShareableHandle, 2, errorOutOfMemory)
		r.sendKey(own.segment.Bind(weft.ReadWrite))
		r.barrier()
		requireNoError(errors.Join(own.segment.Close(r.ctx), allocation.Free()))
	})
	if log := getLog(); !strings.Contains(log, "could not export all") {
		t.Errorf("the log is %q", log)
	}
}

func TestDMABufCoversWholePages(t *testing.T) {
	p := newMachine(t).newProcess()
	devices := device.NewManager(p.newOpener(), new(memory.Table), nil, &memory.FallbackLog{Warn: func(string, ...any) {}}, nil)
	for _, isPooled := range []bool{false, true} {
		pageSize := uintptr(os.Getpagesize())
		address := uint64((p.userAllocate(int(3*pageSize), isPooled)+pageSize)/pageSize*pageSize + pageSize - 8)
		region := requireValue(devices.NewRegion(0, func(d device.Driver) (device.Allocation, error) { return d.Wrap(address, 16) }))
		exported, err := region.ExportDMABuf()
		if isPooled {
			requireError(err, nil, "exporting a dma-buf")
		} else {
			require(err == nil && exported.Offset == int(pageSize)-8 && exported.Size == 16, "got %+v and %v", exported, err)
			requireNoError(exported.File.Close())
		}
	}
	requireNoError(devices.Close(t.Context()))
}

// FuzzImport changes the fields of a valid export. An import that succeeds must lie within the memory that it has mapped.
func FuzzImport(f *testing.F) {
	for kind := range uint8(3) {
		for _, c := range [][2]uint64{{0, 64}, {0, granularity + 1}, {granularity, 1}, {1<<64 - 512, 512}, {8, 1<<64 - 1}} {
			f.Add(kind, c[0], c[1], uint64(granularity))
		}
		f.Add(kind, uint64(0), uint64(8), uint64(2*granularity))
	}
	f.Fuzz(func(t *testing.T, kind uint8, offset, size, mappedSize uint64) {
		m := newMachine(t)
		importer := m.newProcess()
		owner, peer := requireValue(m.newProcess().newOpener()(0)).(*gpuContext), requireValue(importer.newOpener()(0))
		allocators := []func(int) (device.Allocation, error){owner.Allocate, owner.AllocatePooled, owner.AllocateMapped}
		allocation := requireValue(allocators[kind%3](granularity))
		var messages [][]byte
		var fds []int
		requireNoError(requireValue(owner.Wrap(allocation.Address, granularity)).Export(func(message []byte, fd int) error {
			fd, _ = unix.Dup(fd)
			t.Cleanup(func() { _ = unix.Close(fd) })
			messages, fds = append(messages, message), append(fds, fd)
			return nil
		}))
		var header exportHeader
		requireValue(binary.Decode(messages[0], binary.LittleEndian, &header))
		header.Offset, header.Size, header.MappedSize = offset, size, mappedSize
		messages[0] = header.encode()
		index := -1
		imported, err := peer.Import(func() ([]byte, int, error) {
			if index++; index == len(messages) {
				return nil, device.NoDescriptor, io.EOF
			}
			return messages[index], fds[index], nil
		})
		if err == nil {
			require(size == 0 || importer.readMemory(uintptr(imported.Address), imported.Size) != nil, "%d bytes at %d were imported", size, offset)
			requireNoError(imported.Free())
		}
		require(err == nil || offset > 0 || size != 64 || mappedSize != granularity, "a valid export fails: %v", err)
		requireNoError(errors.Join(allocation.Free(), owner.Close(), peer.Close()))
	})
}
