package engine

import (
	"cmp"
	"errors"
	"slices"

	"github.com/weft/weft/internal/admission"
	"github.com/weft/weft/internal/wire"
)

// The ranks of a job are its first ones and the newcomers that Replace and Grow have admitted. The members of a new team learn
// of its newcomers from the agreement. Others need them only for the failure ring and the close token, and learn of them from
// the previous rank of that ring, ahead of the token.

var errFailedEarlier = errors.New("it failed before the team was made")

// initRanks adds the ranks that the job has when this one starts, and returns the members of the world team.
func (e *Engine) initRanks() (world []Address) {
	welcome := e.config.Welcome
	if welcome == nil {
		welcome = &admission.Welcome{FirstSize: e.config.Size}
		for rank := range e.config.Size {
			welcome.FirstRanks = append(welcome.FirstRanks, rank)
			welcome.Members = append(welcome.Members, Address{JobRank: rank})
		}
	}
	e.conns.firstSize = welcome.FirstSize
	first := make([]conn, len(welcome.FirstRanks))
	for i, rank := range welcome.FirstRanks {
		first[i] = conn{rank: rank, route: noRoute, isAdmitted: true}
		e.conns.ranks = append(e.conns.ranks, &first[i])
	}
	for _, process := range welcome.Newcomers {
		e.admitToJob(process)
	}
	e.teams.world.generation = welcome.Generation
	return welcome.Members
}

// findIndex returns the index in t.ranks that a job rank has, or would have.
func (t *connTable) findIndex(rank int) (index int, found bool) {
	return slices.BinarySearchFunc(t.ranks, rank, func(c *conn, rank int) int { return cmp.Compare(c.rank, rank) })
}

// getOrAdd returns the connection to a job rank, which this one may not have heard of yet.
func (t *connTable) getOrAdd(rank int) *conn {
	index, found := t.findIndex(rank)
	if !found {
		c := &conn{rank: rank, route: noRoute}
		if t.unknownFailedRanks[rank] {
			c = newFailedConn(rank, errReportedFailed)
		}
		// A loop over the old slice may be in progress.
		t.ranks = slices.Insert(slices.Clip(t.ranks), index, c)
	}
	return t.ranks[index]
}

// newFailedConn returns a connection to a job rank that has never had a link.
func newFailedConn(rank int, cause error) *conn {
	c := &conn{rank: rank, route: noRoute}
	c.err = peerFailure{cause, c}
	c.disconnected.Store(true)
	return c
}

// addNewcomer makes it possible to connect to a process, which may never be admitted.
func (e *Engine) addNewcomer(process admission.Process) *conn {
	c := e.conns.getOrAdd(process.JobRank)
	if c.address == nil {
		c.address = process.Address
		e.config.AddNewcomer(process)
	}
	return c
}

// admitToJob makes a process a rank of the job. maintainFailureRing must follow.
func (e *Engine) admitToJob(process admission.Process) {
	if c := e.addNewcomer(process); !c.isAdmitted {
		c.isAdmitted = true
		e.conns.newcomers = append(e.conns.newcomers, c)
	}
}

func (c *conn) isLiveRank() bool { return c.isAdmitted && c.err == nil }

// sendNewcomers tells next of the live newcomers that this rank has not told it of.
func (e *Engine) sendNewcomers(next *conn) {
	unsent := e.conns.newcomers[next.sentNewcomerCount:]
	next.sentNewcomerCount = len(e.conns.newcomers)
	for _, c := range unsent {
		if c.err == nil && c != next {
			e.sendControl(next, wire.Header{Meta: wire.Meta(wire.PeerJoined, wire.ControlChannel, 0), Word: uint64(c.rank)}, c.address)
		}
	}
}

func (e *Engine) onPeerJoined(from *conn, h wire.Header, body []byte) {
	if from.isExternal() || h.Word >= wire.JobRankLimit || h.Word < uint64(e.conns.firstSize) {
		e.failProtocol(from, h)
		return
	}
	e.admitToJob(admission.Process{JobRank: int(h.Word), Address: slices.Clone(body)})
	e.maintainFailureRing()
}
