package multipath

import (
	"errors"
	"fmt"
	"net"
	"runtime"
	"sync"
	"testing"
	"time"

	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/internal/transport/tcp"
	"github.com/weft/weft/internal/transport/transporttest"
	"github.com/weft/weft/internal/wire"
)

// bondedTransport opens links of memberCount healthy TCP connections, and passes the addresses for them through sockets.
type bondedTransport struct {
	*tcp.Transport
	group       *Group
	memberCount int
	sockets     *sync.Map
}

type bondedSession struct {
	transport.Session
	bondedTransport
	isDialer bool
}

func (b bondedTransport) Authenticate(conn net.Conn, secret []byte, isDialer bool) (transport.Session, error) {
	session, err := b.Transport.Authenticate(conn, secret, isDialer)
	return bondedSession{session, b, isDialer}, err
}

func (s bondedSession) Open() (transport.Link, error) {
	first, err := s.Session.Open()
	if err != nil {
		return nil, err
	}
	options := Options{IsDialer: s.isDialer, PathCount: s.memberCount, MaxConnections: 1, KeepAlive: testKeepAlive}
	options.IsEncrypted = s.Plaintext == tcp.PlaintextNever
	l := s.group.Bond(first, 0, options)
	for path := 1; path < s.memberCount; path++ {
		link, err := s.openMember(path)
		if err != nil {
			return nil, errors.Join(err, l.Close())
		}
		m := newMember(link, uint64(path), path/2)
		m.setState(healthy)
		l.setMembers(append(l.members, m), nil)
	}
	return l, nil
}

func (s bondedSession) openMember(path int) (transport.Link, error) {
	conn, err := s.connect(path)
	if err != nil {
		return nil, err
	}
	defer conn.Close() //nolint:errcheck // the link has its own descriptor
	// The transport keeps the key of its first secret.
	session, err := s.Transport.Authenticate(conn, nil, s.isDialer)
	if err != nil {
		return nil, err
	}
	return session.Open()
}

func (s bondedSession) connect(path int) (net.Conn, error) {
	value, _ := s.sockets.LoadOrStore(path, make(chan string))
	addresses := value.(chan string)
	if s.isDialer {
		return net.Dial("tcp", <-addresses)
	}
	listener, err := s.Listen()
	if err != nil {
		return nil, err
	}
	defer listener.Close() //nolint:errcheck // it has served its purpose
	addresses <- listener.Addr().String()
	return listener.Accept()
}

// newBondedTransports returns a function that makes the transport of each process.
func newBondedTransports(tb testing.TB, plaintext tcp.PlaintextPolicy, memberCount int) func() transport.Transport {
	sockets := new(sync.Map)
	return func() transport.Transport {
		group, err := NewGroup()
		if err != nil {
			tb.Fatal(err)
		}
		group.tickDelay = time.Hour // The conformance suite expects an idle link to have no event.
		tb.Cleanup(func() {
			if err := group.Close(); err != nil {
				tb.Error(err)
			}
		})
		return bondedTransport{&tcp.Transport{Plaintext: plaintext}, group, memberCount, sockets}
	}
}

func TestConformance(t *testing.T) {
	t.Run("one member", func(t *testing.T) { transporttest.Run(t, newBondedTransports(t, tcp.PlaintextAlways, 1)) })
	t.Run("three encrypted", func(t *testing.T) { transporttest.Run(t, newBondedTransports(t, tcp.PlaintextNever, 3)) })
}

// newExchange returns a function that sends size bytes each way between two links.
func newExchange(tb testing.TB, newTransport func() transport.Transport, size int) func() {
	a, b := transporttest.OpenLinks(tb, newTransport)
	if err := errors.Join(a.SetOwner(new(transporttest.SendLock)), b.SetOwner(new(transporttest.SendLock))); err != nil {
		tb.Fatal(err)
	}
	source, destination := make([]byte, size), make([]byte, size)
	send := func(from, to transport.Link) {
		to.Next()
		for unsent, unfilled := source, destination; len(unfilled) > 0; {
			unsent = sendChunks(from, unsent)
			if !from.Flush() || len(unsent) > 0 {
				from.Next()
			}
			unfilled = receiveChunks(to, unfilled)
		}
	}
	return func() {
		send(a, b)
		send(b, a)
	}
}

// sendChunks sends data as the engine does until the link would block, and returns the rest.
func sendChunks(link transport.Link, data []byte) []byte {
	for len(data) > 0 {
		h, size := wire.Header{Meta: uint64(wire.Data)}, min(len(data), maxStripeSize)
		if size < len(data) {
			h.Meta |= wire.More
		}
		if link.Send(h, data[:size]) == transport.WouldBlock {
			break
		}
		data = data[size:]
	}
	return data
}

// receiveChunks fills the start of buffer with what has arrived, and returns the rest.
func receiveChunks(link transport.Link, buffer []byte) []byte {
	for len(buffer) > 0 {
		h, body := link.Next()
		if h.Kind() != wire.Data {
			break
		}
		buffer = buffer[copy(buffer, body):]
		buffer = buffer[link.Fill(buffer):]
	}
	return buffer
}

func TestSteadyTrafficAllocatesNothing(t *testing.T) {
	// The average is rounded down. Under the race detector a sync.Pool drops one block in four.
	for _, size := range []int{8, 4 << 10} {
		if count := testing.AllocsPerRun(200, newExchange(t, newBondedTransports(t, tcp.PlaintextAlways, 3), size)); count > 0 {
			t.Errorf("an exchange of %d bytes makes %v allocations", size, count)
		}
	}
}

// BenchmarkRoundTrip has one goroutine make both ends' calls, with a poll that finds nothing before each message.
func BenchmarkRoundTrip(b *testing.B) {
	for _, memberCount := range []int{0, 1, 4} {
		b.Run(fmt.Sprint(memberCount, " members"), func(b *testing.B) {
			newTransport := newBondedTransports(b, tcp.PlaintextAlways, memberCount)
			if memberCount == 0 {
				newTransport = func() transport.Transport { return new(tcp.Transport) }
			}
			exchange := newExchange(b, newTransport, 8)
			b.ReportAllocs()
			for b.Loop() {
				exchange()
			}
		})
	}
}

// BenchmarkParallelTLS has one goroutine make both ends' calls in turn, so that each end has all other CPUs idle.
func BenchmarkParallelTLS(b *testing.B) {
	const size = 1 << 20
	for _, memberCount := range []int{1, 2} {
		b.Run(fmt.Sprint(memberCount, " connections"), func(b *testing.B) {
			exchange := newExchange(b, newBondedTransports(b, tcp.PlaintextNever, memberCount), size)
			b.SetBytes(2 * size)
			for b.Loop() {
				exchange()
			}
		})
	}
}

func TestWorkersRunInParallel(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(3))
	// No call returns until all three have begun.
	var begun sync.WaitGroup
	w := workers{run: func(m *member) {
		begun.Done()
		begun.Wait()
		m.id++
	}}
	members := []*member{{}, {}, {}}
	for round := range uint64(100) {
		begun.Add(len(members))
		for _, m := range members {
			w.add(m)
		}
		w.runAll()
		for _, m := range members {
			if m.id != round+1 {
				t.Fatalf("after %d rounds, a member has run %d times", round+1, m.id)
			}
		}
	}
}
