package wireup

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/weft/weft/internal/bootstrap"
	"github.com/weft/weft/internal/config"
	"github.com/weft/weft/internal/identity"
	"github.com/weft/weft/internal/memory"
	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/internal/transport/tcp"
	"github.com/weft/weft/internal/wire"
)

func requireNoError(tb testing.TB, errs ...error) {
	tb.Helper()
	if err := errors.Join(errs...); err != nil {
		tb.Fatal(err)
	}
}

func expectError(t *testing.T, err error, substrings ...string) {
	t.Helper()
	if err == nil || slices.ContainsFunc(substrings, func(s string) bool { return !strings.Contains(err.Error(), s) }) {
		t.Errorf("got error %v, expected one containing %q", err, substrings)
	}
}

// newJob returns one serving Connector for each element of settings.
func newJob(tb testing.TB, settings ...config.Config) (ranks []*Connector) {
	var joins errgroup.Group
	for rank, job := range bootstrap.NewLocalJobs(len(settings)) {
		c := settings[rank]
		c.Job = job
		c.KeepAlive = cmp.Or(c.KeepAlive, tcp.DefaultKeepAlive)
		connector, err := New(c)
		requireNoError(tb, err)
		tb.Cleanup(func() { requireNoError(tb, connector.Close()) })
		ranks = append(ranks, connector)
		joins.Go(func() error { return connector.Join(tb.Context()) })
	}
	requireNoError(tb, joins.Wait())
	for _, connector := range ranks {
		connector.Serve(newRecordingAcceptor(), new(memory.Table))
	}
	return ranks
}

var tcpConfig = config.Config{Transport: TCP}

func dialTransportName(ctx context.Context, from *Connector, rank int) (string, error) {
	l, err := from.Dial(ctx, rank, uncontestedDial{})
	if err != nil {
		return "", err
	}
	return l.Capabilities().Transport, l.Close()
}

func TestSingleHostJobListensOnlyOnLoopback(t *testing.T) {
	subnets := config.Config{Transport: Auto, Interfaces: []string{"*"}}
	for _, l := range newJob(t, subnets, subnets)[0].listeners {
		if address, isTCP := l.Addr().(*net.TCPAddr); isTCP && !address.IP.IsLoopback() {
			t.Errorf("the rank listens on %v", address)
		}
	}
}

// newSilentListener returns a listener whose connections the kernel completes, and which never responds.
func newSilentListener(t *testing.T) net.Listener {
	l, err := tcp.Listen("127.0.0.1:0")
	requireNoError(t, err)
	t.Cleanup(func() { _ = l.Close() })
	return l
}

func TestWrongListenersAreSkipped(t *testing.T) {
	ranks, otherJob := newJob(t, tcpConfig, tcpConfig, tcpConfig), newJob(t, tcpConfig)
	closed := newSilentListener(t)
	requireNoError(t, closed.Close())
	getAddress := func(connector *Connector) string { return connector.local.tcpAddresses[0].String() }
	wrong := []string{closed.Addr().String(), getAddress(otherJob[0]), getAddress(ranks[2])}
	connector := ranks[0]
	links := 0
	dial := func(addresses ...string) error {
		r := route{transport: connector.tcp, addresses: addresses, secret: connector.secret, incarnation: ranks[1].local.incarnation}
		return connector.dialAndHandshake(t.Context(), r, wire.ForLink, 0, func(s transport.Session) error {
			l, err := connector.openNetworkLink(s.(*tcp.Session), linkRequest{isDialer: true, plan: new(pathPlan)})
			links++
			if err != nil {
				return err
			}
			return l.Close()
		})
	}
	expectError(t, dial(wrong...), append(wrong, "refused", "secret", "another endpoint")...)
	requireNoError(t, dial(append(wrong, newSilentListener(t).Addr().String(), getAddress(ranks[1]), getAddress(ranks[1]))...))
	if links != 1 {
		t.Errorf("%d links were opened, expected 1", links)
	}
}

// A rank that calls Listen shares the secret of WithSecret with its clients.
func TestConfiguredSecretAloneDoesNotAuthenticateRank(t *testing.T) {
	c := config.Config{Transport: Auto, Secret: bootstrap.NewSecret()}
	ranks, otherJob := newJob(t, c, c), newJob(t, c)
	_, err := dialTransportName(t.Context(), ranks[0], 1)
	requireNoError(t, err)
	peer := ranks[1].local
	for _, secret := range [][]byte{c.Secret, otherJob[0].secret} {
		routes := []route{{transport: new(tcp.Transport), addresses: []string{peer.tcpAddresses[0].String()}, secret: secret}}
		if ranks[1].SharesMemory() {
			routes = append(routes, new(Connector).newSHMRoute(peer, secret))
		}
		for _, r := range routes {
			err := otherJob[0].dialAndHandshake(t.Context(), r, wire.ForLink, 0, func(transport.Session) error { return nil })
			expectError(t, err, "secret")
		}
	}
}

func TestListCandidateAddresses(t *testing.T) {
	local := func() []netip.Prefix {
		return []netip.Prefix{netip.MustParsePrefix("172.17.0.1/16"), netip.MustParsePrefix("2001:db8::1/64")}
	}
	var peer addressRecord
	for _, address := range []string{"127.0.0.1:1", "172.17.0.1:2", "192.0.2.7:3", "[2001:db8::2]:4"} {
		peer.tcpAddresses = append(peer.tcpAddresses, netip.MustParseAddrPort(address))
	}
	for stack, expected := range map[string]string{"": "[127.0.0.1:1]", "another": "[[2001:db8::2]:4 192.0.2.7:3]"} {
		if got := (addressRecord{networkStack: stack}).listCandidateAddresses(peer, local); fmt.Sprint(got) != expected {
			t.Errorf("got %v, expected %v", got, expected)
		}
	}
}

