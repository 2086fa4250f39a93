package weftnet_test

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"strings"
	"testing"

	"golang.org/x/sync/errgroup"
)

// net/http hands each request from goroutine to goroutine, so waiting goroutines compete with working ones.
func BenchmarkHTTP(b *testing.B) {
	for _, layout := range []string{"one-process", "two-processes"} {
		for _, callers := range []int{1, 8, 64} {
			for _, kind := range []string{"shm", "unix", "tls", "crypto/tls"} {
				b.Run(fmt.Sprint(layout, "/", callers, "/", strings.ReplaceAll(kind, "/", "-")), func(b *testing.B) {
					if layout == "one-process" {
						requestOverHTTP(b, serveInProcess(b, kind), callers)
					} else {
						requestOverHTTP(b, startServer(b, httpPrefix+kind), callers)
					}
				})
			}
		}
	}
}

func serveInProcess(b *testing.B, kind string) server {
	var l net.Listener
	if opts, isWeft := weftKinds[kind]; isWeft {
		l = listen(b, opts...)
	} else {
		var err error
		l, err = listenFor(kind)
		requireNoError(b, err)
	}
	serveEcho(b, l)
	return server{kind: kind, address: l.Addr().String()}
}

func requestOverHTTP(b *testing.B, s server, callers int) {
	dial := s.newDialer(b)
	// Callers that shared a client would go on dialing while they are timed.
	clients := make([]*http.Client, callers)
	for i := range clients {
		clients[i] = httpClient(b, func(context.Context, string, string) (net.Conn, error) { return dial() })
	}
	request := func(times int) {
		var all errgroup.Group
		for _, client := range clients {
			all.Go(func() (err error) {
				for i := 0; i < times && err == nil; i++ {
					err = echoOverHTTP(client, "server", []byte("hello"))
				}
				return err
			})
		}
		requireNoError(b, all.Wait())
	}
	// Establish the connections before timing.
	request(1)
	b.ResetTimer()
	request(b.N / callers)
	b.StopTimer()
}
