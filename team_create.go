package weft

import (
	"cmp"
	"context"
	"slices"

	"github.com/weft/weft/internal/collective"
)

// Split is a collective that makes a new team of the members that give the same color, ordered by
// key and then by their rank in t. A member that gives a negative color joins none, and gets nil.
func (t *Team) Split(ctx context.Context, color, key int) (*Team, error) {
	return t.split(ctx, collective.Split, color, key)
}

// Duplicate is a collective that makes a new team of the same members, in the same order.
func (t *Team) Duplicate(ctx context.Context) (*Team, error) {
	return t.split(ctx, collective.Duplicate, 0, 0)
}

// SplitByHost is a collective that gives each member a new team of the members on its own host, in
// the same order as in t.
func (t *Team) SplitByHost(ctx context.Context) (*Team, error) {
	return t.split(ctx, collective.SplitByHost, int(t.endpoint.getLocation().Host>>1), 0)
}

func (t *Team) split(ctx context.Context, kind collective.Kind, color, key int) (*Team, error) {
	type entry struct {
		color, key int
		// teamID is the member's local ID for the new team.
		teamID uint32
	}
	core, all := t.endpoint.engine.NewTeam(), make([]entry, t.Size())
	err := runSetupAllgather(ctx, t, kind, all, entry{color, key, core.Address().Team})
	if err == nil {
		var ranks []int
		for rank, e := range all {
			if e.color == color {
				ranks = append(ranks, rank)
			}
		}
		slices.SortStableFunc(ranks, func(a, b int) int { return cmp.Compare(all[a].key, all[b].key) })
		getTeamID := func(i int) uint32 { return all[ranks[i]].teamID }
		collective.SetMembers(core, t.core, ranks, slices.Index(ranks, t.Rank()), getTeamID)
		err = t.collectives.Barrier(ctx)
	}
	if err != nil {
		collective.AbortTeamCreation(core, err)
		return nil, wrapError(kind.String(), err)
	}
	if color < 0 {
		core.Free(false)
		return nil, nil
	}
	return t.endpoint.newTeam(core), nil
}

// Translate returns the rank in another team of the member that has the given rank in t. It
// returns -1 and false if there is no such member, or it is not in the other team. Teams of
// different endpoints have no members in common. It is local.
func (t *Team) Translate(rank int, to *Team) (int, bool) {
	if to == nil || to.endpoint != t.endpoint || t.checkRank("rank", rank) != nil {
		return -1, false
	}
	to.byJobRankOnce.Do(func() {
		to.byJobRank = make(map[int]int, to.Size())
		for rank := range to.peers {
			to.byJobRank[to.core.Member(rank).JobRank()] = rank
		}
	})
	if translated, ok := to.byJobRank[t.core.Member(rank).JobRank()]; ok {
		return translated, true
	}
	return -1, false
}

// A Group is an ordered set of a team's ranks, from which [Group.Join] makes a new team. It is an
// immutable value, and making one is local. A group made from invalid arguments has no ranks; it
// passes its error on to those made from it, and to Join.
type Group struct {
	team  *Team
	ranks []int
	err   error
}

// Group returns the group of some ranks, in the order given. None may be repeated.
func (t *Team) Group(ranks ...int) Group {
	seen := make([]bool, t.Size())
	for _, rank := range ranks {
		if err := t.checkRank("rank", rank); err != nil {
			return Group{err: err}
		}
		if seen[rank] {
			return Group{err: newInvalidError("rank %d is in the group twice", rank)}
		}
		seen[rank] = true
	}
	return Group{team: t, ranks: slices.Clone(ranks)}
}

// Range returns the group of the ranks start, start+stride and so on, up to but
// not including end. If stride is negative they descend, to just above end.
func (t *Team) Range(start, end, stride int) Group {
	if stride == 0 {
		return Group{err: newInvalidError("the stride of a range cannot be 0")}
	}
	if end < -1 || end > t.Size() {
		return Group{err: newInvalidError("a range cannot end at %d in a team of %d", end, t.Size())}
	}
	var ranks []int
	step := max(-t.Size(), min(stride, t.Size())) // a longer one could overflow
	for rank := start; cmp.Compare(end, rank) == cmp.Compare(step, 0); rank += step {
		if err := t.checkRank("rank", rank); err != nil {
			return Group{err: err}
		}
		ranks = append(ranks, rank)
	}
	return Group{team: t, ranks: ranks}
}

