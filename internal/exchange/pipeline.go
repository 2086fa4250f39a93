package exchange

import (
	"slices"

	"github.com/weft/weft/internal/ordered"
)

// A pipeline has the long parts of one slice whose cells are scattered, such as the faces across an array's last dimension.
// The cells that they send and receive share cache lines and pages, but are too many to stay cached from Start to Wait.
// So Start packs them in chunks, and after each unpacks those of the same rows that the neighbors have packed by then.
//
// A sender counts the bytes that it has packed, over all steps, in the part's progress word in the inbox.
type pipeline struct {
	sends, receives         []*part
	rowCount, chunkRowCount int
}

const (
	// A chunk has about chunkCellCount cells of each part, whose cache lines fit in an L2 cache.
	chunkCellCount = 2048
	// Parts of fewer than minPipelineCellCount cells stay cached anyway.
	minPipelineCellCount = 4 * chunkCellCount
)

// pipelineState is that of a part.
type pipelineState struct {
	pipeline     *pipeline
	progressWord *uint64
	// unpackedRowCount is how many rows of a receive Start has unpacked.
	unpackedRowCount int
}

func (p *part) canJoinPipeline() bool {
	return p.neighbor != nil && p.neighbor.mapping != nil && p.runCount >= minPipelineCellCount && p.byParity[0].IsScattered()
}

// findPipelines groups the parts, which have their partners.
func (x *Exchange) findPipelines() {
	type group struct {
		first    *byte
		rowCount int
	}
	pipelines := map[group]*pipeline{}
	for i := range x.parts {
		p := &x.parts[i]
		if !p.canJoinPipeline() || p.partner != nil && !p.partner.canJoinPipeline() {
			continue
		}
		key, n := group{&p.Memory[0], p.byParity[0].CountRows()}, p.neighbor
		if pipelines[key] == nil {
			pipelines[key] = &pipeline{rowCount: key.rowCount, chunkRowCount: max(key.rowCount*chunkCellCount/p.runCount, 1)}
		}
		p.pipeline = pipelines[key]
		if p.IsSend {
			p.progressWord = getWord(n.mapping.Bytes, n.remote.getProgressOffset(p.position))
			p.pipeline.sends = append(p.pipeline.sends, p)
		} else {
			p.progressWord = getWord(x.segment.Bytes, n.local.getProgressOffset(p.position))
			p.pipeline.receives = append(p.pipeline.receives, p)
		}
	}
}

// runPipeline packs the sends of l that are due, and unpacks a prefix of its receives.
func (x *Exchange) runPipeline(l *pipeline) {
	unpackedRowCount, mayYield := 0, !x.team.Engine().MaySpin()
	for first := 0; first < l.rowCount; first += l.chunkRowCount {
		end := min(first+l.chunkRowCount, l.rowCount)
		for _, p := range l.sends {
			if p.isDue {
				x.copyRows(p, p.partner != nil && p.partner.isDue, first, end)
			}
		}
		for _, p := range l.sends {
			if p.isDue {
				x.publishProgress(p, end)
			}
		}
		mayYield = mayYield && x.yieldUntilArrived(l, end)
		if next := min(x.countArrivedRows(l), end); next > unpackedRowCount {
			ordered.AnnotateAcquire()
			for _, p := range l.receives {
				x.copyRows(p, p.partner != nil, unpackedRowCount, next)
			}
			unpackedRowCount = next
		}
	}
	for _, p := range l.sends {
		p.isDue = false
	}
	for _, p := range l.receives {
		p.unpackedRowCount = unpackedRowCount
	}
}

// yieldUntilArrived lets the neighbors on an oversubscribed host pack rowCount rows, and reports whether they did so soon.
func (x *Exchange) yieldUntilArrived(l *pipeline, rowCount int) bool {
	// A sender that has never published its progress may have no pipeline.
	isUnpublished := func(p *part) bool { return ordered.LoadAcquire(p.progressWord) == 0 }
	for attempt := 0; x.countArrivedRows(l) < rowCount; attempt++ {
		if attempt == maxYieldCount || slices.ContainsFunc(l.receives, isUnpublished) || !x.team.Engine().Yield() {
			return false
		}
	}
	return true
}

// copyRows copies the rows of p from first to end. If isFused is set, one of the calls for p and its partner copies both.
func (x *Exchange) copyRows(p *part, isFused bool, first, end int) {
	parity := x.step % 2
	switch {
	case !isFused:
		p.byParity[parity].RunRows(first, end)
	case p.isFirstPartner:
		p.byParity[parity].RunFusedRows(&p.partner.byParity[parity], first, end)
	}
}

// publishProgress tells the receiver of p that rowCount rows have been packed in this step.
func (x *Exchange) publishProgress(p *part, rowCount int) {
	ordered.AnnotateRelease()
	ordered.StoreRelease(p.progressWord, x.step*uint64(p.size)+uint64(p.size/p.pipeline.rowCount*rowCount))
}

// countArrivedRows returns how many rows of every receive of l have been packed in this step.
func (x *Exchange) countArrivedRows(l *pipeline) int {
	rowCount := l.rowCount
	for _, p := range l.receives {
		progress := ordered.LoadAcquire(p.progressWord)
		packedSize := min(max(int64(progress-x.step*uint64(p.size)), 0), int64(p.size))
		rowCount = min(rowCount, int(packedSize)/(p.size/l.rowCount))
	}
	return rowCount
}
