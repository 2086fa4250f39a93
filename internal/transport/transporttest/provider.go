package transporttest

import (
	"net"

	"github.com/weft/weft/internal/transport"
)

// WithProvider returns a transport whose sessions are those of base and open the links of provider, as in package wireup.
func WithProvider(base transport.Transport, provider transport.Provider) transport.Transport {
	return providerTransport{base, provider}
}

type providerTransport struct {
	transport.Transport
	provider transport.Provider
}

type providerSession struct {
	transport.Session
	provider transport.Provider
	isDialer bool
}

func (p providerTransport) Authenticate(conn net.Conn, secret []byte, isDialer bool) (transport.Session, error) {
	s, err := p.Transport.Authenticate(conn, secret, isDialer)
	return providerSession{s, p.provider, isDialer}, err
}

func (s providerSession) Open() (transport.Link, error) {
	return s.provider.Open(s.Session, transport.OpenOptions{IsDialer: s.isDialer})
}
