package weft_test

import (
	"bytes"
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"math"
	"math/big"
	"net"
	"os"
	"runtime"
	"testing"
	"time"

	"github.com/weft/weft"
)

var serviceSecret = weft.WithSecret([]byte("the secret of the service tests"))

// service is a listening endpoint, and what a test needs to make clients for it.
type service struct {
	*weft.Listener
	tb       testing.TB
	ctx      context.Context
	endpoint *weft.Endpoint
	opts     []weft.Option
}

// runServiceOnTransports runs body on every transport.
func runServiceOnTransports(t *testing.T, body func(s service), opts ...weft.Option) {
	for _, transport := range listTransports() {
		t.Run(transport, func(t *testing.T) {
			runService(t, body, append(opts, serviceSecret, weft.WithTransport(transport))...)
		})
	}
}

func runService(tb testing.TB, body func(s service), opts ...weft.Option) {
	ctx, cancel := context.WithTimeout(tb.Context(), time.Minute)
	defer cancel()
	err := catchFailure(func() {
		s := service{tb: tb, ctx: ctx, opts: opts}
		s.endpoint = s.open(opts...)
		s.Listener = requireValue(s.endpoint.Listen("127.0.0.1:0"))
		body(s)
	})
	if err != nil {
		tb.Fatal(err)
	}
}

func (s service) open(opts ...weft.Option) *weft.Endpoint {
	e := requireValue(weft.Open(append(opts, providerOptions...)...))
	s.tb.Cleanup(func() {
		if err := e.Close(context.Background()); err != nil && !errors.Is(err, weft.ErrClosed) {
			s.tb.Error(err)
		}
	})
	return e
}

func (s service) dial(opts ...weft.Option) (*weft.Team, error) {
	return s.open(opts...).Dial(s.ctx, s.Addr().String())
}

func (s service) newRank(team *weft.Team) rank {
	other := team.Peer(1 - team.Rank())
	return rank{team, s.ctx, other, other}
}

// connect returns the two ends of a connection from a new endpoint.
func (s service) connect() (server, client rank) { return s.connectFrom(s.open(s.opts...)) }

func (s service) connectFrom(e *weft.Endpoint) (server, client rank) {
	client = s.newRank(requireValue(e.Dial(s.ctx, s.Addr().String())))
	return s.newRank(requireValue(s.Accept(s.ctx))), client
}

// runOnBothEnds runs body on two ends at once.
func runOnBothEnds(server, client rank, body func(r rank)) {
	outcome := make(chan any, 1)
	go func() {
		defer func() { outcome <- recover() }()
		body(server)
	}()
	body(client)
	if p := <-outcome; p != nil {
		panic(p)
	}
}

// checkRoundTrip checks that the two ends still communicate.
func checkRoundTrip(server, client rank) {
	client.sendSignal(client.next)
	server.waitForSignal(server.next)
	server.sendSignal(server.next)
	client.waitForSignal(client.next)
}

// newMutualTLSConfig returns a configuration that both presents and requires a new certificate for the loopback address.
func newMutualTLSConfig() *tls.Config {
	public, key, err := ed25519.GenerateKey(nil)
	requireNoError(err)
	template := &x509.Certificate{SerialNumber: big.NewInt(1), NotAfter: time.Now().Add(time.Hour),
		IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)}}
	der := requireValue(x509.CreateCertificate(rand.Reader, template, template, public, key))
	trusted := x509.NewCertPool()
	trusted.AddCert(requireValue(x509.ParseCertificate(der)))
	return &tls.Config{
		Certificates: []tls.Certificate{{Certificate: [][]byte{der}, PrivateKey: key}},
		RootCAs:      trusted, ClientCAs: trusted, ClientAuth: tls.RequireAndVerifyClientCert,
	}
}

func TestServiceRequiresAuthentication(t *testing.T) {
	runService(t, func(s service) {
		requireError(dropValue(s.open().Listen("127.0.0.1:0")), weft.ErrInvalid, "WithSecret", "WithTLS")
		requireError(dropValue(s.dial()), weft.ErrInvalid, "WithSecret", "WithTLS")
		requireError(dropValue(s.open(weft.WithTLS(new(tls.Config))).Listen("127.0.0.1:0")), weft.ErrInvalid, "certificate")
		requireError(dropValue(s.dial(weft.WithSecret([]byte("the secret of another service")))), nil, "secret", s.Addr().String())
		checkRoundTrip(s.connect())
	}, serviceSecret)
}

