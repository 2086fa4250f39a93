package weftnet_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"os"
	"testing"
	"time"

	"go.uber.org/goleak"
	"golang.org/x/net/nettest"
	"golang.org/x/sync/errgroup"

	"github.com/weft/weft"
	"github.com/weft/weft/weftnet"
	"github.com/weft/weft/wefttest"
)

func TestMain(m *testing.M) {
	if kind := os.Getenv(serverVariable); kind != "" {
		runServer(kind)
		return
	}
	goleak.VerifyTestMain(m)
}

var secret = []byte("the secret of these tests")

func requireNoError(tb testing.TB, errs ...error) {
	tb.Helper()
	if err := errors.Join(errs...); err != nil {
		tb.Fatal(err)
	}
}

func openEndpoint(tb testing.TB, opts ...weft.Option) *weft.Endpoint {
	e, err := weft.Open(append(opts, weft.WithSecret(secret))...)
	requireNoError(tb, err)
	tb.Cleanup(func() {
		if err := e.Close(context.Background()); !errors.Is(err, weft.ErrClosed) {
			requireNoError(tb, err)
		}
	})
	return e
}

func listen(tb testing.TB, opts ...weft.Option) net.Listener {
	l, err := weftnet.Listen(openEndpoint(tb, opts...), "127.0.0.1:0")
	requireNoError(tb, err)
	return l
}

func connect(tb testing.TB, from *weft.Endpoint, l net.Listener) (client, server net.Conn) {
	client, err := weftnet.Dial(tb.Context(), from, l.Addr().String())
	requireNoError(tb, err)
	server, err = l.Accept()
	requireNoError(tb, err)
	return client, server
}

func newConnPair(tb testing.TB, opts ...weft.Option) (client, server net.Conn) {
	return connect(tb, openEndpoint(tb, opts...), listen(tb, opts...))
}

func randomBytes(size int) []byte {
	b := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b)
	return b
}

func TestConformance(t *testing.T) {
	for _, transport := range []string{"auto", "tls"} {
		t.Run(transport, func(t *testing.T) {
			t.Parallel()
			nettest.TestConn(t, func() (net.Conn, net.Conn, func(), error) {
				client, server := newConnPair(t, weft.WithTransport(transport))
				return client, server, func() { _, _ = client.Close(), server.Close() }, nil
			})
		})
	}
}

func TestTimedOutWritesReportDeliveredBytes(t *testing.T) {
	client, server := newConnPair(t)
	data := randomBytes(8 << 20)
	var writer errgroup.Group
	writer.Go(func() error {
		for rest := data; len(rest) > 0; {
			_ = client.SetWriteDeadline(time.Now().Add(rand.N(200 * time.Microsecond)))
			n, err := client.Write(rest)
			rest = rest[n:]
			if err != nil && !errors.Is(err, os.ErrDeadlineExceeded) {
				return err
			}
		}
		return client.Close()
	})
	var got bytes.Buffer
	for err := os.ErrDeadlineExceeded; err != nil; {
		_ = server.SetReadDeadline(time.Now().Add(rand.N(200 * time.Microsecond)))
		if _, err = got.ReadFrom(server); !errors.Is(err, os.ErrDeadlineExceeded) {
			requireNoError(t, err)
		}
	}
	requireNoError(t, writer.Wait())
	if !bytes.Equal(got.Bytes(), data) {
		t.Fatalf("the %d bytes read differ from the %d written", got.Len(), len(data))
	}
}

func TestASlowReaderHoldsOneWindow(t *testing.T) {
	client, server := newConnPair(t)
	// A blocked Write makes the server's endpoint wait, which is when it would grow its receive window.
	go server.Write(make([]byte, 4<<20)) //nolint:errcheck // it ends with the connection
	requireNoError(t, client.SetWriteDeadline(time.Now().Add(200*time.Millisecond)))
	if n, err := client.Write(make([]byte, 16<<20)); !errors.Is(err, os.ErrDeadlineExceeded) || n > 1<<20+64<<10 {
		t.Fatalf("wrote %d bytes that nobody reads, with error %v", n, err)
	}
}

func TestPeerFailureIsNotEOF(t *testing.T) {
	e := openEndpoint(t)
	_, server := connect(t, e, listen(t))
	requireNoError(t, server.SetReadDeadline(time.Now().Add(time.Minute)))
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	_ = e.Close(ctx)
	_, err := server.Read(make([]byte, 1))
	if _, ok := errors.AsType[*weft.PeerError](err); !ok {
		t.Fatalf("Read gave %v", err)
	}
}

func TestAConnWithinAJob(t *testing.T) {
	data := randomBytes(3 << 20)
	wefttest.Run(t, 2, func(ctx context.Context, world *weft.Team) error {
		team, err := world.Split(ctx, 0, world.Rank())
		if err != nil {
			return err
		}
		conn, err := weftnet.NewConn(team)
		if err != nil {
			return err
		}
		if world.Rank() == 1 {
			// Rank 1 replies only after the end of the stream.
			all, readErr := io.ReadAll(conn)
			_, err = conn.Write(all)
			return errors.Join(readErr, err, conn.Close())
		}
		_, err = conn.Write(data)
		err = errors.Join(err, conn.CloseWrite())
		echo, readErr := io.ReadAll(conn)
		if !bytes.Equal(echo, data) {
			t.Errorf("the echo of %d bytes differs", len(echo))
		}
		return errors.Join(err, readErr, conn.Close())
	})
}

func echoBody(w http.ResponseWriter, r *http.Request) {
	body, _ := io.ReadAll(r.Body)
	_, _ = w.Write(body)
}

func serveEcho(tb testing.TB, l net.Listener) {
	server := &http.Server{Handler: http.HandlerFunc(echoBody)}
	served := make(chan error, 1)
	go func() { served <- server.Serve(l) }()
	tb.Cleanup(func() {
		requireNoError(tb, server.Close())
		if !errors.Is(<-served, http.ErrServerClosed) {
			tb.Error("the server failed")
		}
	})
}

func echoOverHTTP(client *http.Client, host string, body []byte) error {
	response, err := client.Post("http://"+host, "", bytes.NewReader(body))
	if err != nil {
		return err
	}
	echo, err := io.ReadAll(response.Body)
	if err == nil && !bytes.Equal(echo, body) {
		err = errors.New("the echo differs")
	}
	return errors.Join(err, response.Body.Close())
}

func httpClient(tb testing.TB, dial func(ctx context.Context, network, addr string) (net.Conn, error)) *http.Client {
	client := &http.Client{Transport: &http.Transport{DialContext: dial, MaxIdleConnsPerHost: 8}}
	tb.Cleanup(client.CloseIdleConnections)
	return client
}

func TestHTTP(t *testing.T) {
	l, e := listen(t), openEndpoint(t)
	serveEcho(t, l)
	client := httpClient(t, func(ctx context.Context, _, addr string) (net.Conn, error) { return weftnet.Dial(ctx, e, addr) })
	var requests errgroup.Group
	requests.SetLimit(4)
	for shift := range 23 {
		requests.Go(func() error { return echoOverHTTP(client, l.Addr().String(), randomBytes(1<<shift)) })
	}
	requireNoError(t, requests.Wait())
}
