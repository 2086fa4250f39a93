package algorithm

import "slices"

// A hierarchical collective runs within each host, and across hosts among their leaders (local rank 0). It takes the
// steps of both levels, and only leaders send between hosts. The multi-leader allreduce divides those bytes among a host's ranks.

// Level runs collectives on one level of a hierarchy, with algorithms of its own choice.
type Level interface {
	Barrier()
	Broadcast(buf []byte, root int)
	Reduce(dst, src []byte, root int)
	Allreduce(dst, src []byte)
	ReduceScatter(dst, src []byte, b Blocks)
	Gather(dst, src []byte, b Blocks, root int)
	Allgather(dst, src []byte, b Blocks)
}

// Hierarchy describes a team on several hosts, of which some have several ranks.
type Hierarchy struct {
	// Hosts lists the ranks of each host. Contiguous is set if those are consecutive.
	Hosts      [][]int
	Contiguous bool

	team *Comm
	// intraHost is this rank's host. interHost is the ranks with its localRank, or nil unless that is below minHostSize.
	intraHost, interHost            Level
	ownHost, localRank, minHostSize int
	hostOf                          []int
	// These are scratch space for Allgather.
	rankOffsets, hostOffsets []int
}

// NewHierarchy divides team by hosts. It calls newLevel for each level that this rank is in, that of its host first.
func NewHierarchy(team *Comm, hosts [][]int, ownHost int, newLevel func(Comm) Level) *Hierarchy {
	h := &Hierarchy{Hosts: hosts, team: team, ownHost: ownHost, hostOf: make([]int, team.Size), minHostSize: team.Size}
	for host, ranks := range hosts {
		h.minHostSize = min(h.minHostSize, len(ranks))
		for _, rank := range ranks {
			h.hostOf[rank] = host
		}
	}
	h.Contiguous = slices.IsSorted(h.hostOf)
	h.localRank = slices.Index(hosts[ownHost], team.Rank)
	h.intraHost = newLevel(Comm{team.State, h.localRank, len(hosts[ownHost]), hosts[ownHost]})
	if h.localRank < h.minHostSize {
		peers := make([]int, len(hosts))
		for host := range peers {
			peers[host] = hosts[host][h.localRank]
		}
		h.interHost = newLevel(Comm{team.State, ownHost, len(peers), peers})
	}
	return h
}

// Barrier gathers on each host, synchronizes the leaders, and broadcasts on each host.
func (h *Hierarchy) Barrier() {
	h.intraHost.Gather(nil, nil, Blocks{}, 0)
	if h.localRank == 0 {
		h.interHost.Barrier()
	}
	h.intraHost.Broadcast(nil, 0)
}

// Broadcast reaches the root's host, then the leaders, and then their hosts.
func (h *Hierarchy) Broadcast(buf []byte, root int) {
	rootHost := h.hostOf[root]
	if rootHost == h.ownHost {
		h.intraHost.Broadcast(buf, slices.Index(h.Hosts[rootHost], root))
	}
	if h.localRank == 0 {
		h.interHost.Broadcast(buf, rootHost)
	}
	if rootHost != h.ownHost {
		h.intraHost.Broadcast(buf, 0)
	}
}

// Reduce needs a dst on every rank, for its partial result.
func (h *Hierarchy) Reduce(dst, src []byte, root int) {
	h.intraHost.Reduce(dst, src, 0)
	if h.localRank == 0 {
		h.interHost.Reduce(dst, dst, h.hostOf[root])
	}
	h.team.transfer(dst, h.Hosts[h.hostOf[root]][0], root)
}

// Allreduce reduces on each host, then among the leaders, and broadcasts on each host.
func (h *Hierarchy) Allreduce(dst, src []byte) {
	h.intraHost.Reduce(dst, src, 0)
	if h.localRank == 0 {
		h.interHost.Allreduce(dst, dst)
	}
	h.intraHost.Broadcast(dst, 0)
}

// MultiLeaderAllreduce gives each local rank a block, which it reduces with the same local rank of the other hosts.
func (h *Hierarchy) MultiLeaderAllreduce(dst, src []byte) {
	b := DivideIntoBlocks(len(src), h.team.ElementSize, h.minHostSize)
	block := b.At(h.localRank).Of(dst)
	h.intraHost.ReduceScatter(block, src, b)
	if h.interHost != nil {
		h.interHost.Allreduce(block, block)
	}
	h.intraHost.Allgather(dst, block, b)
}

// Allgather gathers on each host, then among the leaders, and broadcasts on each host. Blocks are sorted by host meanwhile.
func (h *Hierarchy) Allgather(dst, src []byte, b Blocks) {
	sorted, first := dst, 0
	h.rankOffsets, h.hostOffsets = append(h.rankOffsets[:0], 0), append(h.hostOffsets[:0], 0)
	for host, ranks := range h.Hosts {
		if host == h.ownHost {
			first = len(h.rankOffsets) - 1
		}
		end := h.hostOffsets[host]
		for _, rank := range ranks {
			end += b.At(rank).Size()
			h.rankOffsets = append(h.rankOffsets, end)
		}
		h.hostOffsets = append(h.hostOffsets, end)
	}
	if !h.Contiguous {
		scratch := h.team.GetScratch(len(dst))
		defer scratch.Release()
		sorted = scratch.Bytes
	}
	h.intraHost.Gather(sorted, src, BlocksAt(h.rankOffsets[first:][:len(h.Hosts[h.ownHost])+1]), 0)
	if h.localRank == 0 {
		hostBlocks := BlocksAt(h.hostOffsets)
		h.interHost.Allgather(sorted, hostBlocks.At(h.ownHost).Of(sorted), hostBlocks)
	}
	h.intraHost.Broadcast(sorted, 0)
	for host := 0; host < len(h.Hosts) && !h.Contiguous && h.team.Err == nil; host++ {
		for _, rank := range h.Hosts[host] {
			sorted = sorted[h.team.Copy(b.At(rank).Of(dst), sorted):]
		}
	}
}
