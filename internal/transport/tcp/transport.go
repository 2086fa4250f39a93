package tcp

import (
	"cmp"
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"crypto/tls"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"net/netip"
	"sync"
	"syscall"
	"time"

	"github.com/weft/weft/internal/identity"
	"github.com/weft/weft/internal/transport"
)

// PlaintextPolicy says when this end allows plaintext frames. They are used only if both ends allow them.
type PlaintextPolicy uint8

// The plaintext policies.
const (
	PlaintextOnLoopback PlaintextPolicy = iota
	PlaintextNever
	PlaintextAlways
)

// Transport is the transport.Transport named "tcp". One value serves one endpoint and one secret.
type Transport struct {
	Plaintext PlaintextPolicy
	// KeepAlive is the timeout for a host that sends no packets. Zero means DefaultKeepAlive.
	KeepAlive time.Duration
	// TrafficClass, if not zero, is the byte for the IP header of the packets that follow the TCP handshake.
	TrafficClass int
	// TLS, if set, replaces the key derived from the secret. Both ends must then still prove that they hold the same secret.
	TLS *tls.Config

	// The key is derived on first use, since a job on shared memory never needs it.
	once   sync.Once
	pinned *tls.Config
	err    error

	bursts burstTracker
	// keyLimits, if not zero, replaces defaultKeyLimits.
	keyLimits keyLimits
}

func (t *Transport) keepAliveTimeout() time.Duration { return cmp.Or(t.KeepAlive, DefaultKeepAlive) }

// Listen implements transport.Transport.
func (*Transport) Listen() (net.Listener, error) { return Listen("127.0.0.1:0") }

// Listen opens a listener whose connections can become links.
func Listen(address string) (net.Listener, error) {
	config := net.ListenConfig{KeepAlive: -1, Control: configureSocket}
	config.SetMultipathTCP(false)
	return config.Listen(context.Background(), "tcp", address)
}

// configureSocket runs before a socket connects or listens.
func configureSocket(_, address string, socket syscall.RawConn) error {
	if parsed, _ := netip.ParseAddrPort(address); !parsed.Addr().IsLoopback() {
		return nil
	}
	return socket.Control(func(fd uintptr) { disablePacing(int(fd)) })
}

// namedConn remembers the name that the server's certificate must have.
type namedConn struct {
	*net.TCPConn
	name string
}

// Connect implements transport.Transport.
func (t *Transport) Connect(ctx context.Context, address string) (net.Conn, error) {
	return t.ConnectTo(ctx, Target{Address: address})
}

// Target is the argument of ConnectTo. All but Address are optional.
type Target struct {
	Address string
	// Source is the local address.
	Source netip.Addr
	// ServerName replaces the host of Address as the name that the server's certificate must have.
	ServerName string
	// Timeout shortens the keep-alive timeout for the TCP handshake, for a caller that tries again.
	Timeout time.Duration
}

// ConnectTo is Connect with options.
func (t *Transport) ConnectTo(ctx context.Context, target Target) (net.Conn, error) {
	timeout := min(cmp.Or(target.Timeout, MaxKeepAlive), t.keepAliveTimeout())
	dialer := net.Dialer{Timeout: timeout, KeepAlive: -1, Control: configureSocket}
	if target.Source.IsValid() {
		dialer.LocalAddr = net.TCPAddrFromAddrPort(netip.AddrPortFrom(target.Source, 0))
	}
	conn, err := dialer.DialContext(ctx, "tcp", target.Address)
	if netErr, ok := err.(net.Error); ok && netErr.Timeout() && ctx.Err() == nil { //nolint:errorlint // net.Dialer does not wrap it
		// The dialer's timeout would be mistaken for the deadline of ctx.
		return nil, fmt.Errorf("%s: %w", target.Address, newKeepAliveError(t.keepAliveTimeout()))
	} else if err != nil {
		return nil, err
	}
	name, _, _ := net.SplitHostPort(target.Address)
	return namedConn{conn.(*net.TCPConn), cmp.Or(target.ServerName, name)}, nil
}

// setTrafficClass sets the option of each family, since an IPv6 socket may carry IPv4. One of them may fail.
func setTrafficClass(socket *net.TCPConn, class int) error {
	raw, err := socket.SyscallConn()
	if err != nil || class == 0 {
		return err
	}
	return raw.Control(func(fd uintptr) {
		_ = syscall.SetsockoptInt(int(fd), syscall.IPPROTO_IP, syscall.IP_TOS, class)
		_ = syscall.SetsockoptInt(int(fd), syscall.IPPROTO_IPV6, syscall.IPV6_TCLASS, class)
	})
}

