//go:build long

package weft_test

import (
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/weft/weft"
)

// Each Split makes 8 persistent teams, or 16 transient ones.
func TestLongManyTeams(t *testing.T) { checkManyTeams(t, 32, 10_000/8, 100_000/16) }

func TestLongCollectivesMatchASerialReference(t *testing.T) {
	placements := append(makeSingleHostPlacements(5, 8, 16), []int{0, 1, 1, 0, 2, 2, 0, 1, 2, 1})
	runOnPlacements(t, placements, func(t *testing.T, hosts []int, seed int, transport weft.Option) {
		compareWithReference(t, hosts, 1000+seed, 2, transport)
	})
}

func TestLongEveryRuleInEveryTeam(t *testing.T) { checkEveryRule(t, true) }

func TestLongCollectivesPast32Bits(t *testing.T) {
	const size = 1<<32 + 4099
	marks := []int{0, 1<<31 - 1, 1 << 31, 1<<32 - 1, 1 << 32, size - 1}
	buffers := [][]byte{make([]byte, size), make([]byte, size)}
	runRanks(t, 2, func(r rank) {
		buf := buffers[r.Rank()]
		for i, at := range marks {
			buf[at] = byte(i + 1)
		}
		requireNoError(weft.Reduce(r.ctx, r.Team, buf, buf, weft.Sum, 0))
		for i, at := range marks {
			expected := byte((2 - r.Rank()) * (i + 1))
			require(buf[at] == expected, "byte %d is %d, expected %d", at, buf[at], expected)
		}
	})
}

func TestLongAFullBacklogOfClientsAtOnce(t *testing.T) {
	const backlog = 1024
	runServiceOnTransports(t, func(s service) {
		e := s.open(s.opts...)
		var dials errgroup.Group
		for i := range backlog {
			dials.Go(func() error {
				team, err := e.Dial(s.ctx, s.Addr().String())
				if err != nil {
					return err
				}
				return weft.Send(s.ctx, team.Peer(0), 1, []int{i})
			})
		}
		requireNoError(dials.Wait())
		// Dial may return just before its connection is in the accept queue.
		clients, err := backlog, error(nil)
		for ; err == nil && clients < 2*backlog; clients++ {
			var extra *weft.Team
			if extra, err = e.Dial(s.ctx, s.Addr().String()); err == nil {
				requireNoError(weft.Send(s.ctx, extra.Peer(0), 1, []int{clients}))
			}
		}
		requireError(err, nil, "too many connections")

		received := map[int]bool{}
		for range clients - 1 {
			number := []int{0}
			requireValue(weft.Recv(s.ctx, requireValue(s.Accept(s.ctx)).Peer(1), 1, number))
			received[number[0]] = true
		}
		require(len(received) == clients-1, "messages from %d of %d clients were received", len(received), clients-1)
		checkRoundTrip(s.connectFrom(e))
	})
}

func TestLongExchangesMatchASerialReference(t *testing.T) { compareExchangesWithReference(t, 20) }
