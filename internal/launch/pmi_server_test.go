package launch

import (
	"bufio"
	"os"
	"strings"
	"testing"
)

// testRank is a rank's end of its PMI socket.
type testRank struct {
	t       *testing.T
	socket  *os.File
	replies *bufio.Scanner
}

func startServer(t *testing.T, size int) (*pmiServer, []testRank) {
	s := newPMIServer(newSingleHostMapping(size), func(int) int { return 0 })
	var ranks []testRank
	for rank := range size {
		parentEnd, childEnd, err := newSocket()
		if err != nil {
			t.Fatal(err)
		}
		s.serveRank(rank, parentEnd)
		socket := os.NewFile(uintptr(childEnd), "pmi")
		ranks = append(ranks, testRank{t, socket, bufio.NewScanner(socket)})
		t.Cleanup(func() {
			s.drainRank(rank)
			_, _ = socket.Close(), parentEnd.file.Close()
		})
	}
	return s, ranks
}

func (r testRank) send(lines string) {
	if _, err := r.socket.WriteString(lines + "\n"); err != nil {
		r.t.Fatal(err)
	}
}

func (r testRank) expectReply(reply string) {
	r.t.Helper()
	if !r.replies.Scan() || !strings.HasPrefix(r.replies.Text(), reply) {
		r.t.Errorf("got %.100q, expected %.100q", r.replies.Text(), reply)
	}
}

const initLine = "cmd=init pmi_version=1 pmi_subversion=1"

func TestServerAnswersEveryRequest(t *testing.T) {
	longest := strings.Repeat("v", maxValueSize-1)
	_, ranks := startServer(t, 2)
	for _, exchange := range [][2]string{
		{"cmd=init pmi_version=2 pmi_subversion=0", "cmd=response_to_init rc=-1"},
		{initLine, "cmd=response_to_init rc=0 pmi_version=1 pmi_subversion=1"},
		{initLine, "cmd=response_to_init rc=-1"},
		{"cmd=get_maxes", "cmd=maxes rc=0 kvsname_max=256 keylen_max=64 vallen_max=1024"},
		{"cmd=get_appnum", "cmd=appnum rc=0 appnum=0"},
		{"cmd=get_universe_size", "cmd=universe_size rc=0 size=2"},
		{"cmd=get_my_kvsname", "cmd=my_kvsname rc=0 kvsname=weft"},
		{"cmd=get kvsname=weft key=PMI_process_mapping", "cmd=get_result rc=0 value=(vector,(0,1,2))"},
		{"cmd=get kvsname=weft key=k", "cmd=get_result rc=-1"},
		{"cmd=put kvsname=other key=k value=v", "cmd=put_result rc=-1"},
		{"cmd=put kvsname=weft value=v", "cmd=put_result rc=-1"},
		{"cmd=put kvsname=weft key=k value=v" + longest, "cmd=put_result rc=-1"},
		{"key=k unknown=1 cmd=put kvsname=weft value=" + longest, "cmd=put_result rc=0"},
		{"cmd=put kvsname=weft key=k value=again", "cmd=put_result rc=-1"},
	} {
		ranks[0].send(exchange[0])
		ranks[0].expectReply(exchange[1])
	}

	ranks[1].send(initLine)
	ranks[1].expectReply("cmd=response_to_init rc=0")
	for range 3 {
		for _, rank := range ranks {
			rank.send("cmd=barrier_in")
		}
		for _, rank := range ranks {
			rank.expectReply("cmd=barrier_out")
		}
	}
	ranks[1].send("cmd=get kvsname=weft key=k")
	ranks[1].expectReply("cmd=get_result rc=0 value=" + longest)
	ranks[1].send("cmd=finalize")
	ranks[1].expectReply("cmd=finalize_ack")
}

func TestServerRecordsProtocolViolations(t *testing.T) {
	for lines, expected := range map[string]string{
		"hello":                                   "invalid message",
		"cmd=" + strings.Repeat("x", 5000):        "longer than",
		"cmd=publish_name":                        "unsupported PMI command",
		"cmd=barrier_in":                          "before init",
		"cmd=abort exitcode=256":                  "aborted the job with status 1",
		strings.Repeat("cmd=get_maxes\n", 20_000): "does not read the replies",
	} {
		s, ranks := startServer(t, 2)
		ranks[0].send(lines)
		s.drainRank(0)
		fatalError := s.getStates()[0].fatalError
		if fatalError == nil || !strings.Contains(fatalError.cause, expected) || len(s.stateChanged) == 0 {
			t.Errorf("%.30q: got %v, expected %q and a notification", lines, fatalError, expected)
		}
	}
}

func TestFirstValidFailedPeerReportCounts(t *testing.T) {
	s, ranks := startServer(t, 3)
	ranks[0].send("cmd=blame rank=3\ncmd=blame rank=2\ncmd=blame rank=1")
	s.drainRank(0)
	if got := s.getStates()[0].failedPeer; got != 2 {
		t.Errorf("rank 0 has failedPeer %d, expected 2", got)
	}
}

func FuzzServer(f *testing.F) {
	f.Add(initLine + "\ncmd=barrier_in\ncmd=barrier_in\ncmd=blame rank=-2\ncmd=abort exitcode=0")
	f.Fuzz(func(t *testing.T, lines string) {
		s, ranks := startServer(t, 2)
		ranks[0].send(lines)
		s.drainRank(0)
		cause := findRootCause(newSingleHostMapping(2), []*rankExit{{}, nil}, s.getStates(), noRank)
		if cause.failure != nil && (cause.failure.status < 1 || cause.failure.status > 255) {
			t.Errorf("%v has the status %d", cause.failure, cause.failure.status)
		}
	})
}
