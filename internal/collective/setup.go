package collective

import (
	"cmp"
	"slices"

	"github.com/weft/weft/internal/arith"
	"github.com/weft/weft/internal/collective/algorithm"
	"github.com/weft/weft/internal/raw"
)

const (
	// A team is set up lazily: at call number setupCall, or at its first of setupSize bytes. Until then it has no
	// workspace, and uses the fewest connections. Two ranks gain less from a workspace, so they wait for pairSetupCall.
	setupCall, pairSetupCall, setupSize = 8, 256, 256 << 10
	// Checkpoints keep the ranks' sequence numbers close enough to be recovered from a tag.
	checkpointInterval = 1 << (sequenceBits - 2)
)

var maxUint64Operator = algorithm.Operator{Function: arith.Max.On(arith.Uint64), ElementSize: 8}

// Location is where a rank runs.
type Location struct {
	// SharedMemoryDomain is equal for the ranks that can share memory.
	Host, SharedMemoryDomain Digest
	// Oversubscribed is 1 if the host is oversubscribed, and otherwise 0.
	Oversubscribed uint64
}

// Partition groups the ranks that have the same label, and returns the index of the group
// that contains rank. Each group ascends, and the groups are in the order of their first ranks.
func Partition(locations []Location, rank int, getLabel func(Location) Digest) (groups [][]int, ownIndex int) {
	indexes := map[Digest]int{}
	for rank, location := range locations {
		label := getLabel(location)
		if _, found := indexes[label]; !found {
			indexes[label] = len(groups)
			groups = append(groups, nil)
		}
		groups[indexes[label]] = append(groups[indexes[label]], rank)
	}
	return groups, indexes[getLabel(locations[rank])]
}

// setupState tracks the set-up and checkpoints that precede some calls, and use their tags.
// Those depend only on the tag and on this state, so ranks that agree on a call agree on them too.
type setupState struct {
	// nextSequence is the number of the next call that has a checkpoint or the set-up.
	nextSequence uint64
	// tagDigest covers the tags of all calls, up to the current one.
	tagDigest            Digest
	hasLocations, isDone bool
	// needsWorkspace is set if Group.local can share memory, and has no workspace yet.
	needsWorkspace bool
}

func (g *Group) runSetupAndCheckpoint(c *Call, sequence uint64) {
	s := &g.setup
	due := sequence >= s.nextSequence
	if c.Kind == Close || due && s.isDone {
		g.runCheckpoint(sequence)
	}
	if c.Kind == Close {
		return
	}
	// A workspace costs less than connections between all pairs of many ranks.
	isDense := c.Kind == Alltoall || c.Kind == AlltoallV || c.Kind == AlltoallLayout
	due = due || c.Count*c.ElementSize >= setupSize || isDense && g.all.traits&upTo8Ranks == 0
	if !s.hasLocations && (due || c.Kind.Reduces()) {
		locations := make([]Location, g.all.Size)
		locations[g.all.Rank] = g.resources.Location
		g.all.BinomialAllgather(raw.Bytes(locations), algorithm.EqualBlocks(len(raw.Bytes(locations[:1])), len(locations)))
		if g.Err != nil {
			return
		}
		s.hasLocations = true
		s.needsWorkspace = g.setLocations(locations)
	}
	if due {
		g.stopMinimizingMessages()
		s.isDone, s.nextSequence = true, sequence+checkpointInterval
		if s.needsWorkspace {
			s.needsWorkspace = !g.createWorkspace(g.local)
		}
	}
}

// setLocations builds the hierarchy, if there is one. It reports whether the ranks of d.local can share memory.
func (d *dispatcher) setLocations(locations []Location) bool {
	hosts, ownHost := Partition(locations, d.all.Rank, func(l Location) Digest { return l.Host })
	d.oversubscribed = slices.ContainsFunc(locations, func(l Location) bool { return l.Oversubscribed != 0 })
	d.setHosts(hosts, ownHost)
	for rank := range d.local.Size {
		if locations[d.local.TeamRank(rank)].SharedMemoryDomain != locations[d.all.Rank].SharedMemoryDomain {
			return false
		}
	}
	return d.local.Size > 1
}

func (d *dispatcher) setHosts(hosts [][]int, ownHost int) {
	d.hostCount, d.ownHost = len(hosts), ownHost
	if len(hosts) > 1 && len(hosts) < d.all.Size {
		d.all.traits |= hasHierarchy
		d.hierarchy = algorithm.NewHierarchy(&d.all.Comm, hosts, ownHost, func(comm algorithm.Comm) algorithm.Level {
			d.levels = append(d.levels, new(d.newCommunicator(comm)))
			return d.levels[len(d.levels)-1]
		})
		d.local = d.levels[1]
	}
}

// stopMinimizingMessages allows algorithms with fewer steps but more messages, where ranks are not oversubscribed.
func (d *dispatcher) stopMinimizingMessages() {
	for _, c := range d.levels {
		if isInterHost := c != &d.all && c != d.local; isInterHost || !d.oversubscribed {
			c.traits &^= minimizeMessages
		}
	}
}

// runCheckpoint is a barrier that also checks that all ranks have made the same calls.
func (g *Group) runCheckpoint(sequence uint64) {
	extremes := []Digest{g.setup.tagDigest, ^g.setup.tagDigest}
	g.Operator = maxUint64Operator
	g.all.Allreduce(raw.Bytes(extremes), raw.Bytes(extremes))
	if g.Err != nil || extremes[0] == ^extremes[1] {
		return
	}
	if g.findMismatch() == nil {
		g.WaitForRevocation()
	}
	fallback := newMismatchError(sequence, "they made different calls before collective %d of the team", sequence)
	g.Err = cmp.Or(g.findMismatch(), fallback)
}