func TestServiceWithTheUsersTLS(t *testing.T) {
	config := newMutualTLSConfig()
	runService(t, func(s service) {
		untrusted := newMutualTLSConfig()
		requireError(dropValue(s.dial(weft.WithTLS(untrusted))), nil, "unknown authority")
		untrusted.RootCAs = config.RootCAs
		requireError(dropValue(s.dial(weft.WithTLS(untrusted))), nil, "remote error")
		requireError(dropValue(s.dial(weft.WithTLS(&tls.Config{RootCAs: config.RootCAs}))), nil, "certificate required")
		requireError(dropValue(s.dial(serviceSecret)), nil, "secret")
		checkRoundTrip(s.connect())
	}, weft.WithTLS(config))

	config.ClientAuth, config.MaxVersion = tls.NoClientCert, tls.VersionTLS12
	runService(t, func(s service) {
		requireError(dropValue(s.dial(weft.WithTLS(config))), nil, "secret")
		checkRoundTrip(s.connect())
	}, weft.WithTLS(config), serviceSecret, weft.WithTransport("tcp"))
}

func TestDialedTransportSelection(t *testing.T) {
	tcp, plaintext := weft.WithTransport("tcp"), weft.WithPlaintext()
	best := map[string]string{"shm": "shm", "ofi": "shm", "rdma": "shm", "tcp": "tls"}[listTransports()[0]]
	for _, c := range []struct {
		server, client []weft.Option
		expected       string
	}{
		{nil, nil, best},
		{nil, []weft.Option{tcp}, "tls"},
		{[]weft.Option{tcp, plaintext}, nil, "tls"},
		{[]weft.Option{tcp}, []weft.Option{plaintext}, "tls"},
		{[]weft.Option{tcp, plaintext}, []weft.Option{plaintext}, "tcp"},
	} {
		runService(t, func(s service) {
			server, client := s.connectFrom(s.open(append(c.client, serviceSecret)...))
			checkRoundTrip(server, client)
			got := [2]string{server.next.Stats().Transport, client.next.Stats().Transport}
			require(got == [2]string{c.expected, c.expected}, "the ends use %v, expected %s", got, c.expected)
			require(server.Rank() == 0 && client.Rank() == 1 && server.Size() == 2 && server.Endpoint() == s.endpoint,
				"the team has the wrong ranks, size or endpoint")
			require(client.next.Addr().String() == s.Addr().String() &&
				server.next.Addr().String() == client.Peer(1).Addr().String(), "the addresses differ")
			require(client.next.LocalAddr().String() == server.next.Addr().String(), "the client's local address differs")
		}, append(c.server, serviceSecret)...)
	}
}

func TestDialedLocalPeersMapEachOther(t *testing.T) {
	if listTransports()[0] == "tcp" {
		t.Skip("this platform has no shared memory")
	}
	runService(t, func(s service) {
		server, client := s.connect()
		runOnBothEnds(server, client, func(r rank) {
			array := requireValue(weft.NewArray[int](r.ctx, r.Team, 1))
			requireValue(array.At(r.next.Rank()).Slice(r.ctx))[0] = 7 + r.Rank()
			r.warmUp()
			require(array.Local()[0] == 7+r.next.Rank(), "the element is %d", array.Local()[0])
		})
		// A wait in the shared-memory workspace also fails when the connection closes.
		time.AfterFunc(10*time.Millisecond, func() { _ = client.Close(s.ctx) })
		requirePeerError(server.Barrier(s.ctx), 1)
	}, weft.WithTLS(newMutualTLSConfig()))
}

func TestClosingADialedTeamNeedsOneEnd(t *testing.T) {
	runServiceOnTransports(t, func(s service) {
		client := s.newRank(requireValue(s.dial(s.opts...)))
		for i, size := range messageSizes[:len(messageSizes)-2] {
			requireNoError(weft.Send(s.ctx, client.next, 1, randomBytes(i, size)))
		}
		requireNoError(client.Close(s.ctx))
		requireError(client.Close(s.ctx), weft.ErrClosed)
		requireError(weft.Send(s.ctx, client.next, 1, []byte{1}), weft.ErrClosed)

		server := s.newRank(requireValue(s.Accept(s.ctx)))
		<-server.Done()
		for i, size := range messageSizes[:len(messageSizes)-2] {
			got, _, err := weft.RecvAppend[byte](s.ctx, server.Any(), 1, nil)
			require(err == nil && bytes.Equal(got, randomBytes(i, size)), "message %d: %v", i, err)
		}
		for _, err := range []error{
			dropValue(weft.Recv[byte](s.ctx, server.next, 1, nil)),
			dropValue(weft.Recv[byte](s.ctx, server.Any(), 1, nil)),
			server.Await(s.ctx, func() bool { return false }),
			server.next.Post(s.ctx, 1, nil),
			server.Barrier(s.ctx),
		} {
			requireError(err, weft.ErrClosed)
			requirePeerError(err, 1)
		}
		requireNoError(server.Close(s.ctx))
	})
}

