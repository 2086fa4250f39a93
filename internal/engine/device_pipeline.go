package engine

import (
	"sync"

	"github.com/weft/weft/internal/device"
	"github.com/weft/weft/internal/list"
	"github.com/weft/weft/internal/memory"
)

// pipelineDepth is the number of chunks that one transfer stages at a time.
const pipelineDepth = 4

// pipeline is the device memory of a send or receive, and a ring of chunks through which it is staged. Chunk i of the
// payload is in chunks[i%pipelineDepth]. The engine lock guards it, except for a chunk that the device is copying.
type pipeline struct {
	device.Span
	// op is nil once a send has finished.
	op     *op
	chunks [pipelineDepth]device.Chunk
	// stagedEnd is the offset up to which a send has been downloaded, or a receive has been cleared.
	stagedEnd int
	// fetcher may be set on a receive.
	fetcher Fetcher
	// A receive's offerNode is in deviceState.offered while isOffered is set. isBatched is set once another receive has taken
	// it from there. That one sets isFetched, without the lock, before batchCopy is done.
	offerNode                       list.Node[pipeline]
	isOffered, isBatched, isFetched bool
	batchCopy                       sync.WaitGroup
	// batch has the copies that this receive makes. Its slices are reused.
	batch fetchBatch

	// isCleared is set while a send may stream, and isDownloading while a goroutine runs download.
	isCleared, isDownloading bool
	// isCopying is set while that goroutine is in the driver. deferredSend is set if the send has finished meanwhile.
	isCopying    bool
	deferredSend *deferredSend
	// rewindCount lets download discard a chunk that was requested before a rewind.
	rewindCount int
	// read is set while a NIC reads the payload of a receive from sourceRegions, which is reused.
	read          *spanAccess
	sourceRegions []memory.Region
	// download is runDownloads, bound once so that starting it does not allocate.
	download func()
}

// newPipeline needs no lock.
func (e *Engine) newPipeline(s device.Span) *pipeline {
	p, _ := e.devices.pipelines.Get().(*pipeline)
	if p == nil {
		p = new(pipeline)
		p.download = func() { e.runDownloads(p) }
	}
	p.Span = s
	return p
}

// freePipeline needs no lock.
func (e *Engine) freePipeline(p *pipeline) {
	for i := range p.chunks {
		p.chunks[i].Release()
	}
	*p = pipeline{download: p.download, sourceRegions: p.sourceRegions, batch: p.batch}
	e.devices.pipelines.Put(p)
}

// getStaged returns the staging memory from an offset in the payload to the end of its chunk.
func (p *pipeline) getStaged(offset int) []byte {
	c := &p.chunks[offset/device.ChunkSize%pipelineDepth]
	if c.Bytes == nil {
		*c = p.Region.Device.GetChunk(min(p.Size, device.ChunkSize))
	}
	start := offset % device.ChunkSize
	return c.Bytes[start:min(device.ChunkSize, start+p.Size-offset)]
}

// getWindowEnd returns the offset up to which the ring has space, if the bytes before offset have left it.
func (p *pipeline) getWindowEnd(offset int) int {
	return min((offset/device.ChunkSize+pipelineDepth)*device.ChunkSize, p.Size)
}
