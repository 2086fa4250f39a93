package weftnet_test

import (
	"bufio"
	"context"
	"crypto/rand"
	"crypto/tls"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/weft/weft"
	"github.com/weft/weft/internal/identity"
	"github.com/weft/weft/weftnet"
)

// serverVariable makes the test program an echo server, on the kind of connection that it names.
const serverVariable = "WEFTNET_TEST_SERVER"

// httpPrefix before a kind selects an HTTP server.
const httpPrefix = "http over "

var weftKinds = map[string][]weft.Option{
	"shm":       {weft.WithTransport("auto")},
	"tls":       {weft.WithTransport("tls")},
	"plaintext": {weft.WithTransport("tcp"), weft.WithPlaintext()},
}

func standardTLSConfig() *tls.Config {
	config, _ := identity.Config(secret) // fails only on a secret that FIPS mode refuses
	return config
}

func listenFor(kind string) (net.Listener, error) {
	switch kind {
	case "unix":
		return net.Listen("unix", "@weftnet-"+rand.Text())
	case "crypto/tls":
		return tls.Listen("tcp", "127.0.0.1:0", standardTLSConfig())
	}
	e, err := weft.Open(append(weftKinds[kind], weft.WithSecret(secret))...)
	if err != nil {
		return nil, err
	}
	return weftnet.Listen(e, "127.0.0.1:0")
}

// runServer serves until its input ends. A client first sends its request size.
func runServer(kind string) {
	kind, isHTTP := strings.CutPrefix(kind, httpPrefix)
	l, err := listenFor(kind)
	if err != nil {
		panic(err)
	}
	fmt.Println(l.Addr())
	go func() {
		if isHTTP {
			panic(http.Serve(l, http.HandlerFunc(echoBody)))
		}
		for conn, err := l.Accept(); err == nil; conn, err = l.Accept() {
			go func() {
				var size uint32
				err := binary.Read(conn, binary.LittleEndian, &size)
				for request := make([]byte, size); err == nil; {
					if _, err = io.ReadFull(conn, request); err == nil {
						_, err = conn.Write(request)
					}
				}
				_ = conn.Close()
			}()
		}
	}()
	_, _ = io.Copy(io.Discard, os.Stdin)
}

// server is another process.
type server struct {
	kind, address string
	pid           int
}

func startServer(b *testing.B, kind string) server {
	cmd := exec.Command(os.Args[0])
	cmd.Env, cmd.Stderr = append(os.Environ(), serverVariable+"="+kind), os.Stderr
	in, inErr := cmd.StdinPipe()
	out, outErr := cmd.StdoutPipe()
	requireNoError(b, inErr, outErr, cmd.Start())
	b.Cleanup(func() { requireNoError(b, in.Close(), cmd.Wait()) })
	address, err := bufio.NewReader(out).ReadString('\n')
	requireNoError(b, err)
	return server{strings.TrimPrefix(kind, httpPrefix), strings.TrimSpace(address), cmd.Process.Pid}
}

// newDialer returns a function whose connections share an endpoint.
func (s server) newDialer(b *testing.B) func() (net.Conn, error) {
	switch s.kind {
	case "unix":
		return func() (net.Conn, error) { return net.Dial("unix", s.address) }
	case "crypto/tls":
		return func() (net.Conn, error) { return tls.Dial("tcp", s.address, standardTLSConfig()) }
	}
	e := openEndpoint(b, weftKinds[s.kind]...)
	return func() (net.Conn, error) { return weftnet.Dial(context.Background(), e, s.address) }
}

// caller sends requests and accumulates their time.
type caller struct {
	net.Conn
	request []byte
	calls   int
	elapsed time.Duration
}

func newCaller(b *testing.B, dial func() (net.Conn, error), size int) *caller {
	conn, err := dial()
	requireNoError(b, err)
	b.Cleanup(func() { requireNoError(b, conn.Close()) })
	requireNoError(b, binary.Write(conn, binary.LittleEndian, uint32(size)))
	c := &caller{Conn: conn, request: make([]byte, size)}
	c.call(b)
	return c
}

