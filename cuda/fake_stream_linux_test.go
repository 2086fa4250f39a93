package cuda

import (
	"cmp"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

func (p *process) addResource(t *resource) uintptr {
	p.lastID++
	p.objects[p.lastID] = t
	return p.lastID
}

// callStreamAPI implements the stream, event and kernel functions.
func (p *process) callStreamAPI(a arguments, gpu int) result {
	valid := true
	named := func(name string, maker function) (t *resource) {
		if a.index(name) >= 0 {
			t = p.objects[a.get(name)]
			valid = valid && t != nil && t.createdBy == maker && (t.gpu == gpu || a.get(name) == 0)
		}
		return t
	}
	stream, event := cmp.Or(named("hStream", cuStreamCreate), named("stream", cuStreamCreate)), named("hEvent", cuEventCreate)
	module, kernel := named("hmod", cuModuleLoadData), named("f", cuModuleGetFunction)
	if !valid {
		return errorHandle
	}
	made := &resource{createdBy: a.f, gpu: gpu}
	switch a.f {
	case cuStreamCreate:
		if a.get("flags") != streamNonBlocking {
			return p.reportMisuse("a stream would wait for the user's default stream")
		}
		a.set("phStream", p.addResource(made))
	case cuEventCreate:
		a.set("phEvent", p.addResource(made))
	case cuModuleLoadData:
		made.program = compile(p.rewrite.Replace(unix.BytePtrToString(pointerAt[byte](a.get("image")))))
		a.set("module", p.addResource(made))
	case cuModuleGetFunction:
		made.program = module.program
		if made.program.name != unix.BytePtrToString(pointerAt[byte](a.get("name"))) {
			return errorNotFound
		}
		a.set("hfunc", p.addResource(made))
	case cuStreamDestroy, cuEventDestroy, cuModuleUnload:
		delete(p.objects, a.words[0])
	case cuStreamIsCapturing:
		a.set("captureStatus", uintptr(boolToBit(stream.isCapturing)))
	case cuStreamWaitValue32:
		address := a.get("addr") - mappedHostOffset
		if !p.isPinned(address, 4) || address%4 != 0 || a.get("flags") != waitValueAtLeast || stream.isCapturing {
			return p.reportMisuse("a stream waits for other than an aligned device address of pinned memory, or is being captured")
		}
		wait := task{run: func() error { return nil }, semaphore: pointerAt[uint32](address), value: uint32(a.get("value"))}
		stream.work = append(stream.work, wait)
	case cuEventRecord:
		event.stream, event.taskCount = stream, stream.taskCount+len(stream.work)
	case cuEventSynchronize:
		return p.runTasks(event.stream, event.taskCount)
	case cuStreamSynchronize:
		return p.runTasks(stream, stream.taskCount+len(stream.work))
	case cuCtxSynchronize:
		for _, t := range slices.Collect(maps.Values(p.objects)) {
			if t.createdBy == cuStreamCreate && len(t.work) > 0 {
				p.runTasks(t, t.taskCount+len(t.work))
			}
		}
	case cuLaunchKernel:
		return p.launch(a, stream, kernel.program)
	default:
		return p.startCopy(a, stream)
	}
	return success
}

func (j task) isBlocked() bool {
	return j.semaphore != nil && int32(atomic.LoadUint32(j.semaphore)-j.value) < 0
}

// runTasks runs a stream until it has run taskCount tasks in all. It releases the lock while the stream is blocked.
func (p *process) runTasks(stream *resource, taskCount int) result {
	if stream.released != nil {
		p.mu.Unlock()
		<-stream.released
		p.mu.Lock()
	}
	for stream.taskCount < taskCount {
		j := stream.work[0]
		if j.isBlocked() {
			p.mu.Unlock()
			time.Sleep(100 * time.Microsecond)
			p.mu.Lock()
			continue
		}
		stream.work = stream.work[1:]
		stream.taskCount++
		if err := j.run(); err != nil {
			p.reportMisuse("%v", err)
			return errorIllegalAddress
		}
	}
	return success
}

func (p *process) hasTask(matches func(task) bool) bool {
	for _, t := range p.objects {
		if slices.ContainsFunc(t.work, matches) {
			return true
		}
	}
	return false
}

func (p *process) hasBlockedStream() bool { return p.hasTask(task.isBlocked) }

func (p *process) inUse(mapped *mapping) bool {
	return p.hasTask(func(j task) bool { return slices.Contains(j.mappings, mapped) })
}

func (p *process) launch(a arguments, stream *resource, kernel *program) result {
	blocks, threads := a.get("gridDimX"), a.get("blockDimX")
	if blocks == 0 || threads == 0 || threads > 1024 || a.get("extra") != 0 ||
		a.get("gridDimY")*a.get("gridDimZ")*a.get("blockDimY")*a.get("blockDimZ") != 1 {
		return errorValue
	}
	values := make([]uint64, len(kernel.parameters))
	var mappings []*mapping
	for i := range values {
		values[i] = *pointerAt[uint64](*pointerAt[uintptr](a.get("kernelParams") + 8*uintptr(i)))
		if mapped, _ := p.find(uintptr(values[i]), 1); mapped != nil && mapped.gpu == stream.gpu {
			mappings = append(mappings, mapped)
		}
	}
	p.usage.launched++
	stream.work = append(stream.work, task{mappings: mappings, run: func() error {
		// Opening an IPC handle enables peer access. No other memory of another GPU is accessible.
		accessible := slices.DeleteFunc(slices.Clone(p.mappings), func(m *mapping) bool { return m.owner == p && m.gpu != stream.gpu })
		return kernel.run(int(blocks), int(threads), values, accessible)
	}})
	return success
}

// newUserStream returns a stream in which work waits until release is called.
func (p *process) newUserStream(work func()) (stream uintptr, release func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	t := &resource{createdBy: cuStreamCreate, released: make(chan struct{}),
		work: []task{{run: func() error { work(); return nil }}}}
	return p.addResource(t), sync.OnceFunc(func() { close(t.released) })
}
