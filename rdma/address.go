package rdma

import (
	"fmt"
	"math/bits"
	"net/netip"
	"slices"

	"github.com/weft/weft/internal/memory"
	"github.com/weft/weft/rdma/internal/verbs"
)

const (
	// maxAddresses bounds the addresses that a rank sends, and maxRoutes the address pairs that two ranks try.
	maxAddresses = 64
	maxRoutes    = 6
)

// address is one GID of a port. The exported fields are sent to peers.
type address struct {
	Device      string
	Port, Index uint8
	Kind        verbs.GIDKind
	GID         netip.Addr
	LID         uint16
	Global      bool
	MTU         verbs.MTU
	MaxReads    uint8
	NIC         memory.NIC
	// SubnetBits is the length of the subnet's prefix, or 0 if that is unknown.
	SubnetBits int
	// Order is the index of the port among those that this handshake may use, best first.
	Order int
	// Suspect is set if probes from the address have failed, and none has succeeded.
	Suspect bool

	port *port
}

func (a address) String() string {
	return fmt.Sprintf("%s port %d GID %d (%v, %v)", a.Device, a.Port, a.Index, a.GID, a.Kind)
}

// priority is lowest for the addresses that are most likely to reach other hosts.
func (a address) priority() int {
	switch {
	case a.Kind == verbs.InfiniBand:
		return 0
	case a.GID.IsLinkLocalUnicast():
		return 3
	case a.Kind == verbs.RoCEv1:
		return 2
	}
	return 1
}

// limitAddresses keeps the best maxAddresses of all.
func limitAddresses(all []address) []address {
	slices.SortStableFunc(all, func(a, b address) int { return a.priority() - b.priority() })
	return all[:min(len(all), maxAddresses)]
}

// route is a pair of addresses, as indexes into the dialer's list and the listener's.
type route struct{ dialer, listener int }

// listRoutes returns the routes to try, best first. Both ends compute the same list.
func listRoutes(dialer, listener []address) (chosen []route) {
	type candidate struct {
		route
		scores []int
	}
	// Two hosts may have the same address on a bridge of their own, where it reaches only the local host.
	oneHost := slices.EqualFunc(dialer, listener, func(a, b address) bool { return a.GID == b.GID })
	var all []candidate
	for i, a := range dialer {
		for j, b := range listener {
			if a.Kind == b.Kind && a.GID.Is4() == b.GID.Is4() && a.priority() == b.priority() {
				scores := []int{
					countTrue(oneHost || a.GID != b.GID), -countTrue(a.Suspect, b.Suspect), -a.priority(),
					countTrue(a.sharesSubnet(b)), -a.Order - b.Order, commonPrefixLength(a.GID, b.GID),
				}
				all = append(all, candidate{route{i, j}, scores})
			}
		}
	}
	slices.SortStableFunc(all, func(a, b candidate) int { return slices.Compare(b.scores, a.scores) })
	// Each address gets its best route before any gets a second, so that one failed network cannot use up maxRoutes.
	var deferred []route
	for _, c := range all {
		if slices.ContainsFunc(chosen, func(r route) bool { return r.dialer == c.dialer || r.listener == c.listener }) {
			deferred = append(deferred, c.route)
		} else {
			chosen = append(chosen, c.route)
		}
	}
	chosen = append(chosen, deferred...)
	return chosen[:min(len(chosen), maxRoutes)]
}

func countTrue(conditions ...bool) (n int) {
	for _, condition := range conditions {
		if condition {
			n++
		}
	}
	return n
}

// sharesSubnet comes before the ranks' preferences, since the subnets of different NICs often have no route between them.
func (a address) sharesSubnet(b address) bool {
	return a.SubnetBits > 0 && a.SubnetBits == b.SubnetBits && netip.PrefixFrom(a.GID, a.SubnetBits).Contains(b.GID)
}

// commonPrefixLength is in bits. It is high for two addresses of one subnet.
func commonPrefixLength(a, b netip.Addr) int {
	x, y := a.As16(), b.As16()
	for i := range x {
		if x[i] != y[i] {
			return 8*i + bits.LeadingZeros8(x[i]^y[i])
		}
	}
	return 8 * len(x)
}

// pathTo returns the path from a to peer.
func (a address) pathTo(peer address) verbs.Path {
	return verbs.Path{
		Port: a.Port, GIDIndex: a.Index, MTU: min(a.MTU, peer.MTU), MaxReads: min(a.MaxReads, peer.MaxReads),
		Global: a.Global || peer.Global, PeerLID: peer.LID, PeerGID: peer.GID, PKeyIndex: a.port.pkeyIndex,
	}
}
