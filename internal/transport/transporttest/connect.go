// Package transporttest is the conformance suite for transports and their links.
package transporttest

import (
	"errors"
	"io"
	"net"
	"testing"

	"github.com/weft/weft/internal/identity"
	"github.com/weft/weft/internal/transport"
)

var secret = []byte("the secret of the conformance suite")

// Run tests a transport. Each call of newTransport stands for one process.
func Run(t *testing.T, newTransport func() transport.Transport) {
	for name, test := range linkTests {
		t.Run(name, func(t *testing.T) {
			a, b, err := openLinks(t, newTransport, secret)
			requireNoError(t, err)
			test(t, a, b)
		})
	}
	t.Run("WrongSecret", func(t *testing.T) {
		a, b, err := openLinks(t, newTransport, []byte("the secret of some other job"))
		if a != nil || b != nil || !errors.Is(err, identity.ErrWrongSecret) {
			t.Fatalf("got links %v and %v, and error %v", a, b, err)
		}
	})
	t.Run("UnauthenticatedClient", func(t *testing.T) { testUnauthenticatedClient(t, newTransport()) })
}

// testLink is a link that a test may close before the cleanup does.
type testLink struct {
	transport.Link
	owner  *SendLock
	closed bool
}

func (e *testLink) Close() error {
	if e.closed {
		return nil
	}
	e.closed = true
	return e.Link.Close()
}

func connectSockets(t testing.TB, dialer, listener transport.Transport) (dialed, accepted net.Conn) {
	l, err := listener.Listen()
	requireNoError(t, err)
	dialed, err = dialer.Connect(t.Context(), l.Addr().String())
	requireNoError(t, err)
	accepted, err = l.Accept()
	requireNoError(t, errors.Join(err, l.Close()))
	return dialed, accepted
}

// OpenLinks returns the two ends of a link, which the end of the test closes.
func OpenLinks(tb testing.TB, newTransport func() transport.Transport) (dialed, accepted transport.Link) {
	a, b, err := openLinks(tb, newTransport, secret)
	requireNoError(tb, err)
	return a.Link, b.Link
}

func openLinks(t testing.TB, newTransport func() transport.Transport, dialerSecret []byte) (a, b *testLink, err error) {
	open := func(tr transport.Transport, conn net.Conn, secret []byte, isDialer bool) (*testLink, error) {
		defer conn.Close() //nolint:errcheck // the link has its own descriptor
		session, err := tr.Authenticate(conn, secret, isDialer)
		if err != nil {
			return nil, err
		}
		// Open requires that the listener has written last.
		if isDialer {
			_, err = io.ReadFull(session, []byte{0})
		} else {
			_, err = session.Write([]byte{0})
		}
		if err != nil {
			return nil, err
		}
		l, err := session.Open()
		if err != nil {
			return nil, err
		}
		e := &testLink{Link: l}
		t.Cleanup(func() {
			if err := e.Close(); err != nil {
				t.Error(err)
			}
		})
		return e, nil
	}
	dialer, listener := newTransport(), newTransport()
	dialed, accepted := connectSockets(t, dialer, listener)
	acceptErr := make(chan error)
	go func() {
		var err error
		b, err = open(listener, accepted, secret, false)
		acceptErr <- err
	}()
	a, err = open(dialer, dialed, dialerSecret, true)
	err = errors.Join(err, <-acceptErr)
	return a, b, err
}

func testUnauthenticatedClient(t *testing.T, tr transport.Transport) {
	client, accepted := connectSockets(t, tr, tr)
	_, err := io.WriteString(client, "GET / HTTP/1.1\r\nHost: localhost\r\nAccept: text/html, application/xhtml+xml\r\n\r\n")
	requireNoError(t, err)
	if _, err := tr.Authenticate(accepted, secret, false); err == nil {
		t.Error("an HTTP request passed authentication")
	}
	if err := errors.Join(client.Close(), accepted.Close()); err != nil {
		t.Error(err)
	}
}
