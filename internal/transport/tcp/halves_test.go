package tcp

import (
	"bytes"
	"errors"
	"fmt"
	"net"
	"runtime"
	"testing"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/weft/weft/internal/ordered"
	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/internal/wire"
)

func requireNoError(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// openLinkPair returns both ends of a connection on loopback.
func openLinkPair(t testing.TB, policy PlaintextPolicy) [2]*socketLink {
	return openLinkPairWith(t, &Transport{Plaintext: policy})
}

// openLinkPairWith gives each end a transport with the settings of template.
func openLinkPairWith(t testing.TB, template *Transport) (links [2]*socketLink) {
	listener, err := Listen("127.0.0.1:0")
	requireNoError(t, err)
	var conns [2]net.Conn
	conns[0], err = new(Transport).Connect(t.Context(), listener.Addr().String())
	requireNoError(t, err)
	conns[1], err = listener.Accept()
	requireNoError(t, errors.Join(err, listener.Close()))
	var group errgroup.Group
	for i, conn := range conns {
		group.Go(func() error {
			tr := &Transport{Plaintext: template.Plaintext, TLS: template.TLS, keyLimits: template.keyLimits}
			session, err := tr.Authenticate(conn, []byte("the secret of this test"), i == 0)
			if err != nil {
				return err
			}
			l, err := session.Open()
			if err != nil {
				return err
			}
			links[i] = l.(*socketLink)
			t.Cleanup(func() { requireNoError(t, l.Close()) })
			return conn.Close()
		})
	}
	requireNoError(t, group.Wait())
	return links
}

// sendFrames sends a Data frame of each size, with a prefix of payload.
func sendFrames(l *socketLink, payload []byte, sizes []int) {
	for _, size := range sizes {
		for l.Send(wire.Header{Meta: wire.Meta(wire.Data, 0, 0)}, payload[:size]) == transport.WouldBlock {
			runtime.Gosched()
		}
	}
	for !l.Flush() {
		runtime.Gosched()
	}
}

// receiveFrame receives a Data frame of len(dst) bytes with no system call outside Receive and Fill. It returns the bytes filled.
func receiveFrame(l *socketLink, dst []byte) (filled int, err error) {
	for len(dst) > 0 {
		if !l.Receive() {
			runtime.Gosched()
			continue
		}
		h, body := l.Take()
		if h.Kind() != wire.Data {
			return 0, fmt.Errorf("got a frame of kind %d after Receive, expected Data (link error: %w)", h.Kind(), l.Err())
		}
		dst = dst[copy(dst, body):]
		n := l.Fill(dst)
		dst, filled = dst[n:], filled+n
	}
	return filled, nil
}

// The target of a get may overwrite the data as soon as the origin has it. Only the race detector can fail this test.
func TestReadOfABodyHappensBeforeItsArrival(t *testing.T) {
	links, body := openLinkPair(t, PlaintextNever), make([]byte, 1000)
	var group errgroup.Group
	group.Go(func() error {
		sendFrames(links[0], body, []int{len(body)})
		return nil
	})
	_, err := receiveFrame(links[1], make([]byte, len(body)))
	ordered.AnnotateAcquire()
	copy(body, "the next put")
	requireNoError(t, errors.Join(err, group.Wait()))
}

func TestSendAndReceiveHalvesRunConcurrently(t *testing.T) {
	payload := make([]byte, maxChunkSize)
	for i := range payload {
		payload[i] = byte(i % 251)
	}
	var sizes []int
	for range 40 {
		sizes = append(sizes, 8, 8, 1000, wire.MaxBody, minDirectWriteSize, 1, maxChunkSize)
	}
	for _, policy := range []PlaintextPolicy{PlaintextAlways, PlaintextNever} {
		var group errgroup.Group
		for _, l := range openLinkPair(t, policy) {
			group.Go(func() error {
				sendFrames(l, payload, sizes)
				return nil
			})
			group.Go(func() error {
				totalFilled, buffer := 0, make([]byte, maxChunkSize)
				for i, size := range sizes {
					clear(buffer[:size])
					filled, err := receiveFrame(l, buffer[:size])
					if err != nil || !bytes.Equal(buffer[:size], payload[:size]) {
						t.Errorf("policy %d: frame %d of %d bytes differs; error: %v", policy, i, size, err)
					}
					totalFilled += filled
				}
				if totalFilled < 40*maxChunkSize/2 {
					return fmt.Errorf("policy %d: only %d bytes went directly to their destination", policy, totalFilled)
				}
				return nil
			})
		}
		requireNoError(t, group.Wait())
	}
}

// TLS responds to a corrupt record with an alert, which is a write by the receive half.
func TestCorruptRecordFailsALinkThatIsSending(t *testing.T) {
	links := openLinkPair(t, PlaintextNever)
	_, err := unix.Write(links[1].sender.fd, append([]byte{23, 3, 3, 0, 32}, make([]byte, 32)...))
	requireNoError(t, err)
	var group errgroup.Group
	group.Go(func() error {
		sendFrames(links[0], make([]byte, 8), []int{8, 8, 8, 8})
		return nil
	})
	_, err = receiveFrame(links[0], make([]byte, 1))
	if !errors.Is(err, transport.ErrDisconnected) {
		t.Errorf("got %v, expected ErrDisconnected", err)
	}
	requireNoError(t, group.Wait())
}