func TestTeamsMadeFromADialedOne(t *testing.T) {
	runServiceOnTransports(t, func(s service) {
		s.connect() // so that the ends number the connection differently
		server, client := s.connect()
		runOnBothEnds(server, client, func(r rank) {
			reversed := requireValue(r.Split(r.ctx, 0, -r.Rank()))
			require(reversed.Rank() == 1-r.Rank(), "the rank is %d", reversed.Rank())
			further := requireValue(reversed.NewEndpoint(r.ctx))
			sum := []int{r.Rank() + 1}
			requireNoError(weft.Allreduce(r.ctx, further, sum, sum, weft.Sum))
			require(sum[0] == 3, "the sum is %d", sum[0])
			requireNoError(further.Endpoint().Close(r.ctx))
			r.barrier()
			requireNoError(r.Close(r.ctx))
			requireError(reversed.Barrier(r.ctx), weft.ErrClosed)
		})
	})
}

func TestShrinkingADialedTeam(t *testing.T) {
	runServiceOnTransports(t, func(s service) {
		server, client := s.connect()
		runOnBothEnds(server, client, func(r rank) {
			whole := s.newRank(requireValue(r.Shrink(r.ctx)))
			require(whole.Size() == 2 && whole.Rank() == r.Rank(), "rank %d of %d", whole.Rank(), whole.Size())
			whole.warmUp()
		})
		server, client = s.connect()
		_ = client.Endpoint().Close(newCanceledContext())
		alone := requireValue(server.Shrink(s.ctx))
		require(alone.Size() == 1, "%d members are left", alone.Size())
		requireNoError(server.Close(s.ctx))
		requireNoError(alone.Close(s.ctx))
	})
}

func TestStalledClientIsNamedByItsAddress(t *testing.T) {
	t.Parallel()
	runServiceOnTransports(t, func(s service) {
		server, _ := s.connect()
		requireNoError(server.next.Post(s.ctx, 7, nil))
		requireError(server.Flush(s.ctx), weft.ErrStalled, server.next.Addr().String(), "no handler for id 7")
	}, weft.WithStallLimit(200*time.Millisecond))
}

func TestFailedOrBlockedClientDoesNotAffectOthers(t *testing.T) {
	t.Parallel()
	runServiceOnTransports(t, func(s service) {
		server, client := s.connect()
		waiting := weft.StartRecv(server.Any(), 1, []byte{0})

		failedEnd, failedClient := s.connect()
		requireNoError(weft.Send(s.ctx, failedEnd.next, 1, []byte{1}))
		_ = failedClient.Endpoint().Close(newCanceledContext())
		<-failedEnd.Done()
		requireNoError(failedEnd.Close(s.ctx))

		// A client whose handler never returns receives nothing more.
		blockedEnd, blockedClient := s.connect()
		release := make(chan struct{})
		defer close(release)
		blockedClient.Handle(1, func(*weft.Message) { <-release })
		for range 1000 {
			blockedEnd.next.StartPost(1, nil, make([]byte, 32<<10))
		}
		checkRoundTrip(server, client)
		err := blockedEnd.Close(s.ctx)
		requireError(err, weft.ErrStalled)
		requirePeerError(err, 1)

		requireNoError(weft.Send(s.ctx, client.next, 1, []byte{1}))
		requireValue(waiting.Wait(s.ctx))
		runOnBothEnds(server, client, rank.warmUp)
		require(s.endpoint.Stats().Held == 0, "%d bytes are held", s.endpoint.Stats().Held)
	}, weft.WithStallLimit(400*time.Millisecond))
}

func newCanceledContext() context.Context {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	return ctx
}

