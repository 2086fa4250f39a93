package wireup

import (
	"net"
	"net/netip"
	"slices"

	"github.com/weft/weft/internal/transport/multipath"
)

// tcpPath is a local address and one of the peer. A port is that of a listener, or 0 if that end has none there.
type tcpPath struct{ local, remote netip.AddrPort }

// pathPlan pairs this host's interfaces with a peer's.
type pathPlan struct {
	local, peer addressRecord
	addresses   []localAddress
	paths       []tcpPath
	// pairs has the local and the remote interface of each path.
	pairs [][2]int
}

// planPaths returns the paths to peer, best first. Each interface is on one path if that is possible, and on
// at least one if it shares a subnet with the other host. reachable has the addresses of peer that may be used.
func planPaths(local, peer addressRecord, addresses []localAddress, reachable []netip.AddrPort) *pathPlan {
	p := &pathPlan{local: local, peer: peer, addresses: addresses}
	sharesSubnet := func(from localAddress, to netip.Addr) bool { return from.prefix.Contains(to) }
	// A host's virtual interfaces are mostly container bridges, whose routed traffic would leave by a NIC that has a path already.
	hasPhysical := slices.ContainsFunc(addresses, func(a localAddress) bool { return a.isPhysical })
	isRouted := func(from localAddress, to netip.Addr) bool {
		isOnSubnet := slices.ContainsFunc(addresses, func(a localAddress) bool { return sharesSubnet(a, to) })
		return !isOnSubnet && from.prefix.Addr().Is4() == to.Is4() && from.isPhysical == hasPhysical
	}
	// Beside a NIC on the peer's subnet, a virtual interface is a tunnel over that NIC, or a bridge whose subnet only looks alike.
	hasDirectNIC := slices.ContainsFunc(addresses, func(a localAddress) bool {
		return a.isPhysical && slices.ContainsFunc(reachable, func(to netip.AddrPort) bool { return sharesSubnet(a, to.Addr()) })
	})
	isDirect := func(from localAddress, to netip.Addr) bool {
		return sharesSubnet(from, to) && (from.isPhysical || !hasDirectNIC)
	}
	p.addPairs(reachable, isDirect, 0)
	p.addPairs(reachable, isDirect, 1)
	p.addPairs(reachable, isRouted, 0)
	return p
}

// addPairs adds a path for each pair of addresses that connects, and of whose interfaces at most maxUsed are on a path.
func (p *pathPlan) addPairs(reachable []netip.AddrPort, connects func(localAddress, netip.Addr) bool, maxUsed int) {
	for _, from := range p.addresses {
		for _, to := range reachable {
			pair := [2]int{from.interfaceIndex, p.peer.findInterface(to.Addr())}
			if connects(from, to.Addr()) && p.countUsed(pair) <= maxUsed && len(p.paths) < multipath.MaxPaths-1 {
				p.pairs = append(p.pairs, pair)
				p.paths = append(p.paths, tcpPath{p.local.findListener(from.prefix.Addr()), to})
			}
		}
	}
}

func (p *pathPlan) countUsed(pair [2]int) (count int) {
	for side, index := range pair {
		if slices.ContainsFunc(p.pairs, func(other [2]int) bool { return other[side] == index }) {
			count++
		}
	}
	return count
}

// locate returns the paths, and the index of the one that conn is on. That path then has the addresses of conn, which
// are known to work. If there is none, conn has gone through a proxy or a route that the plan lacks, and is the only path.
func (p *pathPlan) locate(conn net.Conn) (paths []tcpPath, index int) {
	actual := tcpPath{p.local.findListener(getAddrPort(conn.LocalAddr()).Addr()), getAddrPort(conn.RemoteAddr())}
	pair := [2]int{-1, p.peer.findInterface(actual.remote.Addr())}
	for _, a := range p.addresses {
		if a.prefix.Addr() == actual.local.Addr() {
			pair[0] = a.interfaceIndex
		}
	}
	index = slices.Index(p.pairs, pair)
	if index < 0 {
		index = slices.IndexFunc(p.pairs, func(other [2]int) bool { return other[1] == pair[1] })
	}
	if index < 0 {
		return []tcpPath{actual}, 0
	}
	paths = slices.Clone(p.paths)
	paths[index] = actual
	return paths, index
}

func getAddrPort(address net.Addr) netip.AddrPort {
	parsed := address.(*net.TCPAddr).AddrPort()
	return netip.AddrPortFrom(parsed.Addr().Unmap(), parsed.Port())
}

// planPathsTo is planPaths for this host. It reads nothing about the host if the peer is reached over loopback.
func (c *Connector) planPathsTo(peer addressRecord, reachable []netip.AddrPort) *pathPlan {
	var addresses []localAddress
	if len(reachable) > 0 && !reachable[0].Addr().IsLoopback() {
		addresses, _ = c.localAddresses() // The first connection is then the only path.
	}
	return planPaths(c.local, peer, addresses, reachable)
}
