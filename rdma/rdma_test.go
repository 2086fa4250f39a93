package rdma

import (
	"bytes"
	"context"
	"errors"
	"slices"
	"strings"
	"testing"
	"testing/fstest"

	"pgregory.net/rapid"

	"github.com/weft/weft"
	"github.com/weft/weft/internal/config"
	"github.com/weft/weft/internal/nic"
	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/internal/wire"
	"github.com/weft/weft/wefttest"
)

func withoutLibrary(c *config.Config) {
	c.Providers = append(c.Providers, func(nic.Policy) transport.Provider { return &provider{library: "libibverbs-that-is-missing.so"} })
}

func TestAutoRunsWithOrWithoutRDMA(t *testing.T) {
	for _, option := range []weft.Option{Transport(), withoutLibrary} {
		barrier := func(ctx context.Context, world *weft.Team) error { return world.Barrier(ctx) }
		wefttest.Run(t, 2, barrier, option, weft.WithTransport("auto"))
	}
}

func TestSelectedTransportFailsWithCause(t *testing.T) {
	_, err := weft.Join(t.Context(), withoutLibrary, Transport(), weft.WithTransport(transportName))
	if err == nil || !strings.Contains(err.Error(), "cannot load libibverbs") {
		t.Errorf("got %v", err)
	}
}

func TestStartDistinguishesMissingDeviceFromFault(t *testing.T) {
	for file, expected := range map[string]bool{"sys/class/net/eth0": true, "sys/class/infiniband/mlx5_0": false} {
		err := (&provider{library: "libibverbs-that-is-missing.so", policy: nic.Policy{Root: fstest.MapFS{file: {}}}}).Start()
		if _, notPresent := errors.AsType[transport.NotPresentError](err); err == nil || notPresent != expected {
			t.Errorf("got error %#v, expected NotPresentError: %t", err, expected)
		}
	}
}

func TestOptionIsIdempotent(t *testing.T) {
	var c config.Config
	Transport()(&c)
	Transport()(&c)
	if len(c.Providers) != 1 {
		t.Errorf("there are %d transports", len(c.Providers))
	}
}

func TestRingAllocationsNeverOverlap(t *testing.T) {
	memory := make([]byte, ringSize+stagedFragmentSize)
	rapid.Check(t, func(t *rapid.T) {
		type allocation struct {
			from, to int
			end      uint64
		}
		r := ring{bytes: memory}
		var allocated []allocation
		sizes := rapid.OneOf(rapid.IntRange(0, stagedFragmentSize), rapid.IntRange(stagedFragmentSize/2, stagedFragmentSize))
		for _, size := range rapid.SliceOfN(sizes, 40, 80).Draw(t, "sizes") {
			for ; !r.fits(size); allocated = allocated[1:] {
				r.tail = allocated[0].end
			}
			from := len(memory) - cap(r.freeSpace()[:size])
			for _, l := range allocated {
				if max(from, l.from) < min(from+size, l.to) {
					t.Fatalf("%d bytes at %d overlap %v", size, from, l)
				}
			}
			allocated = append(allocated, allocation{from, from + size, r.allocate(size)})
		}
	})
}

func FuzzPacket(f *testing.F) {
	f.Add(append(wire.Header{Meta: wire.Meta(wire.Short, 0, 0)}.WithSize(2).Append(nil), 1, 2, 3))
	f.Add(wire.Header{Meta: wire.Meta(wire.Data, 0, 0)}.WithSize(1 << 31).Append(nil))
	f.Add(wire.Header{Meta: uint64(wire.RMACompletion)}.Append(nil))
	f.Fuzz(func(t *testing.T, packet []byte) {
		h, body, rest, ok := wire.ParseFrame(packet)
		encoded := slices.Concat(h.Append(nil), body, rest)
		if ok && (h.Kind() >= wire.RMACompletion || h.Size() != len(body) || !bytes.Equal(encoded, packet)) {
			t.Errorf("header %+v, %d bytes and %d more", h, len(body), len(rest))
		}
	})
}

func FuzzHandshakeMessage(f *testing.F) {
	text := `{"Addresses":[{"GID":"10.0.0.1","Kind":2},{"MTU":99}]}`
	f.Add(append([]byte{byte(len(text)), 0, 0, 0}, text...))
	f.Add([]byte("GET / HTTP/1.1\r\n"))
	f.Fuzz(func(t *testing.T, stream []byte) {
		n, _ := exchangeMessages(bytes.NewBuffer(stream), handshakeMessage{}, nil)
		if len(n.Addresses) > maxAddresses || len(listRoutes(n.Addresses, n.Addresses)) > maxRoutes {
			t.Errorf("%d addresses", len(n.Addresses))
		}
	})
}
