package wireup

import (
	"bytes"
	"io"
	"net/netip"
	"slices"
	"testing"

	"github.com/weft/weft/internal/bootstrap"
	"github.com/weft/weft/internal/config"
	"github.com/weft/weft/internal/wire"
)

func FuzzAddressRecord(f *testing.F) {
	local := addressRecord{host: "host", networkStack: "stack", incarnation: 7, transports: []string{SHM, TCP}, shmAddress: "@weft-A"}
	local.addTCPAddress(netip.MustParseAddrPort("[2001:db8::1]:7"), 0)
	f.Add(local.encode())
	f.Add([]byte("incarnation=1&shm=/run/other&tcp=host:1"))
	f.Fuzz(func(t *testing.T, text []byte) {
		c, err := parseAddressRecord(text)
		if err != nil {
			return
		}
		if again, err := parseAddressRecord(c.encode()); err != nil || !bytes.Equal(again.encode(), c.encode()) {
			t.Fatalf("%+v became %+v, with error %v", c, again, err)
		}
		if i, err := local.selectNetworkTransport(c); err == nil && c.transports[i] != TCP {
			t.Fatalf("chose %s", c.transports[i])
		}
	})
}

func FuzzLinkSetup(f *testing.F) {
	path := tcpPath{netip.MustParseAddrPort("192.0.2.1:1"), netip.MustParseAddrPort("[2001:db8::1]:7")}
	f.Add(linkSetup{incarnation: 7, nicCount: 2, firstPath: 1, paths: []tcpPath{path, path}}.encode())
	f.Add(make([]byte, setupHeaderSize))
	f.Fuzz(func(t *testing.T, input []byte) {
		setup, err := readLinkSetup(bytes.NewReader(input))
		if err == nil && (!bytes.HasPrefix(input, setup.encode()) || setup.firstPath >= len(setup.paths)) {
			t.Fatalf("% x was parsed as %+v", input, setup)
		}
	})
}

// A dialer sends arbitrary bytes before or after it authenticates. Only a valid handshake admits it, and the listener survives.
func FuzzHandshake(f *testing.F) {
	c := config.Config{Transport: Auto, Secret: bootstrap.NewSecret()}
	connector := newJob(f, c)[0]
	clients := make(chan ExternalPeer, 1)
	service, err := connector.Listen("127.0.0.1:0", func() bool { return true }, func(client ExternalPeer) { clients <- client })
	requireNoError(f, err)
	f.Cleanup(func() { requireNoError(f, service.Close()) })

	hello := wire.Hello{Version: wire.Version, Purpose: wire.ForTeam}.Append(nil)
	withPeerInfo := slices.Concat(hello, peerInfo{addressRecord{incarnation: 1}, bootstrap.NewSecret(), nil}.encode())
	setup := linkSetup{paths: make([]tcpPath, 2)}.encode()
	withTCPOptions := slices.Concat(withPeerInfo, []byte{byte(len(connector.local.transports) - 1)}, setup, []byte{0, 0, 1, 0, 1})
	for _, seed := range [][]byte{hello, append(withPeerInfo, 0), withTCPOptions, []byte("\x16\x03\x01\x00\x01\x01")} {
		f.Add(seed, true)
		f.Add(seed, false)
	}
	f.Fuzz(func(t *testing.T, input []byte, authenticates bool) {
		conn, err := connector.external.tcp.Connect(t.Context(), service.Addr().String())
		requireNoError(t, err)
		var stream io.ReadWriter = conn
		if authenticates {
			stream, err = connector.external.tcp.Authenticate(conn, c.Secret, true)
			requireNoError(t, err)
		}
		socket := conn.(interface {
			CloseWrite() error
			SetLinger(int) error
		})
		// The listener may close the connection at any point.
		_, _ = stream.Write(input)
		_ = socket.CloseWrite()
		ended := make(chan struct{})
		go func() {
			_, _ = io.Copy(io.Discard, conn)
			close(ended)
		}()
		select {
		case client := <-clients:
			connector.RemoveExternalPeer(client.Index)
			requireNoError(t, client.Link.Close())
			if !authenticates || len(input) < len(hello) || wire.ParseHello((*[wire.HelloSize]byte)(input)).Version != wire.Version {
				t.Error("the listener admitted an invalid handshake")
			}
		case <-ended:
		}
		<-ended
		requireNoError(t, socket.SetLinger(0), conn.Close())
	})
}