func (c *caller) call(b *testing.B) {
	_, err := c.Write(c.request)
	if err == nil {
		_, err = io.ReadFull(c, c.request)
	}
	if err != nil {
		b.Fatal(err)
	}
}

func (c *caller) callFor(b *testing.B, d time.Duration) {
	// The previous kind's goroutines may still be spinning.
	time.Sleep(2 * time.Millisecond)
	start := time.Now()
	for time.Since(start) < d {
		for range 8 {
			c.call(b)
		}
		c.calls += 8
	}
	c.elapsed += time.Since(start)
}

func (c *caller) mean() float64 { return float64(c.elapsed) / float64(c.calls) }

// compareLatency interleaves the kinds, so that all see the same noise, and returns their round-trip times.
func compareLatency(b *testing.B, size int, kinds ...string) map[string]float64 {
	var callers []*caller
	for _, kind := range kinds {
		callers = append(callers, newCaller(b, startServer(b, kind).newDialer(b), size))
	}
	for b.Loop() {
		for _, c := range callers {
			c.callFor(b, 50*time.Millisecond)
		}
	}
	times := map[string]float64{}
	for i, kind := range kinds {
		times[kind] = callers[i].mean()
		b.ReportMetric(times[kind], "ns/"+strings.ReplaceAll(kind, "/", "-"))
	}
	b.ReportMetric(0, "ns/op")
	return times
}

func BenchmarkVersusUnixSocket(b *testing.B) {
	if times := compareLatency(b, 64, "shm", "unix"); times["unix"] < 5*times["shm"] {
		b.Errorf("only %.1f times as fast", times["unix"]/times["shm"])
	}
}

func BenchmarkTLS(b *testing.B) {
	for _, size := range []int{8, 4 << 10, 64 << 10, 1 << 20} {
		b.Run(fmt.Sprint(size), func(b *testing.B) {
			if times := compareLatency(b, size, "plaintext", "tls", "crypto/tls"); times["tls"] > times["crypto/tls"] {
				b.Errorf("slower than crypto/tls: %v", times)
			}
		})
	}
}

// residentBytes returns the bytes that a process has in memory, and half of those in memory files.
func residentBytes(b *testing.B, pid int) (bytes int) {
	field := func(file, name string) (kib int) {
		text, err := os.ReadFile(file)
		requireNoError(b, err)
		_, rest, _ := strings.Cut(string(text), "\n"+name)
		_, err = fmt.Sscan(rest, &kib)
		requireNoError(b, err)
		return kib << 10
	}
	// A ring has pages that neither end has touched, and a mapping far longer than its resident pages.
	// So this uses the host's count, which the two ends share.
	return field(fmt.Sprintf("/proc/%d/status", pid), "RssAnon:") + field("/proc/meminfo", "Shmem:")/2
}

func BenchmarkAThousandClients(b *testing.B) {
	const clients, bytesPerClient = 1000, 256 << 10
	for _, kind := range []string{"shm", "tls"} {
		b.Run(kind, func(b *testing.B) {
			empty, full := startServer(b, kind), startServer(b, kind)
			unloaded, loaded := newCaller(b, empty.newDialer(b), 64), newCaller(b, full.newDialer(b), 64)
			before, dial := residentBytes(b, full.pid), full.newDialer(b)
			for range clients - 1 {
				newCaller(b, dial, 64)
			}
			each := (residentBytes(b, full.pid) - before) / (clients - 1)
			for b.Loop() {
				unloaded.callFor(b, 50*time.Millisecond)
				loaded.callFor(b, 50*time.Millisecond)
			}
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(unloaded.mean(), "ns/unloaded")
			b.ReportMetric(loaded.mean(), "ns/loaded")
			b.ReportMetric(float64(each), "B/client")
			if each > bytesPerClient || loaded.mean() > 2*unloaded.mean() {
				b.Errorf("a client takes %d bytes, and a request %.0f ns, against %.0f ns alone", each, loaded.mean(), unloaded.mean())
			}
		})
	}
}
