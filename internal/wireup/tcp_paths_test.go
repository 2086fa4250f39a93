package wireup

import (
	"fmt"
	"net"
	"net/netip"
	"strings"
	"testing"
)

// parseHost takes interfaces that are separated by spaces, each a list of prefixes. A virtual one starts with "~".
func parseHost(text string) (record addressRecord, addresses []localAddress) {
	for index, field := range strings.Fields(text) {
		for prefixText := range strings.SplitSeq(strings.TrimPrefix(field, "~"), ",") {
			prefix := netip.MustParsePrefix(prefixText)
			record.addTCPAddress(netip.AddrPortFrom(prefix.Addr(), 7), index)
			addresses = append(addresses, localAddress{prefix, index, field[0] != '~'})
		}
	}
	return record, addresses
}

func planBetween(localText, peerText string) *pathPlan {
	local, addresses := parseHost(localText)
	peer, _ := parseHost(peerText)
	return planPaths(local, peer, addresses, peer.tcpAddresses)
}

func formatPaths(paths []tcpPath) string {
	var parts []string
	for _, p := range paths {
		parts = append(parts, fmt.Sprint(p.local.Addr(), ">", p.remote.Addr()))
	}
	return strings.Join(parts, " ")
}

func TestPlanPaths(t *testing.T) {
	for name, c := range map[string]struct{ local, peer, expected string }{
		"dual stack is one path": {"10.0.0.1/24,fd00::1/64", "10.0.0.2/24,fd00::2/64", "10.0.0.1>10.0.0.2"},
		"rails in the local order": {
			"10.0.1.1/24 10.0.0.1/24", "10.0.0.2/24 10.0.1.2/24", "10.0.1.1>10.0.1.2 10.0.0.1>10.0.0.2",
		},
		"one subnet": {"10.0.0.1/24 10.0.0.2/24", "10.0.0.3/24 10.0.0.4/24", "10.0.0.1>10.0.0.3 10.0.0.2>10.0.0.4"},
		"one to two": {"10.0.0.1/24", "10.0.0.3/24 10.0.0.4/24", "10.0.0.1>10.0.0.3 10.0.0.1>10.0.0.4"},
		"routed":     {"10.1.0.0/31 10.1.1.0/31", "10.2.0.0/31 10.2.1.0/31", "10.1.0.0>10.2.0.0 10.1.1.0>10.2.1.0"},
		"container bridges": {
			"10.0.0.1/24 ~10.244.1.1/24", "10.0.0.2/24 ~10.244.2.1/24", "10.0.0.1>10.0.0.2",
		},
		"VPN beside a NIC": {"10.0.0.1/24 ~10.8.0.1/24", "10.0.0.2/24 ~10.8.0.2/24", "10.0.0.1>10.0.0.2"},
		"VPN between sites": {
			"10.1.0.1/24 ~10.8.0.1/24", "10.2.0.1/24 ~10.8.0.2/24", "10.8.0.1>10.8.0.2 10.1.0.1>10.2.0.1",
		},
		"other family": {"10.0.0.1/24", "fd00::2/64", ""},
	} {
		if got := formatPaths(planBetween(c.local, c.peer).paths); got != c.expected {
			t.Errorf("%s: got the paths %q, expected %q", name, got, c.expected)
		}
	}
}

// addressedConn has only addresses.
type addressedConn struct {
	net.Conn
	local, remote string
}

func (c addressedConn) LocalAddr() net.Addr {
	return net.TCPAddrFromAddrPort(netip.MustParseAddrPort(c.local))
}

func (c addressedConn) RemoteAddr() net.Addr {
	return net.TCPAddrFromAddrPort(netip.MustParseAddrPort(c.remote))
}

func TestFirstConnectionIsLocatedOnItsPath(t *testing.T) {
	plan := planBetween("10.0.0.1/24 10.0.1.1/24,fd00::1/64", "10.0.0.2/24 10.0.1.2/24,fd00::2/64")
	for conn, expected := range map[addressedConn]string{
		{local: "10.0.0.1:99", remote: "10.0.0.2:7"}:   "0 of 10.0.0.1>10.0.0.2 10.0.1.1>10.0.1.2",
		{local: "[fd00::1]:99", remote: "[fd00::2]:7"}: "1 of 10.0.0.1>10.0.0.2 fd00::1>fd00::2",
		{local: "10.0.0.1:99", remote: "192.0.2.1:7"}:  "0 of 10.0.0.1>192.0.2.1",
	} {
		paths, index := plan.locate(conn)
		if got := fmt.Sprint(index, " of ", formatPaths(paths)); got != expected || paths[index].local.Port() != 7 {
			t.Errorf("got path %s with the local address %v, expected %s with port 7", got, paths[index].local, expected)
		}
	}
}
