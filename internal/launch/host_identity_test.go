package launch

import (
	"context"
	"net/netip"
	"slices"
	"testing"

	"github.com/weft/weft/internal/hostlist"
)

func TestOwnHostIsRecognizedUnderAnyName(t *testing.T) {
	parse := netip.MustParseAddr
	hostsFile := map[string][]netip.Addr{
		"compute-7": {parse("::ffff:10.0.0.1")}, "debian": {parse("127.0.1.1")}, "node2": {parse("10.0.0.2")},
		"round-robin": {parse("10.0.0.1"), parse("10.0.0.2")},
	}
	dns := map[string][]netip.Addr{
		"node1.cluster.example": {parse("10.0.0.1")}, "node1-ib": {parse("fd00::1")}, "node1.other.example": {parse("10.9.0.1")},
	}
	var queries []string
	own := ownHost{hostname: "node1", addresses: []netip.Addr{parse("10.0.0.1"), parse("fd00::1")}}
	own.lookup = func(_ context.Context, name string, useDNS bool) []netip.Addr {
		if !useDNS {
			return hostsFile[name]
		}
		queries = append(queries, name)
		return dns[name]
	}
	for _, name := range []string{"localhost", "node1", "10.0.0.1", "compute-7", "debian", "node1.cluster.example", "node1-ib"} {
		if !own.hasName(t.Context(), name) {
			t.Errorf("%s is not recognized", name)
		}
	}
	for _, name := range []string{"node2", "node10", "10.0.0.2", "round-robin", "node1.other.example"} {
		if own.hasName(t.Context(), name) {
			t.Errorf("%s is taken for this host", name)
		}
	}
	if expected := []string{"node1.cluster.example", "node1-ib", "node1.other.example"}; !slices.Equal(queries, expected) {
		t.Errorf("DNS was asked for %q, expected %q", queries, expected)
	}
}

func TestUserOrPortAlwaysNeedsALogin(t *testing.T) {
	hosts := []hostlist.Host{
		{Name: "LocalHost"}, {Name: "localhost", Port: 2222}, {Name: "localhost", Port: 2223}, {Name: "ada@localhost"},
	}
	MarkLocalHosts(hosts)
	if !hosts[0].IsLocal || len(mergeHosts(hosts)) != len(hosts) {
		t.Errorf("got %+v, expected four hosts of which only the first is local", hosts)
	}
}
