package observe

import (
	"strings"
	"testing"
)

func newWaitingRank(waits ...Wait) Rank { return Rank{Status: &Status{Waits: waits}} }

func newReceiveWait(rank int) Wait { return Wait{For: "a message", Peers: []int{rank}} }

func TestStallFindsTheCause(t *testing.T) {
	computing := Rank{Status: &Status{UserLocation: "main.go:9"}}
	closing := Rank{Status: &Status{Closing: true, Waits: []Wait{{ForClose: true}}}}
	anyOfThree := Wait{For: "a message", Peers: []int{0, 1, 2}, Any: true}
	inCollective := func(number uint64, waits ...Wait) Rank {
		return Rank{Status: &Status{Waits: waits, Teams: []Progress{{Number: number}}}}
	}
	fifth := Wait{Peers: []int{0, 1, 2}, Collective: &Progress{Number: 5}}
	exited := Rank{AbsenceReason: "has exited"}
	inHandler := Rank{Status: &Status{InHandler: true, Waits: []Wait{newReceiveWait(0)}}}
	const deadlock = "deadlock: each of these ranks waits for the next: "
	for _, c := range []struct {
		expected string
		ranks    []Rank
	}{
		{"missing: rank 2, needed by rank 1; it is not waiting in weft, at main.go:9",
			[]Rank{newWaitingRank(newReceiveWait(1)), newWaitingRank(newReceiveWait(2)), computing}},
		{"missing: ranks 1, 2, needed by rank 0; each has exited", []Rank{newWaitingRank(anyOfThree), exited, exited}},
		{"missing: rank 2, needed by rank 0; it is not waiting in weft",
			[]Rank{inCollective(5, fifth), inCollective(6), inCollective(4)}},
		{"missing: rank 1, needed by rank 0; it is running a handler", []Rank{newWaitingRank(newReceiveWait(1)), inHandler}},
		{deadlock + "0 -> 0", []Rank{newWaitingRank(newReceiveWait(0)), computing}},
		{deadlock + "0 -> 1 -> 0",
			[]Rank{newWaitingRank(newReceiveWait(1), anyOfThree), newWaitingRank(newReceiveWait(0)), computing}},
		{deadlock + "0 -> 2 -> 0", []Rank{inCollective(5, fifth), inCollective(5, fifth), inCollective(4, newReceiveWait(0))}},
		{deadlock + "1 -> 2 -> 1", []Rank{closing, newWaitingRank(newReceiveWait(2)), newWaitingRank(newReceiveWait(1))}},
		{"missing: rank 2, needed by rank 0; it is not waiting in weft, at main.go:9", []Rank{closing, exited, computing}},
		{"missing: rank 2, needed by rank 0; it is stopped", []Rank{
			{Status: &Status{Closing: true, Waits: []Wait{{ForClose: true, Peers: []int{2}}}}}, exited, {AbsenceReason: "is stopped"},
		}},
		{"not covered: rank 5000, which weft run did not start, and rank 0 may need", []Rank{newWaitingRank(newReceiveWait(5000)), computing}},
		{"no rank is missing, and there is no cycle: the job may just be slow", []Rank{computing, computing}},
	} {
		report := FormatStallReport(c.ranks)
		if !strings.HasSuffix(report, "\nweft: "+c.expected+"\n") || strings.Count(report, "weft: ") != 2 {
			t.Errorf("expected only %q at the end of\n%s", c.expected, report)
		}
	}
}

func TestMissingRankDoesNotHideACycle(t *testing.T) {
	report := FormatStallReport([]Rank{
		newWaitingRank(newReceiveWait(1), newReceiveWait(2)), newWaitingRank(newReceiveWait(0)), {AbsenceReason: "has exited"},
	})
	if !strings.Contains(report, "missing: rank 2") || !strings.Contains(report, ": 0 -> 1 -> 0") {
		t.Error(report)
	}
}

func TestStallOfManyRanksIsShort(t *testing.T) {
	ranks := make([]Rank, 4096)
	for rank := range ranks {
		ranks[rank] = newWaitingRank(newReceiveWait((rank + 1) % len(ranks)))
	}
	if report := FormatStallReport(ranks); len(report) > 4096 || !strings.Contains(report, "15 -> (4080 more) -> 0") {
		t.Errorf("got %d bytes:\n%.5000s", len(report), report)
	}
}