func TestWireVersionsMustAgree(t *testing.T) {
	ranks := newJob(t, config.Config{Transport: Auto}, config.Config{Transport: Auto})
	connector := ranks[0]
	peer := ranks[1].local
	routes := []route{{transport: connector.tcp, addresses: []string{peer.tcpAddresses[0].String()}, secret: connector.secret}}
	if connector.SharesMemory() {
		routes = append(routes, connector.newSHMRoute(peer, connector.secret))
	}
	for _, r := range routes {
		h := &handshake{route: r, hello: wire.Hello{Version: wire.Version + 1, Incarnation: peer.incarnation, Purpose: wire.ForLink}}
		_ = h.raceAddresses(t.Context())
		expectError(t, h.result, fmt.Sprintf("wire version %d and this endpoint has %d", wire.Version, wire.Version+1))
	}
}

// measureUsage returns the descriptors and the memory that this process uses.
func measureUsage(t *testing.T) (descriptors, bytes int) {
	open, err := os.ReadDir("/dev/fd")
	requireNoError(t, err)
	var stats runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return len(open), int(stats.HeapAlloc + stats.StackInuse)
}

func TestUnauthenticatedConnectionsAreBounded(t *testing.T) {
	ranks, otherJob := newJob(t, tcpConfig, tcpConfig), newJob(t, tcpConfig)
	port := ranks[1].local.tcpAddresses[0]
	descriptors, memoryBefore := measureUsage(t)
	const rounds, maxPending = 100, 128
	for range rounds {
		for _, text := range []string{
			"reset", "", "\x16", "GET / HTTP/1.1\r\nHost: localhost\r\n\r\n",
			"\x16\x03\x01\xff\xff", "\x16\x03\x01\x00\x04\x01\xff\xff\xff",
		} {
			conn, err := net.DialTCP("tcp", nil, net.TCPAddrFromAddrPort(port))
			requireNoError(t, err)
			if text == "reset" {
				requireNoError(t, conn.SetLinger(0), conn.Close())
				continue
			}
			defer conn.Close() //nolint:errcheck // it may have been dropped
			descriptors++
			_, err = io.WriteString(conn, text)
			requireNoError(t, err)
		}
	}
	foreignRank := otherJob[0]
	r := route{transport: foreignRank.tcp, addresses: []string{port.String()}, secret: foreignRank.secret}
	err := foreignRank.dialAndHandshake(t.Context(), r, wire.ForLink, 0, nil)
	if !errors.Is(err, identity.ErrWrongSecret) {
		t.Errorf("got error %v, expected ErrWrongSecret", err)
	}
	// The authentication timeout is longer than this, so the dial succeeds only if idle connections are evicted.
	ctx, cancel := context.WithTimeout(t.Context(), 9*time.Second)
	defer cancel()
	_, err = dialTransportName(ctx, ranks[0], 1)
	requireNoError(t, err)
	if open, inUse := measureUsage(t); open > descriptors+maxPending+8 || inUse-memoryBefore > maxPending*64<<10 {
		t.Errorf("unauthenticated connections hold %d descriptors and %d bytes", open-descriptors, inUse-memoryBefore)
	}
}

// fakeProvider opens the session's own link, and reports it as RDMA.
type fakeProvider struct{ startErr, openErr error }

func (fakeProvider) Name() string   { return RDMA }
func (p fakeProvider) Start() error { return p.startErr }
func (fakeProvider) Close() error   { return nil }

func (fakeProvider) NICs() []transport.NIC { return []transport.NIC{{Name: "fake0"}} }

func (p fakeProvider) Open(s transport.Session, _ transport.OpenOptions) (transport.Link, error) {
	if p.openErr != nil {
		return nil, p.openErr
	}
	l, err := s.Open()
	return renamedLink{l}, err
}

type renamedLink struct{ transport.Link }

func (renamedLink) Capabilities() transport.Capabilities {
	return transport.Capabilities{Transport: RDMA}
}

func TestProviderIsPreferredOverTCP(t *testing.T) {
	working := fakeProvider{}
	absent := fakeProvider{startErr: errors.New("no device")}
	unusable := fakeProvider{openErr: transport.ErrUnusable}
	for _, c := range []struct {
		dialer, listener config.Config
		expected         string
	}{
		{newProviderConfig(Auto, working), newProviderConfig(Auto, working), RDMA},
		{newProviderConfig(Auto, working), newProviderConfig(Auto, absent), TCP},
		{newProviderConfig(Auto, unusable), newProviderConfig(Auto, unusable), TCP},
		{newProviderConfig(TLS, working), newProviderConfig(Auto, working), TLS},
		{newProviderConfig(RDMA, unusable), newProviderConfig(Auto, unusable), "unusable"},
		{newProviderConfig(RDMA, working), tcpConfig, "no transport joins"},
	} {
		ranks := newJob(t, c.dialer, c.listener)
		ranks[0].local.host = "elsewhere"
		if got, err := dialTransportName(t.Context(), ranks[0], 1); !strings.Contains(fmt.Sprint(got, err), c.expected) {
			t.Errorf("got %q and error %v, expected %s", got, err, c.expected)
		}
	}
	_, err := New(newProviderConfig(RDMA, absent))
	expectError(t, err, "transport rdma: no device")
}
