package wireup

import (
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"testing"
	"time"

	"github.com/weft/weft/internal/bootstrap"
	"github.com/weft/weft/internal/config"
	"github.com/weft/weft/internal/nic"
	"github.com/weft/weft/internal/transport"
)

// recordingAcceptor discards links, and keeps their capabilities and the log records.
type recordingAcceptor struct {
	discardingAcceptor
	records      chan string
	capabilities chan transport.Capabilities
	// failedRanks has the ranks whose link could not be opened.
	failedRanks chan int
}

func newRecordingAcceptor() *recordingAcceptor {
	return &recordingAcceptor{
		records: make(chan string, 16), capabilities: make(chan transport.Capabilities, 16), failedRanks: make(chan int, 16),
	}
}

func (a *recordingAcceptor) Log(level slog.Level, message string, args ...any) {
	select {
	case a.records <- fmt.Sprintln(level, message, args):
	default:
	}
}

func (a *recordingAcceptor) AttachLink(rank int, link transport.Link) {
	if link != nil && len(a.capabilities) < cap(a.capabilities) {
		a.capabilities <- link.Capabilities()
	}
	if link == nil && len(a.failedRanks) < cap(a.failedRanks) {
		a.failedRanks <- rank
	}
	a.discardingAcceptor.AttachLink(rank, link)
}

// expectLog waits for a log record of c that contains substrings[0], and checks that it contains the others.
func expectLog(t *testing.T, c *Connector, substrings ...string) {
	t.Helper()
	for {
		select {
		case record := <-c.acceptor.(*recordingAcceptor).records:
			if strings.Contains(record, substrings[0]) {
				expectError(t, errors.New(record), substrings...)
				return
			}
		case <-time.After(20 * time.Second):
			t.Fatalf("no log record contains %q", substrings[0])
		}
	}
}

func newProviderConfig(transportName string, p fakeProvider) config.Config {
	return config.Config{Transport: transportName, Providers: []func(nic.Policy) transport.Provider{func(nic.Policy) transport.Provider { return p }}}
}

func TestProviderStartFailureIsLogged(t *testing.T) {
	cause := errors.New("injected failure")
	for level, err := range map[string]error{"WARN": cause, "DEBUG": transport.NotPresentError{Cause: cause}} {
		expectLog(t, newJob(t, newProviderConfig(Auto, fakeProvider{startErr: err}))[0], RDMA, level, cause.Error())
	}
}

func TestProviderFallbackIsLoggedAtBothEnds(t *testing.T) {
	settings := newProviderConfig(Auto, fakeProvider{openErr: fmt.Errorf("%w: injected failure", transport.ErrUnusable)})
	ranks := newJob(t, settings, settings)
	ranks[0].local.host = "elsewhere"
	_, err := dialTransportName(t.Context(), ranks[0], 1)
	requireNoError(t, err)
	expectLog(t, ranks[0], RDMA, "WARN", "rank 1", "injected failure")
	expectLog(t, ranks[1], RDMA, "WARN", "rank 0", "injected failure")
}

func TestSelectedProviderFailsBothEndsWithItsCause(t *testing.T) {
	settings := newProviderConfig(RDMA, fakeProvider{openErr: fmt.Errorf("%w: injected failure", transport.ErrUnusable)})
	ranks := newJob(t, settings, settings)
	_, err := dialTransportName(t.Context(), ranks[0], 1)
	expectError(t, err, "injected failure")
	requireNoError(t, ranks[0].Close())
	<-ranks[1].acceptor.(*recordingAcceptor).failedRanks
	_, err = dialTransportName(t.Context(), ranks[1], 0)
	expectError(t, err, "injected failure")
}

func TestDialServiceTimesOutOnSilentListener(t *testing.T) {
	const timeout = 50 * time.Millisecond
	client := newJob(t, config.Config{Transport: Auto, Secret: bootstrap.NewSecret(), StallTimeout: timeout, KeepAlive: timeout})[0]
	address := newSilentListener(t).Addr().String()
	_, err := client.DialService(t.Context(), address)
	expectError(t, err, address, "did not complete the handshake within 50ms")
}
