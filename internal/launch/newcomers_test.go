package launch

import (
	"context"
	"testing"

	"github.com/weft/weft/internal/admission"
	"github.com/weft/weft/internal/hostlist"
	"github.com/weft/weft/internal/pmi"
)

// idleBackend prepares batches, which the tests never start.
type idleBackend struct{ processBackend }

func (idleBackend) prepareBatch(context.Context, hostlist.Host, rankBatch) (batchStarter, *failure) {
	return batchStarter{discard: func() {}}, nil
}

// newIdleSupervisor returns the supervisor of a job of two ranks, without its event loop.
func newIdleSupervisor(t *testing.T) (*supervisor, []testRank) {
	spec := Spec{Programs: []Program{{Ranks: 2}}, MaxRestarts: 2}
	s := newSupervisor(launchConfig{Spec: spec}, nil)
	s.backend = idleBackend{}
	s.recordFirstSlots()
	t.Cleanup(s.newcomers.close)
	var ranks []testRank
	s.server, ranks = startServer(t, 2)
	return s, ranks
}

// As in a network partition, two leaders of one team need different processes.
func TestEachLeaderRecruitsForItsOwnVacancies(t *testing.T) {
	s, ranks := newIdleSupervisor(t)
	for _, exchange := range []struct {
		rank           int
		request, reply string
	}{
		{0, "cmd=vacancy team=t position=0 index=2 replaces=-1", ""},
		{1, "cmd=vacancy team=t position=0 index=3 replaces=-1", ""},
		{0, "cmd=recruit team=t size=4", " ready=false"},
		{0, "cmd=vacancy team=t position=0 index=2 replaces=-1", " rank=2"},
	} {
		ranks[exchange.rank].send(exchange.request)
		<-s.server.admissionRequested
		s.handleAdmissionRequests()
		ranks[exchange.rank].expectReply("cmd=" + pmi.AdmissionReply + " rc=0" + exchange.reply)
	}
}

func TestAProcessThatExitsBeforeItsAdmissionReplacesNoRank(t *testing.T) {
	s, _ := newIdleSupervisor(t)
	s.exits = append(s.exits, &rankExit{rank: 2, failure: newFailure(statusFailed, "was killed")})
	process := &newcomer{Vacancy: admission.Vacancy{Index: 1, Replaces: 1}, rank: 2, awaitsWelcome: true}
	if isValid := s.admit(process, []string{"welcome"}); !isValid || s.rankFailures.replaced[1] {
		t.Errorf("admit returned %t and marked %v as replaced, expected true and no rank", isValid, s.rankFailures.replaced)
	}
}