func TestRestartedServerRejectsOldKeys(t *testing.T) {
	runServiceOnTransports(t, func(s service) {
		bindByte := func(e *weft.Endpoint, content byte) weft.Key {
			segment := requireValue(weft.NewSegment(1))
			s.tb.Cleanup(func() { _ = segment.Close() })
			segment.Bytes()[0] = content
			return requireValue(e.Bind(segment, weft.ReadWrite))
		}
		load := func(r rank, key weft.Key) (byte, error) {
			return weft.RemoteAt[byte](r.next, key, 0).GetValue(s.ctx, 0)
		}
		oldKey := bindByte(s.endpoint, 1)
		_, old := s.connect()
		require(requireValue(load(old, oldKey)) == 1, "the old key returned the wrong byte")
		_ = s.endpoint.Close(newCanceledContext())
		<-old.Done()

		s.endpoint = s.open(s.opts...)
		s.Listener = requireValue(s.endpoint.Listen(s.Addr().String()))
		newKey := bindByte(s.endpoint, 2)
		_, fresh := s.connectFrom(old.Endpoint())
		requirePeerError(dropValue(load(old, oldKey)), 0)
		requirePeerError(dropValue(load(old, newKey)), 0)
		requireError(dropValue(load(fresh, oldKey)), weft.ErrInvalid, "key")
		require(requireValue(load(fresh, newKey)) == 2, "the new key returned the wrong byte")
	})
}

func TestRanksOfAJobListenAndDial(t *testing.T) {
	runOnTransports(t, []int{3}, func(r rank) {
		listener := requireValue(r.Endpoint().Listen("127.0.0.1:0"))
		ports := make([]int, r.Size())
		requireNoError(weft.Allgather(r.ctx, r.Team, ports, []int{listener.Addr().(*net.TCPAddr).Port}))
		address := net.TCPAddr{IP: net.IPv4(127, 0, 0, 1), Port: ports[r.next.Rank()]}
		out, in := requireValue(r.Endpoint().Dial(r.ctx, address.String())), requireValue(listener.Accept(r.ctx))
		from := []int{0}
		requireValue(weft.SendRecv(r.ctx, out.Peer(0), 1, []int{r.Rank()}, in.Peer(1), 1, from))
		require(from[0] == r.previous.Rank(), "rank %d dialed", from[0])

		// Closing a connection does not affect the job. The other connections close with the endpoints.
		r.barrier()
		if r.Rank() == 0 {
			_ = out.Close(newCanceledContext())
		} else if r.Rank() == 1 {
			<-in.Done()
		}
		r.warmUp()
	}, serviceSecret)
}

func TestClosingAListener(t *testing.T) {
	runServiceOnTransports(t, func(s service) {
		server, client := s.connect()
		unaccepted := requireValue(s.dial(s.opts...))
		requireNoError(s.Close())
		<-unaccepted.Done()
		requireError(dropValue(s.Accept(s.ctx)), weft.ErrClosed)
		requireError(s.Close(), weft.ErrClosed)
		checkRoundTrip(server, client)

		s.Listener = requireValue(s.endpoint.Listen("127.0.0.1:0"))
		requireError(dropValue(s.Accept(newCanceledContext())), context.Canceled)
		requireNoError(s.endpoint.Close(s.ctx))
		requireError(dropValue(weft.Recv[byte](s.ctx, client.next, 1, nil)), weft.ErrClosed)
		requireError(dropValue(s.Accept(s.ctx)), weft.ErrClosed)
		requireError(dropValue(s.endpoint.Listen("127.0.0.1:0")), weft.ErrClosed)
		requireError(dropValue(s.endpoint.Dial(s.ctx, s.Addr().String())), weft.ErrClosed)
	})
}

func TestClosedConnectionsDoNotLeak(t *testing.T) {
	runServiceOnTransports(t, func(s service) {
		e := s.open(s.opts...)
		cycleConnections := func(count int) (heap, descriptors int) {
			for range count {
				server, client := s.connectFrom(e)
				runOnBothEnds(server, client, func(r rank) {
					array := requireValue(weft.NewArray[int](r.ctx, r.Team, 1))
					requireNoError(array.At(r.next.Rank()).PutValue(r.ctx, 0, 1))
					r.barrier()
					requireNoError(r.Close(r.ctx))
				})
			}
			var stats runtime.MemStats
			runtime.GC()
			runtime.GC()
			runtime.ReadMemStats(&stats)
			return int(stats.HeapAlloc), len(requireValue(os.ReadDir("/dev/fd")))
		}
		// A pool may grow in one phase, but a leak shows in every one.
		const phases, rounds, slack = 3, 40, 4
		heap, descriptors := cycleConnections(5)
		least, laterDescriptors := math.MaxInt, 0
		for range phases {
			before := heap
			heap, laterDescriptors = cycleConnections(rounds)
			least = min(least, heap-before)
		}
		require(least < rounds*500, "the heap grew by %d bytes a connection", least/rounds)
		// The last handshake may still be closing its own.
		require(laterDescriptors <= descriptors+slack, "descriptors went from %d to %d", descriptors, laterDescriptors)
	})
}
