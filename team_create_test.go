package weft_test

import (
	"context"
	"math"
	"slices"
	"testing"
	"time"

	"github.com/weft/weft"
)

func TestSplit(t *testing.T) {
	runOnTransports(t, []int{5}, func(r rank) {
		team := requireValue(r.Split(r.ctx, []int{1, 0, 1, -1, 1}[r.Rank()], -r.Rank()))
		if r.Rank() == 3 {
			require(team == nil, "opting out returned a team")
			return
		}
		members := make([]int, team.Size())
		requireNoError(weft.Allgather(r.ctx, team, members, []int{r.Rank()}))
		require(slices.Equal(members, []int{4, 2, 0}) || slices.Equal(members, []int{1}), "members %v", members)
		require(members[team.Rank()] == r.Rank(), "rank %d in %v", team.Rank(), members)

		// The same tag on two teams does not collide.
		requireNoError(weft.Send(r.ctx, r.Peer(members[0]), 1, []int{-1}))
		requireNoError(weft.Send(r.ctx, team.Peer(0), 1, []int{team.Rank()}))
		for i := 0; i < team.Size() && team.Rank() == 0; i++ {
			got := []int{0}
			require(requireValue(weft.Recv(r.ctx, team.Any(), 1, got)).From == got[0], "got %v", got)
		}
		pending := weft.StartRecv(team.Any(), 2, []int{0})
		requireNoError(team.Close(r.ctx))
		requireError(dropValue(pending.Wait(r.ctx)), weft.ErrClosed, "team")
		requireError(team.Barrier(r.ctx), weft.ErrClosed)
		requireError(weft.Send(r.ctx, team.Peer(0), 1, members), weft.ErrClosed)
	})
}

// requireWorldRanks returns the ranks in the world of a team's members.
func (r rank) requireWorldRanks(team *weft.Team) []int {
	members := make([]int, team.Size())
	requireNoError(weft.Allgather(r.ctx, team, members, []int{r.Rank()}))
	return members
}

func TestDuplicateSplitByHostAndTranslate(t *testing.T) {
	runOnTransports(t, []int{5}, func(r rank) {
		duplicate := requireValue(r.Duplicate(r.ctx))
		require(slices.Equal(r.requireWorldRanks(duplicate), []int{0, 1, 2, 3, 4}), "the duplicate has other members")
		host := requireValue(duplicate.SplitByHost(r.ctx))
		members := r.requireWorldRanks(host)
		require(slices.Equal(members, [][]int{{0, 2, 4}, {1, 3}}[r.Rank()%2]), "the host has %v", members)
		locality := requireValue(r.Locality(r.ctx))
		require(slices.Equal(locality.Hosts[locality.Host], members), "the hosts are %v", locality.Hosts)
		for rank := -1; rank <= r.Size(); rank++ {
			got, found := r.Translate(rank, host)
			require(got == slices.Index(members, rank) && found == (got >= 0),
				"rank %d is %d, %v among %v", rank, got, found, members)
		}
		back, _ := host.Translate(host.Rank(), duplicate)
		require(back == r.Rank(), "rank %d came back as %d", r.Rank(), back)
		requireNoError(duplicate.Close(r.ctx))
		requireNoError(host.Close(r.ctx))
	}, withHosts([]int{0, 1, 0, 1, 0}))
}

func TestGroups(t *testing.T) {
	runRanks(t, 6, func(r rank) {
		requireRanks := func(g weft.Group, expected ...int) {
			require(g.Err() == nil && slices.Equal(g.Ranks(), expected) && g.Size() == len(expected),
				"got %v, %v, expected %v", g.Ranks(), g.Err(), expected)
		}
		odd, some := r.Range(1, 6, 2), r.Group(5, 0, 1)
		requireRanks(odd, 1, 3, 5)
		requireRanks(r.Range(5, -1, -3), 5, 2)
		requireRanks(r.Range(2, 2, 1))
		requireRanks(r.Range(1, 6, math.MaxInt), 1)
		requireRanks(odd.Union(some), 1, 3, 5, 0)
		requireRanks(some.Intersection(odd), 5, 1)
		requireRanks(odd.Difference(some), 3)
		requireError(r.Group(1, 1).Err(), weft.ErrInvalid, "rank 1", "twice")
		requireError(odd.Union(r.Group(6)).Err(), weft.ErrInvalid, "rank 6")
		requireError(r.Range(0, 7, 1).Err(), weft.ErrInvalid, "7")
		requireError(r.Range(-1, 3, 1).Err(), weft.ErrInvalid, "rank -1")
		requireError(dropValue(r.Range(0, 3, 0).Join(r.ctx)), weft.ErrInvalid, "stride")
		requireError(dropValue(weft.Group{}.Join(r.ctx)), weft.ErrInvalid)
		requireError(odd.Difference(requireValue(r.Duplicate(r.ctx)).Group(1)).Err(), weft.ErrInvalid, "different teams")

		for _, g := range []weft.Group{some, odd, some, r.Group(4), r.Range(5, -1, -1)} {
			team := requireValue(g.Join(r.ctx))
			require((team != nil) == slices.Contains(g.Ranks(), r.Rank()), "joining %v returned %v", g.Ranks(), team)
			if team != nil {
				require(slices.Equal(r.requireWorldRanks(team), g.Ranks()), "the team of %v has other members", g.Ranks())
				requireNoError(team.Close(r.ctx))
			}
		}
	})
}

