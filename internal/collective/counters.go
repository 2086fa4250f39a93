package collective

import (
	"time"

	"github.com/weft/weft/internal/observe"
)

// workspaceCounts counts the calls that have used a group's workspace, by Kind.
type workspaceCounts [1 << kindBits]observe.CollectiveCount

func (c *workspaceCounts) addTo(totals map[string]observe.CollectiveCount) {
	for kind := range c {
		c[kind].AddTo(totals, Kind(kind).String())
	}
}

// runCounted is runAlgorithm, and counts and traces the call if it uses the workspace.
func (g *Group) runCounted(c *Call) {
	w := g.workspace.Load()
	if w == nil {
		g.runAlgorithm(c)
		return
	}
	var start time.Time
	if g.isTraced {
		g.isTraced, start = g.team.Engine().IsTracing(), time.Now()
	}
	round, size := w.Round(), c.measureBuffers()
	g.runAlgorithm(c)
	if w.Round() == round {
		return
	}
	g.counts[c.Kind].Count(size)
	if g.isTraced {
		g.team.Engine().TraceCollective(c.Kind.String(), size, start)
	}
}

// measureBuffers returns the size of the longer buffer, or in AlltoallSparse that of the source.
func (c *Call) measureBuffers() int {
	dstSize, srcSize := len(c.Dst), len(c.Src)
	switch {
	case c.Views != nil:
		dstSize, srcSize = sumSizes(c.Views.Dst), sumSizes(c.Views.Src)
	case c.Sparse != nil:
		for _, block := range c.Sparse.Src {
			srcSize += len(block.Data)
		}
	}
	return max(dstSize, srcSize)
}