// Authenticate implements transport.Transport by a TLS handshake.
func (t *Transport) Authenticate(conn net.Conn, secret []byte, isDialer bool) (transport.Session, error) {
	named, ok := conn.(namedConn)
	if !ok {
		named.TCPConn = conn.(*net.TCPConn)
	}
	config, err := t.getTLSConfig(secret, named.name)
	if err == nil {
		err = setTrafficClass(named.TCPConn, t.TrafficClass)
	}
	if err != nil {
		return nil, err
	}
	s := &Session{transport: t, adapter: &socketAdapter{Conn: conn}, socket: named.TCPConn, isDialer: isDialer}
	s.loopback = conn.RemoteAddr().(*net.TCPAddr).IP.IsLoopback()
	if !s.loopback {
		s.adapter.monitor, err = startKeepAliveMonitor(s.socket, t.keepAliveTimeout())
		if err != nil {
			return nil, err
		}
	}
	s.Conn = tls.Server(s.adapter, config)
	if isDialer {
		s.Conn = tls.Client(s.adapter, config)
	}
	err = s.Handshake()
	if err == nil && t.TLS != nil {
		err = s.verifySecret(secret, isDialer)
	}
	if err != nil {
		return nil, err
	}
	return s, nil
}

func (t *Transport) getTLSConfig(secret []byte, serverName string) (*tls.Config, error) {
	if t.TLS == nil {
		t.once.Do(func() { t.pinned, t.err = identity.Config(secret) })
		return t.pinned, t.err
	}
	if serverName == "" || t.TLS.ServerName != "" {
		return t.TLS, nil
	}
	config := t.TLS.Clone()
	config.ServerName = serverName
	return config, nil
}

// Session is the transport.Session of a Transport.
type Session struct {
	*tls.Conn
	transport *Transport
	adapter   *socketAdapter
	socket    *net.TCPConn
	loopback  bool
	isDialer  bool
}

// IsLoopback reports whether the peer has a loopback address.
func (s *Session) IsLoopback() bool { return s.loopback }

// ExportKeyMaterial returns random bytes that only the two ends know, and that differ from label to label.
func (s *Session) ExportKeyMaterial(label string) ([]byte, error) {
	state := s.ConnectionState()
	return state.ExportKeyingMaterial("EXPERIMENTAL weft "+label, nil, sha256.Size)
}

// verifySecret verifies that both ends hold the same secret, or none. The proofs are bound to
// this session, and the listener sends its own only after it has verified the dialer's.
func (s *Session) verifySecret(secret []byte, isDialer bool) error {
	binding, err := s.ExportKeyMaterial("proof")
	if err != nil {
		return err
	}
	computeProof := func(byDialer bool) []byte { return identity.ComputeProof(secret, "%t %x", byDialer, binding) }
	if isDialer {
		// If the listener has rejected the certificate, the read fails too, and gives the cause.
		_, _ = s.Write(computeProof(true))
	}
	peerProof := make([]byte, identity.ProofSize)
	if _, err := io.ReadFull(s, peerProof); err != nil {
		return err
	}
	if !hmac.Equal(peerProof, computeProof(!isDialer)) {
		if !isDialer {
			_, _ = s.Write(make([]byte, identity.ProofSize)) // only so that the dialer can report ErrWrongSecret
		}
		return identity.ErrWrongSecret
	}
	if !isDialer {
		_, err = s.Write(computeProof(false))
	}
	return err
}

// Open implements transport.Session. Each end first sends its options:
//
//	0                           4
//	| keep-alive timeout, in ms | 1 if it allows plaintext |
func (s *Session) Open() (transport.Link, error) {
	t := s.transport
	allowsPlaintext := t.Plaintext == PlaintextAlways || t.Plaintext == PlaintextOnLoopback && s.loopback
	options := append(binary.LittleEndian.AppendUint32(nil, uint32(t.keepAliveTimeout().Milliseconds())), 0)
	if allowsPlaintext {
		options[4] = 1
	}
	if _, err := s.Write(options); err != nil {
		return nil, err
	}
	if _, err := io.ReadFull(s, options); err != nil {
		return nil, err
	}
	monitor := s.adapter.monitor
	peerTimeout := time.Duration(binary.LittleEndian.Uint32(options)) * time.Millisecond
	if monitor != nil && peerTimeout < t.keepAliveTimeout() {
		if err := configureProbes(s.socket, peerTimeout, t.keepAliveTimeout()); err != nil {
			return nil, err
		}
	}
	fd, err := transport.Detach(s.socket)
	if err != nil {
		return nil, err
	}
	setSocketOptions(fd, t.keepAliveTimeout(), s.loopback)
	monitor.setDescriptor(fd)
	l := &socketLink{sender: newSender(fd, &t.bursts), receiver: newReceiver(fd), monitor: monitor, chunkSize: maxChunkSize}
	l.roundTripTime = getRoundTripTime(fd)
	if !allowsPlaintext || options[4] != 1 {
		l.sender.tls, l.receiver.tls = newTLSStreams(s, fd)
	} else if s.loopback {
		l.chunkSize = loopbackChunkSize
	}
	return l, nil
}
