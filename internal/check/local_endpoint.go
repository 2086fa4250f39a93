package check

import (
	"cmp"
	"context"
	"crypto/rand"
	"net/netip"
	"slices"

	"github.com/weft/weft"
)

// checkLocalEndpoint has each rank open an endpoint with no collective call, and put to that of the next rank, by its address.
// The ring has only ranks that share memory, so that no port is open beyond loopback.
func checkLocalEndpoint(ctx context.Context, t *caseRun, own boundSegment) error {
	secret := []byte(rand.Text())
	if err := weft.Broadcast(ctx, t.team, secret, 0); err != nil {
		return err
	}
	locality, err := t.team.Locality(ctx)
	if err != nil {
		return err
	}
	ring := locality.Neighbourhoods[locality.Neighbourhood]
	index := slices.Index(ring, t.team.Rank())
	inner := *t
	inner.next, inner.previous = t.team.Peer(ring[(index+1)%len(ring)]), t.team.Peer(ring[(index+len(ring)-1)%len(ring)])
	return withOpenEndpoint(ctx, secret, func(server *weft.Endpoint) error {
		return withOpenEndpoint(ctx, secret, func(client *weft.Endpoint) error {
			return inner.putByAddress(ctx, server, client, own)
		})
	})
}

func withOpenEndpoint(ctx context.Context, secret []byte, use func(*weft.Endpoint) error) error {
	e, err := weft.Open(weft.WithSecret(secret), weft.WithTransport("auto"))
	if err != nil {
		return err
	}
	return cmp.Or(use(e), e.Close(ctx))
}

func (t *caseRun) putByAddress(ctx context.Context, server, client *weft.Endpoint, own boundSegment) error {
	type target struct {
		key  weft.Key
		port uint16
	}
	loopback := netip.AddrFrom4([4]byte{127, 0, 0, 1})
	key, bindErr := server.Bind(own.Segment, weft.ReadWrite)
	listener, listenErr := server.Listen(netip.AddrPortFrom(loopback, 0).String())
	if err := cmp.Or(bindErr, listenErr); err != nil {
		return err
	}
	ownTarget, next := []target{{key, netip.MustParseAddrPort(listener.Addr().String()).Port()}}, make([]target, 1)
	if _, err := weft.SendRecv(ctx, t.previous, 0, ownTarget, t.next, 0, next); err != nil {
		return err
	}
	connection, err := client.Dial(ctx, netip.AddrPortFrom(loopback, next[0].port).String())
	if err != nil {
		return err
	}
	if _, err := listener.Accept(ctx); err != nil {
		return err
	}
	return t.putAndVerify(ctx, weft.RemoteAt[byte](connection.Peer(0), next[0].key, 0), own)
}
