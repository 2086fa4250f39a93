package rdma

import (
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"testing"
)

// parseAddresses parses a table with an entry "device index kind address[/bits]" on each line. Device best is the preferred one.
func parseAddresses(t *testing.T, table string) (all []address) {
	for line := range strings.Lines(strings.TrimSpace(table)) {
		var a address
		var text string
		if _, err := fmt.Sscan(line, &a.Device, &a.Index, &a.Kind, &text); err != nil {
			t.Fatal(err)
		}
		text, bits, _ := strings.Cut(text, "/")
		a.GID, a.Order = netip.MustParseAddr(text), countTrue(a.Device != "best")
		a.SubnetBits, _ = strconv.Atoi(bits)
		all = append(all, a)
	}
	return limitAddresses(all)
}

func TestRoutes(t *testing.T) {
	for name, c := range map[string]struct {
		dialer, listener string
		expected         []string
	}{
		"link-local entries and other indices": {
			"a 0 1 fe80::1 \n a 1 2 fe80::1 \n a 4 1 10.0.0.1 \n a 5 2 10.0.0.1",
			"b 0 1 fe80::2 \n b 1 2 fe80::2 \n b 2 1 10.0.0.2 \n b 3 2 10.0.0.2",
			[]string{"a5-b3", "a4-b2", "a0-b0", "a1-b1"},
		},
		"the shared subnet first": {
			"a 0 2 10.1.0.1 \n a 1 2 192.168.0.1", "b 0 2 172.16.0.2 \n b 1 2 192.168.0.2",
			[]string{"a1-b1", "a0-b0", "a1-b0", "a0-b1"},
		},
		"a bridge with one address on every host": {
			"a 0 2 172.17.0.1 \n a 1 2 10.0.0.1", "b 0 2 172.17.0.1 \n b 1 2 10.0.0.2",
			[]string{"a1-b1", "a0-b0", "a0-b1", "a1-b0"},
		},
		"one host": {
			"a 0 2 172.17.0.1 \n a 1 2 10.0.0.1", "a 0 2 172.17.0.1 \n a 1 2 10.0.0.1",
			[]string{"a0-a0", "a1-a1", "a0-a1", "a1-a0"},
		},
		"InfiniBand before RoCE": {
			"best 0 2 10.0.0.1 \n a 0 0 fe80::1", "best 0 2 10.0.0.2 \n b 0 0 fe80::2", []string{"a0-b0", "best0-best0"},
		},
		"a common subnet before the preferred device": {
			"best 0 2 10.0.0.1/24 \n a 0 2 10.0.1.1/24", "best 0 2 10.0.1.2/24 \n b 0 2 10.0.2.2/24",
			[]string{"a0-best0", "best0-b0", "best0-best0", "a0-b0"},
		},
		"the preferred device": {
			"a 0 2 10.0.0.2 \n best 0 2 fd00::1", "b 0 2 10.0.0.3 \n best 0 2 fd00::9", []string{"best0-best0", "a0-b0"},
		},
		"nothing in common": {"a 0 0 fe80::1 \n a 1 2 10.0.0.1", "b 0 2 fe80::2 \n b 1 2 fd00::2", nil},
	} {
		dialer, listener := parseAddresses(t, c.dialer), parseAddresses(t, c.listener)
		var got []string
		for _, r := range listRoutes(dialer, listener) {
			from, to := dialer[r.dialer], listener[r.listener]
			got = append(got, fmt.Sprint(from.Device, from.Index, "-", to.Device, to.Index))
		}
		if !slices.Equal(got, c.expected) {
			t.Errorf("%s: got %v, expected %v", name, got, c.expected)
		}
	}
}

func TestSuspectRouteComesLast(t *testing.T) {
	dialer, listener := parseAddresses(t, "a 0 2 10.0.0.2 \n a 1 2 fe80::1"), parseAddresses(t, "b 0 2 10.0.0.3 \n b 1 2 fe80::2")
	dialer[0].Suspect = true
	if got := listRoutes(dialer, listener); got[0] != (route{1, 1}) {
		t.Errorf("got %v", got)
	}
}