// Size returns the number of ranks in the group.
func (g Group) Size() int { return len(g.ranks) }

// Ranks returns the group's ranks in its team. The one at index i has rank i in the team that Join makes.
func (g Group) Ranks() []int { return slices.Clone(g.ranks) }

// Err returns the error in the arguments that the group was made from, or nil.
func (g Group) Err() error { return wrapError("Group", g.check()) }

func (g Group) check() error {
	if g.err == nil && g.team == nil {
		return newInvalidError("the group is the zero Group")
	}
	return g.err
}

// Union returns the ranks of g, followed by those of other that are not in g. Both must belong to one team.
func (g Group) Union(other Group) Group {
	rest := other.Difference(g)
	if rest.err == nil {
		rest.ranks = slices.Concat(g.ranks, rest.ranks)
	}
	return rest
}

// Intersection returns the ranks of g that are in other. Both must belong to one team.
func (g Group) Intersection(other Group) Group { return g.filter(other, true) }

// Difference returns the ranks of g that are not in other. Both must belong to one team.
func (g Group) Difference(other Group) Group { return g.filter(other, false) }

func (g Group) filter(other Group, keepCommon bool) Group {
	if err := cmp.Or(g.check(), other.check()); err != nil {
		return Group{err: err}
	}
	if g.team != other.team {
		return Group{err: newInvalidError("the groups belong to different teams")}
	}
	inOther := make([]bool, g.team.Size())
	for _, rank := range other.ranks {
		inOther[rank] = true
	}
	g.ranks = slices.DeleteFunc(g.Ranks(), func(rank int) bool { return inOther[rank] != keepCommon })
	return g
}

// Join returns a new team of the group's ranks, once all of them have called it
// with the same ranks in the same order. A caller that is not in the group gets
// nil at once.
//
// It is not a collective of the old team: the other members may be busy or may have failed, and that
// team's collectives may have failed. Joins of different groups can overlap, so a member that joins
// another group is simply waited for. One that has failed, or has called the old team's Close, is a
// [*PeerError]. If ctx ends first, the collectives of the others' new team fail with [ErrAborted].
func (g Group) Join(ctx context.Context) (*Team, error) {
	if err := g.check(); err != nil {
		return nil, wrapError("Join", err)
	}
	newRank := slices.Index(g.ranks, g.team.Rank())
	if newRank < 0 {
		return nil, nil
	}
	core, err := g.team.collectives.CreateTeam(ctx, g.ranks, newRank)
	if err != nil {
		return nil, wrapError("Join", err)
	}
	return g.team.endpoint.newTeam(core), nil
}

// Locality divides the ranks of a team into groups. Each group is in ascending
// order, and the groups are in the order of their first ranks.
type Locality struct {
	// Hosts has a group for each host, and Hosts[Host] is the caller's.
	Hosts [][]int
	Host  int
	// Neighbourhoods has a group for each set of ranks that share memory, and
	// Neighbourhoods[Neighbourhood] is the caller's. A rank restricted to TCP is alone in its group.
	Neighbourhoods [][]int
	Neighbourhood  int
}

// Locality is a collective that reports which members share a host, and which share memory.
func (t *Team) Locality(ctx context.Context) (l Locality, err error) {
	all := make([]collective.Location, t.Size())
	if err := runSetupAllgather(ctx, t, collective.Locality, all, t.endpoint.getLocation()); err != nil {
		return l, wrapError("Locality", err)
	}
	l.Hosts, l.Host = collective.Partition(all, t.Rank(), func(p collective.Location) collective.Digest { return p.Host })
	l.Neighbourhoods, l.Neighbourhood = collective.Partition(all, t.Rank(),
		func(p collective.Location) collective.Digest { return p.SharedMemoryDomain })
	return l, nil
}

func (e *Endpoint) getLocation() (p collective.Location) {
	p.Host = p.Host.WithText(cmp.Or(e.config.Host, e.connector.Hostname()))
	p.SharedMemoryDomain = p.Host.WithText(e.connector.SharedMemoryDomain())
	if !e.engine.MaySpin() {
		p.Oversubscribed = 1
	}
	return p
}
