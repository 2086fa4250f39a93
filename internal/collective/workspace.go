package collective

import (
	"log/slog"
	"os"

	"github.com/weft/weft/internal/arith"
	"github.com/weft/weft/internal/collective/algorithm"
	"github.com/weft/weft/internal/collective/shmem"
	"github.com/weft/weft/internal/engine"
	"github.com/weft/weft/internal/memory"
	"github.com/weft/weft/internal/raw"
	"github.com/weft/weft/internal/topology"
)

// maxWorkspaces bounds the workspaces of one endpoint. Further teams use messages, and try again at each checkpoint.
const maxWorkspaces = 16

// createWorkspace has rank 0 of c create the region, and every rank map it. It reports whether all could.
func (g *Group) createWorkspace(c *communicator) bool {
	count := g.resources.WorkspaceCount.Add(1)
	layout := shmem.NewLayout(c.Size, g.oversubscribed)
	var mapping *memory.Mapping
	var domains []topology.Domain
	if c.allreduceAnd(count <= maxWorkspaces && c.Size <= shmem.MaxRanks) {
		mapping = g.mapWorkspace(c, layout)
		if layout.HasTree() {
			domains = c.allgatherDomains()
		}
	}
	if !c.allreduceAnd(mapping != nil) {
		g.resources.WorkspaceCount.Add(-1)
		if mapping != nil {
			_ = mapping.Close() // The garbage collector unmaps it in any case.
		}
		return false
	}
	c.workspace = shmem.New(c.Comm, workspaceTeam{g}, layout, mapping.Bytes, domains, g.team.Engine().MaySpin())
	c.traits |= hasWorkspace
	g.mapping, g.counts, g.isTraced = mapping, new(workspaceCounts), g.team.Engine().IsTracing()
	g.team.SetCollectiveCounts(g.counts.addTo)
	g.workspace.Store(c.workspace)
	if g.freed.Load() {
		_ = g.Free() // The call fails in any case.
	}
	return true
}

// mapWorkspace returns nil if this rank cannot map the region, for any reason.
func (g *Group) mapWorkspace(c *communicator, layout shmem.Layout) (mapping *memory.Mapping) {
	var err error
	defer func() {
		if err != nil {
			g.team.Engine().Log(slog.LevelWarn, "collectives use messages, because no shared workspace can be mapped", "cause", err)
		}
	}()
	size, key := layout.RegionSize(), []uint64{0}
	if c.Rank == 0 {
		var segment *memory.Segment
		if segment, err = allocateRegion(layout); err == nil {
			defer segment.Detach() //nolint:errcheck // Rank 0 maps it like the others, so the workspace does not depend on it.
			binding := g.resources.Segments.Bind(segment, memory.Readable|memory.Writable, nil)
			defer g.team.Engine().Unbind(binding)
			key[0] = binding.Key.ID
		}
	}
	c.BinomialBroadcast(raw.Bytes(key), 0)
	if key[0] == 0 || c.Err != nil {
		return nil
	}
	file, err := g.resources.FetchFile(c.Ctx, g.team.Member(c.TeamRank(0)).JobRank(), key[0])
	if err == nil {
		mapping, err = mapRegion(file, layout, c.Rank)
		_ = file.Close() // Nothing was written through it.
	}
	c.BinomialGather(nil, nil, algorithm.Blocks{}, 0) // Rank 0 keeps the key until all have used it.
	if mapping == nil || len(mapping.Bytes) != size {
		return nil
	}
	return mapping
}

func allocateRegion(layout shmem.Layout) (*memory.Segment, error) {
	if layout.IsPacked() {
		return memory.Allocate(layout.RegionSize(), true)
	}
	return memory.AllocateSparse(layout.RegionSize())
}

// mapRegion first allocates the rank's own pages, if it has any, so that they are on its NUMA node.
func mapRegion(file *os.File, layout shmem.Layout, rank int) (*memory.Mapping, error) {
	for _, own := range layout.ListOwnRanges(rank) {
		if err := memory.AllocateRange(file, own.Start, own.Size()); err != nil {
			return nil, err
		}
	}
	return memory.NewMapping(file)
}

// allgatherDomains returns the socket, NUMA node and L3 cache to which each rank is bound.
func (c *communicator) allgatherDomains() []topology.Domain {
	mask, _ := topology.GetAffinity() // Without a mask, the domain is unknown.
	domains := make([]topology.Domain, c.Size)
	domains[c.Rank] = topology.FindDomain(os.DirFS("/"), mask)
	c.BinomialAllgather(raw.Bytes(domains), algorithm.EqualBlocks(len(raw.Bytes(domains[:1])), c.Size))
	return domains
}

func (c *communicator) allreduceAnd(value bool) bool {
	values := []bool{value}
	c.Operator = algorithm.Operator{Function: arith.And.On(arith.Uint8), ElementSize: 1}
	c.BinomialAllreduce(raw.Bytes(values), raw.Bytes(values))
	return values[0] && c.Err == nil
}

// workspaceTeam implements shmem.Team.
type workspaceTeam struct{ *Group }

func (t workspaceTeam) Yield() bool              { return t.team.Engine().Yield() }
func (t workspaceTeam) CollectiveErr() error     { return t.sequencer.Err() }
func (t workspaceTeam) MemberErr(rank int) error { return t.team.Member(rank).Err() }
func (t workspaceTeam) WakeMember(rank int)      { t.team.Member(rank).SendWakeup(0) }

func (t workspaceTeam) WaitUntil(sleeper engine.Sleeper, condition func() bool) error {
	t.armWatchdog()
	return t.waitUntil(t.Ctx, sleeper, condition)
}

func (t workspaceTeam) ExportBuffer(buf []byte) (key, offset uint64) {
	if binding, offset := t.resources.Segments.Locate(buf); binding != nil {
		return binding.Key.ID, offset
	}
	return 0, 0
}

func (t workspaceTeam) MapSegment(rank int, key uint64) *memory.Mapping {
	for {
		mapping, pending := t.resources.Mappings.Find(t.team.Member(rank).JobRank(), key)
		if pending == nil {
			return mapping
		}
		select {
		case <-pending:
		case <-t.Ctx.Done():
			t.Err = t.Ctx.Err()
			return nil
		}
	}
}
