package engine

import (
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"testing"

	"github.com/weft/weft/internal/identity"
	"github.com/weft/weft/internal/wire"
)

// discardingConn passes a TLS handshake, and then discards what is written.
type discardingConn struct {
	net.Conn
	discards bool
}

func (c *discardingConn) Write(p []byte) (int, error) {
	if c.discards {
		return len(p), nil
	}
	return c.Conn.Write(p)
}

func newTLSSink(b *testing.B) io.Writer {
	config, err := identity.Config([]byte("0123456789abcdef"))
	if err != nil {
		b.Fatal(err)
	}
	config.SessionTicketsDisabled = true
	near, far := net.Pipe()
	conn, result := &discardingConn{Conn: near}, make(chan error)
	go func() { result <- tls.Server(far, config).Handshake() }()
	client := tls.Client(conn, config)
	if err := errors.Join(client.Handshake(), <-result); err != nil {
		b.Fatal(err)
	}
	conn.discards = true
	return client
}

// BenchmarkSendsToSeparatePeers has one goroutine for each peer. The links discard frames, with or without encrypting them.
func BenchmarkSendsToSeparatePeers(b *testing.B) {
	for _, c := range []struct {
		encrypts bool
		size     int
	}{{false, 8}, {true, 8}, {true, 4 << 10}, {true, 64 << 10}, {true, 4 << 20}} {
		for _, goroutineCount := range []int{1, 2} {
			b.Run(fmt.Sprintf("tls=%t/size=%d/goroutines=%d", c.encrypts, c.size, goroutineCount), func(b *testing.B) {
				e, links := newEngineWithPausingLinks(b)
				for _, l := range links[1:] {
					if c.encrypts {
						l.sink = newTLSSink(b)
					}
				}
				var senders sync.WaitGroup
				b.ResetTimer()
				for i := range goroutineCount {
					m, payload := e.World().Member(1+i), make([]byte, c.size)
					senders.Go(func() {
						for range b.N / goroutineCount {
							if !m.TrySendShort(wire.TaggedChannel, 0, payload, 0).Started() &&
								m.Send(b.Context(), wire.TaggedChannel, 0, payload, 0, false) != nil {
								b.Error("a send failed")
							}
						}
					})
				}
				senders.Wait()
			})
		}
	}
}
