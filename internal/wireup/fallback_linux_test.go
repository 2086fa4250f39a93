package wireup

import (
	"syscall"
	"testing"

	"github.com/weft/weft/internal/bootstrap"
	"github.com/weft/weft/internal/config"
	"github.com/weft/weft/internal/transport"
)

const fileSizeLimitText = "file size limit (ulimit -f) is 1048576 bytes"

// limitFileSize makes the creation of a ring file fail, and raise SIGXFSZ, until the test ends.
func limitFileSize(t *testing.T) {
	var original syscall.Rlimit
	requireNoError(t, syscall.Getrlimit(syscall.RLIMIT_FSIZE, &original))
	requireNoError(t, syscall.Setrlimit(syscall.RLIMIT_FSIZE, &syscall.Rlimit{Cur: 1 << 20, Max: original.Max}))
	t.Cleanup(func() { requireNoError(t, syscall.Setrlimit(syscall.RLIMIT_FSIZE, &original)) })
}

func expectMappableSocket(t *testing.T, capabilities transport.Capabilities) {
	t.Helper()
	if capabilities.SameHost || !capabilities.MayBeOvertaken {
		t.Errorf("got capabilities %+v, expected a socket link with MayBeOvertaken", capabilities)
	}
}

func TestFileSizeLimitAtStartup(t *testing.T) {
	limitFileSize(t)
	ranks := newJob(t, config.Config{Transport: Auto}, config.Config{Transport: Auto})
	if name, err := dialTransportName(t.Context(), ranks[0], 1); name != TCP {
		t.Errorf("got transport %q and error %v, expected tcp", name, err)
	}
	for _, rank := range ranks {
		expectLog(t, rank, SHM, "WARN", fileSizeLimitText)
	}
	_, err := New(config.Config{Transport: SHM})
	expectError(t, err, "transport shm", fileSizeLimitText)
}

func TestRingFileFailureFallsBackToTCP(t *testing.T) {
	ranks := newJob(t, config.Config{Transport: Auto}, config.Config{Transport: Auto})
	limitFileSize(t)
	link, err := ranks[0].Dial(t.Context(), 1, uncontestedDial{})
	requireNoError(t, err)
	expectMappableSocket(t, link.Capabilities())
	expectMappableSocket(t, <-ranks[1].acceptor.(*recordingAcceptor).capabilities)
	requireNoError(t, link.Close())
	expectLog(t, ranks[0], SHM, "WARN", "rank 1", fileSizeLimitText)
	expectLog(t, ranks[1], SHM, "WARN", "rank 0", fileSizeLimitText)
}

func TestRingFileFailureFailsBothEndsOfSelectedSHM(t *testing.T) {
	ranks := newJob(t, config.Config{Transport: SHM}, config.Config{Transport: SHM})
	limitFileSize(t)
	_, err := ranks[0].Dial(t.Context(), 1, uncontestedDial{})
	expectError(t, err, fileSizeLimitText)
	expectLog(t, ranks[1], SHM, fileSizeLimitText)
	// The listener still has the cause after the dialer has exited.
	requireNoError(t, ranks[0].Close())
	_, err = ranks[1].Dial(t.Context(), 0, uncontestedDial{})
	expectError(t, err, fileSizeLimitText)
}

func TestRingFileFailureInService(t *testing.T) {
	for _, name := range []string{Auto, SHM} {
		t.Run(name, func(t *testing.T) {
			settings := config.Config{Transport: name, Secret: bootstrap.NewSecret()}
			server, client := newJob(t, settings)[0], newJob(t, settings)[0]
			accepted := make(chan ExternalPeer, 1)
			service, err := server.Listen("127.0.0.1:0", func() bool { return true }, func(peer ExternalPeer) { accepted <- peer })
			requireNoError(t, err)
			limitFileSize(t)
			dialed, err := client.DialService(t.Context(), service.Addr().String())
			expectLog(t, server, SHM, "WARN", fileSizeLimitText)
			if name == SHM {
				expectError(t, err, fileSizeLimitText)
				return
			}
			requireNoError(t, err)
			expectLog(t, client, SHM, "WARN", fileSizeLimitText)
			for _, peer := range []ExternalPeer{dialed, <-accepted} {
				expectMappableSocket(t, peer.Link.Capabilities())
				requireNoError(t, peer.Link.Close())
			}
		})
	}
}
