package shm

import (
	"errors"
	"net"
	"os"
	"strings"
	"testing"

	"github.com/weft/weft/internal/memory"
	"github.com/weft/weft/internal/transport"
)

func requireNoError(t *testing.T, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

// newSessions returns the two ends of a connection, which have skipped authentication.
func newSessions(t *testing.T, dialer, listener *Transport) (dialed, accepted session) {
	l, err := listener.Listen()
	requireNoError(t, err)
	dialedConn, err := dialer.Connect(t.Context(), l.Addr().String())
	requireNoError(t, err)
	acceptedConn, err := l.Accept()
	requireNoError(t, err, l.Close())
	t.Cleanup(func() { requireNoError(t, dialedConn.Close(), acceptedConn.Close()) })
	return session{dialedConn.(*net.UnixConn), true, dialer}, session{acceptedConn.(*net.UnixConn), false, listener}
}

func TestDialerReportsBadRingsToListener(t *testing.T) {
	pageSize := os.Getpagesize()
	shortFile, err := memory.NewSparseFile(pageSize)
	requireNoError(t, err)
	defer func() { requireNoError(t, shortFile.Close()) }()
	for sizes, cause := range map[ringSizes]string{
		{pageSize, pageSize}: "mapping the ring file", {0, pageSize}: "invalid ring size",
		{2 * pageSize, pageSize}: "invalid ring size", {64, 64}: "invalid ring size",
	} {
		dialer, listener := newSessions(t, newTransport(t, 1, 0), newTransport(t, 1, 0))
		requireNoError(t, listener.sendRings(sizes, shortFile))
		_, dialerErr := dialer.Open()
		readyFile, err := listener.ReceiveFile()
		requireNoError(t, err, readyFile.Close())
		for _, err := range []error{dialerErr, listener.receiveStatus()} {
			if !errors.Is(err, transport.ErrUnusable) || !strings.Contains(err.Error(), cause) {
				t.Errorf("got error %v, expected ErrUnusable with %q", err, cause)
			}
		}
	}
}