func TestSurvivorsJoinAGroupAfterCollectivesFail(t *testing.T) {
	runOnTransports(t, []int{5}, func(r rank) {
		if r.Rank() == 0 {
			r.crashIgnoringError()
			return
		}
		requireError(r.Barrier(r.ctx), nil)
		requirePeerError(dropValue(r.Group(3, 1, 0, 2, 4).Join(r.ctx)), 0)
		team := requireValue(r.Range(1, 5, 1).Join(r.ctx))
		require(slices.Equal(r.requireWorldRanks(team), []int{1, 2, 3, 4}), "the survivors have another team")
	})
}

func TestCanceledJoinFailsOnTheOtherMembers(t *testing.T) {
	runOnTransports(t, []int{3}, func(r rank) {
		all := r.Range(0, 3, 1)
		if r.Rank() == 1 {
			requireError(dropValue(all.Join(r.cancelAfter(time.Millisecond))), context.Canceled)
		}
		r.messageBarrier()
		if r.Rank() != 1 {
			requireError(requireValue(all.Join(r.ctx)).Barrier(r.ctx), weft.ErrAborted)
		}
		requireNoError(requireValue(all.Join(r.ctx)).Close(r.ctx))
	})
}

func TestJoinNamesAMemberThatHasClosedTheTeam(t *testing.T) {
	const closingRank = 2
	for name, timeout := range map[string]time.Duration{"waiting in Close": time.Minute, "already closed": 0} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			runRanks(t, 4, func(r rank) {
				team := requireValue(r.Duplicate(r.ctx))
				if r.Rank() != closingRank {
					requirePeerError(dropValue(team.Range(0, 4, 1).Join(r.ctx)), closingRank)
				}
				ctx, cancel := context.WithTimeout(r.ctx, timeout)
				defer cancel()
				if err := team.Close(ctx); timeout > 0 {
					requireNoError(err)
				}
			})
		})
	}
}

// The others ask a late member whether it has closed, and it does so as soon as it has joined.
func TestJoinWaitsForALateMemberThatThenCloses(t *testing.T) {
	t.Parallel()
	runRanks(t, 4, func(r rank) {
		parent := requireValue(r.Duplicate(r.ctx))
		if r.Rank() == 0 {
			time.Sleep(300 * time.Millisecond)
		}
		team := requireValue(parent.Range(0, 4, 1).Join(r.ctx))
		requireNoError(parent.Close(r.ctx))
		requireNoError(team.Barrier(r.ctx))
	})
}

// checkManyTeams keeps some teams open, each used enough to request a shared-memory workspace, and
// meanwhile creates and frees others while handlers reply. The receive-buffer limit is at its minimum.
func checkManyTeams(t *testing.T, ranks, persistentCount, transientCount int) {
	runRanks(t, ranks, func(r rank) {
		replies := 0
		r.Handle(1, func(m *weft.Message) { _ = m.Reply(2, nil, m.Payload) }) // a lost reply is detected below
		r.Handle(2, func(*weft.Message) { replies++ })
		teams := make([]*weft.Team, persistentCount)
		for i := range teams {
			teams[i] = requireValue(r.Split(r.ctx, (r.Rank()+i)%ranks/4, 0))
			if i < 20 {
				rank{Team: teams[i], ctx: r.ctx}.warmUp()
			}
		}
		payload := make([]byte, 2000)
		for i := range transientCount {
			requireNoError(r.next.Post(r.ctx, 1, nil, payload))
			team := requireValue(r.Split(r.ctx, (r.Rank()+i)%ranks/2, 0))
			requireNoError(team.Close(r.ctx))
		}
		requireNoError(r.Await(r.ctx, func() bool { return replies == transientCount }))
		for _, team := range teams {
			v := []int{1}
			requireNoError(weft.Allreduce(r.ctx, team, v, v, weft.Sum))
			require(v[0] == 4, "a persistent team has %d members", v[0])
			requireNoError(team.Close(r.ctx))
		}
	}, weft.WithBudget(0))
}

func TestManyTeams(t *testing.T) { checkManyTeams(t, 8, 100, 600) }

