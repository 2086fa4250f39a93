package bootstrap

import (
	"context"
	"net"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/weft/weft/internal/admission"
	"github.com/weft/weft/internal/identity"
	"github.com/weft/weft/internal/wire"
)

func TestJobAddressesAreParsed(t *testing.T) {
	for text, expected := range map[string]string{
		"weft:7401":           "weft",
		"node[1-2],other:1":   "node1 node2 other",
		"[fd00::1],[::1]:100": "fd00::1 ::1",
		"weft":                "the port must be",
		"weft:0":              "the port must be",
		"a:1,b:2":             "host a has a port",
		"ada@a:1":             "a user of its own",
	} {
		a, err := parseJobAddress(text)
		if actual := strings.Join(a.hosts, " "); err == nil && actual != expected || err != nil && !strings.Contains(err.Error(), expected) {
			t.Errorf("%q gave the hosts %q and error %v, expected %q", text, actual, err, expected)
		}
	}
}

func FuzzParseJobAddress(f *testing.F) {
	f.Add("node[1-2],[::1]:7401")
	f.Fuzz(func(t *testing.T, text string) {
		if a, err := parseJobAddress(text); err == nil && (len(a.hosts) == 0 || slices.Contains(a.hosts, "")) {
			t.Errorf("%q gave the hosts %q", text, a.hosts)
		}
	})
}

func newLoopbackJobAddress(t *testing.T) jobAddress {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close() //nolint:errcheck // it only reserves a port
	a, _ := parseJobAddress(listener.Addr().String())
	a.timeout = time.Minute
	a.tls, _ = identity.Config([]byte("a secret of the test's own"))
	return a
}

// The first leader fails after it has recruited the process, and the second admits it.
func TestAnotherLeaderAdmitsARecruitedProcess(t *testing.T) {
	address := newLoopbackJobAddress(t)
	newLeader := func() *addressedJob {
		leader := &addressedJob{Job: NewLocalJobs(1)[0], address: address}
		if _, err := leader.Exchange(t.Context(), []byte("leader")); err != nil {
			t.Fatal(err)
		}
		return leader
	}
	t.Setenv(envJoined, "")
	ctx, stop := context.WithCancel(t.Context())
	var leaders sync.WaitGroup
	defer leaders.Wait()
	defer stop()
	first, second := newLeader(), newLeader()
	leaders.Go(func() {
		processes, err := first.Recruit(ctx, admission.Request{Vacancies: make([]admission.Vacancy, 1), HighestJobRank: 1 << 40})
		if err == nil {
			members := []admission.Member{{JobRank: processes[0].JobRank}}
			err = second.Admit(ctx, processes, admission.Welcome{Members: members, FirstRanks: []int{0}, Newcomers: processes})
		}
		if err != nil {
			t.Error(err)
		}
	})

	for {
		s := &admissionSearch{jobAddress: address, request: admissionRequest{Version: wire.Version + 1}}
		response, wasConnected, _ := s.requestAdmission(ctx, address.text)
		if wasConnected && !strings.Contains(response.Error, "wire version") {
			t.Fatalf("another wire version got %+v, expected a refusal", response)
		}
		if wasConnected || t.Failed() {
			break
		}
	}

	newcomer := newNewcomerJob(address, -1)
	secret, err := newcomer.Exchange(ctx, []byte("newcomer"))
	leaderAddress, _ := newcomer.LookupAddress(ctx, 0)
	if err != nil || !slices.Equal(secret, second.secret) || newcomer.Rank() <= 1<<40 || string(leaderAddress) != "leader" {
		t.Errorf("got error %v, job rank %d and the address %q, expected the second leader's welcome", err, newcomer.Rank(), leaderAddress)
	}
}
