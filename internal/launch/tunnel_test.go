package launch

import (
	"bytes"
	"crypto/rand"
	"io"
	"net"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

func newTunnelPair(t *testing.T) (local, remote *tunnel) {
	a, b := net.Pipe()
	t.Cleanup(func() { _, _ = a.Close(), b.Close() })
	return newTunnel(a, a), newTunnel(b, b)
}

func TestUnreadStreamDoesNotBlockTheTunnel(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		local, remote := newTunnelPair(t)
		go local.runHeartbeat(time.Second)
		go remote.runHeartbeat(time.Second)
		expected := make([]byte, 4*windowChunks*maxChunk)
		_, _ = rand.Read(expected)
		input := bytes.NewReader(expected)
		go remote.getStream(0, stdoutStream).copyFrom(input)
		time.Sleep(time.Minute)
		synctest.Wait()
		if sent := len(expected) - input.Len(); sent > (windowChunks+1)*maxChunk {
			t.Errorf("%d bytes were sent on an unread stream", sent)
		}

		go remote.getStream(1, stdoutStream).copyFrom(strings.NewReader("other"))
		remote.send(message{Kind: msgIdle})
		if got, _ := io.ReadAll(local.getStream(1, stdoutStream)); string(got) != "other" || (<-local.control).Kind != msgIdle {
			t.Errorf("another stream gave %q, or the control message was lost", got)
		}
		if got, _ := io.ReadAll(local.getStream(0, stdoutStream)); !bytes.Equal(got, expected) {
			t.Errorf("sent %d bytes, received %d different bytes", len(expected), len(got))
		}
	})
}

func TestHeartbeatTimeoutClosesTheTunnel(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		local, _ := newTunnelPair(t)
		start := time.Now()
		local.runHeartbeat(time.Minute)
		if err := local.getError(); time.Since(start) != time.Minute || !strings.Contains(err.Error(), "no heartbeat for 1m") {
			t.Errorf("got %v after %v", err, time.Since(start))
		}
	})
}