func TestClosingATeamFailsAFlushOfSeveralMembers(t *testing.T) {
	runOnTransports(t, []int{3}, func(r rank) {
		team := requireValue(r.Duplicate(r.ctx))
		if r.Rank() == 0 {
			// Neither message has a handler, so the Flush waits for both.
			requireNoError(team.Peer(1).Post(r.ctx, 1, nil))
			requireNoError(team.Peer(2).Post(r.ctx, 1, nil))
			flushed := make(chan error)
			go func() { flushed <- team.Flush(r.ctx) }()
			requireError(team.Close(r.cancelAfter(20*time.Millisecond)), context.Canceled)
			requireError(<-flushed, weft.ErrClosed)
		}
		r.barrier()
	})
}

// gatherWorldRanks returns the world ranks of a team's members.
func (r rank) gatherWorldRanks(team *weft.Team) ([]int, error) {
	ranks := make([]int, team.Size())
	return ranks, weft.Allgather(r.ctx, team, ranks, []int{r.Rank()})
}

func TestShrinkExcludesFailedRanks(t *testing.T) {
	runOnTransports(t, []int{2, 5}, func(r rank) {
		r.synchronousBarrier()
		if r.Rank()%3 == 0 {
			r.crash()
			return
		}
		requireError(r.Barrier(r.ctx), nil)
		team := requireValue(r.Shrink(r.ctx))
		got, expected := requireValue(r.gatherWorldRanks(team)), []int{1, 2, 4}[:min(r.Size()-1, 3)]
		require(slices.Equal(got, expected), "the survivors are %v, expected %v", got, expected)
		requireError(dropValue(r.Shrink(r.ctx)), weft.ErrInvalid, "shrunk, replaced or grown already")
		requireNoError(team.Close(r.ctx))
	})
}

func TestShrinkWithNoFailureKeepsAllRanks(t *testing.T) {
	runOnTransports(t, []int{1, 3}, func(r rank) {
		team := requireValue(r.Shrink(r.ctx))
		require(team.Size() == r.Size() && team.Rank() == r.Rank(), "rank %d of %d", team.Rank(), team.Size())
		requireNoError(team.Barrier(r.ctx))
		r.barrier()
	})
}

func TestShrinkInterruptsARankThatWaitsForASurvivor(t *testing.T) {
	t.Parallel()
	runOnTransports(t, []int{4}, func(r rank) {
		r.synchronousBarrier()
		switch r.Rank() {
		case 0:
			requirePeerError(dropValue(weft.Recv[byte](r.ctx, r.Peer(1), 0, nil)), 3)
		case 2:
			requirePeerError(dropValue(weft.Probe[byte](r.ctx, r.Peer(1), 0)), 3)
		case 3:
			r.crash()
			return
		}
		require(requireValue(r.Shrink(r.ctx)).Size() == 3, "the new team is not of three")
	})
}

func TestShrinkDoesNotWaitForAClosedRank(t *testing.T) {
	runOnTransports(t, []int{4}, func(r rank) {
		team := requireValue(r.Split(r.ctx, 0, 0))
		r.synchronousBarrier()
		switch r.Rank() {
		case 0:
			return
		case 2:
			requireError(team.Close(newCanceledContext()), nil) // for its context, or as rank 0 has closed already
			r.waitForSignal(r.Peer(1))
			return
		}
		got := requireValue(r.gatherWorldRanks(requireValue(team.Shrink(r.ctx))))
		require(slices.Equal(got, []int{1, 3}), "the survivors are %v", got)
		if r.Rank() == 1 {
			r.sendSignal(r.Peer(2))
		}
	})
}

func TestCanceledShrinkRevokesTheNewTeam(t *testing.T) {
	runOnPair(t, func(r rank) {
		requireError(dropValue(r.Shrink(r.cancelAfter(time.Millisecond))), context.Canceled)
		r.sendSignal(r.next)
		r.waitForSignal(r.next)
	}, func(r rank) {
		r.waitForSignal(r.next)
		requireError(requireValue(r.Shrink(r.ctx)).Barrier(r.ctx), weft.ErrAborted, "Shrink")
		r.sendSignal(r.next)
	})
}

// synchronousBarrier is a barrier that a rank's failure or Close right after it cannot make fail.
func (r rank) synchronousBarrier() {
	var requests []weft.Request
	for other := range r.Size() {
		requests = append(requests, weft.StartRecv[byte](r.Peer(other), signalTag, nil),
			weft.StartSendSync[byte](r.Peer(other), signalTag, nil))
	}
	requireNoError(weft.WaitAll(r.ctx, requests...))
}

func TestLocalityOfAMixedJob(t *testing.T) {
	runRanks(t, 4, func(r rank) {
		l, expected := requireValue(r.Locality(r.ctx)), [][]int{{0, 2}, {1}, {3}}
		if listTransports()[0] == "tcp" {
			expected = [][]int{{0}, {1}, {2}, {3}}
		}
		require(slices.EqualFunc(l.Neighbourhoods, expected, slices.Equal) && slices.Contains(expected[l.Neighbourhood], r.Rank()),
			"got %v", l)
		require(len(l.Hosts) == 1 && len(l.Hosts[l.Host]) == 4, "got %v", l)
	}, withMixedTransports())
}
