package tcp

import (
	"bytes"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/weft/weft/internal/socketpair"
	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/internal/transport/transporttest"
	"github.com/weft/weft/internal/wire"
)

func TestConformance(t *testing.T) {
	transporttest.Run(t, func() transport.Transport { return new(Transport) })
}

func TestConformanceWithTLS(t *testing.T) {
	transporttest.Run(t, func() transport.Transport { return &Transport{Plaintext: PlaintextNever} })
}

// For any input, hasFrame agrees with Take, and each body has the size in its header.
func FuzzStream(f *testing.F) {
	f.Add(append(wire.Header{Meta: wire.Meta(wire.Short, 0, 0)}.WithSize(2).Append(nil), 1, 2, 3))
	f.Add(append(wire.Header{Meta: wire.Meta(wire.Data, 0, 0)}.WithSize(1<<31).Append(nil), 1, 2, 3))
	f.Add([]byte("GET / HTTP/1.1\r\nHost: localhost\r\n\r\n"))
	f.Fuzz(func(t *testing.T, stream []byte) {
		r := newReceiver(-1)
		r.end = copy(r.in, stream)
		for {
			ready := r.hasFrame()
			h, body := r.Take()
			if ready != (h.Kind() != wire.None) || len(body) != h.Size() || h.Kind() == wire.Wrap {
				t.Fatalf("ready %t, header %+v, %d bytes", ready, h, len(body))
			}
			if !ready || h.Kind() == wire.LinkFailed {
				return
			}
		}
	})
}

// However the stream is split into reads, and whether or not Fill takes part, the frames are the same.
func FuzzReads(f *testing.F) {
	data := append(wire.Header{Meta: wire.Meta(wire.Data, 0, 0)}.WithSize(5000).Append(nil), make([]byte, 5000)...)
	f.Add(append(wire.Header{Meta: wire.Meta(wire.Short, 0, 0)}.WithSize(2).Append(data), 1, 2), uint16(100), uint16(7))
	padded := appendPaddedHeader(nil, wire.Header{Meta: wire.Meta(wire.Data, 0, 0)}.WithSize(3), maxPadding)
	f.Add(append(append(padded, 1, 2, 3), data...), uint16(4), uint16(2))
	f.Fuzz(func(t *testing.T, stream []byte, fragmentSize, fill uint16) {
		expected := readAll(t, stream, 1<<12, 0)
		if got := readAll(t, stream, int(fragmentSize%(1<<12))+1, int(fill)); !bytes.Equal(got, expected) {
			t.Fatalf("got %x, expected %x", got, expected)
		}
	})
}

// readAll passes a stream through a socket in fragments, and returns the bodies with the header of each frame but Data.
func readAll(t *testing.T, stream []byte, fragmentSize, fill int) (all []byte) {
	fds, err := socketpair.New(unix.SOCK_STREAM)
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _, _ = unix.Close(fds[0]), unix.Close(fds[1]) }()
	r := newReceiver(fds[0])
	fillBuffer := make([]byte, fill)
	for {
		h, body := r.Next()
		switch h.Kind() {
		case wire.LinkFailed:
			return all
		case wire.Data:
			all = append(all, body...)
			all = append(all, fillBuffer[:r.Fill(fillBuffer)]...)
		case wire.None:
			n, err := unix.Write(fds[1], stream[:min(fragmentSize, len(stream))])
			stream = stream[max(n, 0):]
			if err != nil || len(stream) == 0 {
				_ = unix.Shutdown(fds[1], unix.SHUT_WR) // it may be shut already
			}
		default:
			all = append(h.Append(all), body...)
		}
	}
}
