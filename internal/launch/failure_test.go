package launch

import (
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/weft/weft/internal/hostlist"
)

func newSingleHostMapping(size int) hostMapping {
	return hostMapping{hosts: []hostlist.Host{{Name: "here"}}, hostOf: make([]int, size)}
}

func TestRootCauseFollowsFailedPeerReports(t *testing.T) {
	newExit := func(status int) *rankExit { return &rankExit{failure: newExitFailure(unix.WaitStatus(status << 8))} }
	crashed := &rankExit{failure: newExitFailure(unix.WaitStatus(unix.SIGSEGV))}

	for _, c := range []struct {
		name            string
		exits           []*rankExit
		failedPeers     []int
		firstFailedRank int
		cause           string
		status          int
		final           bool
	}{
		{"chain", []*rankExit{newExit(1), newExit(1), crashed}, []int{1, 2, noRank}, noRank,
			"rank 2 was killed by SIGSEGV (segmentation fault)", 139, true},
		{"reported peer runs", []*rankExit{newExit(1), newExit(1), nil}, []int{1, 2, noRank}, noRank,
			"rank 1 exited with status 1 after losing rank 2", 1, false},
		{"reported peer succeeded", []*rankExit{newExit(0), newExit(4)}, []int{noRank, 0}, noRank,
			"rank 1 exited with status 4 after losing rank 0", 4, true},
		{"cycle", []*rankExit{newExit(5), newExit(6)}, []int{1, 0}, noRank, "rank 1 exited with status 6", 6, true},
		{"self", []*rankExit{newExit(5)}, []int{0}, noRank, "rank 0 exited with status 5", 5, true},
		{"the earlier of two", []*rankExit{newExit(5), newExit(6)}, []int{noRank, noRank}, 1, "rank 1 exited with status 6", 6, true},
	} {
		var ranks []pmiClientState
		for _, failedPeer := range c.failedPeers {
			ranks = append(ranks, pmiClientState{joined: true, finalized: true, failedPeer: failedPeer})
		}
		got := findRootCause(newSingleHostMapping(len(ranks)), c.exits, ranks, c.firstFailedRank)
		if strings.Replace(got.failure.cause, " on here", "", 1) != c.cause ||
			got.failure.status != c.status || got.final != c.final {
			t.Errorf("%s: got %q, status %d, final %v", c.name, got.failure, got.failure.status, got.final)
		}
	}
}

func TestFailedPeerReportFromASuccessfulRankIsIgnored(t *testing.T) {
	ranks := []pmiClientState{{joined: true, finalized: true, failedPeer: 1}, {joined: true, failedPeer: noRank}}
	if got := findRootCause(newSingleHostMapping(2), []*rankExit{{}, nil}, ranks, noRank); got.failure != nil {
		t.Errorf("got %v", got.failure)
	}
}
