package launch

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"
	"time"
	"unicode"

	"github.com/weft/weft/internal/hostlist"
)

// One host may be listed under several names. MarkLocalHosts recognizes those of the launcher's host before any login,
// and mergeAliases recognizes the rest by what their agents report.

// hostKey is equal for the entries that are known to be one host without a login.
type hostKey struct {
	name string // "" for the launcher's host
	port int
}

func getHostKey(h hostlist.Host) hostKey {
	if h.IsLocal {
		return hostKey{}
	}
	hostStart := strings.IndexByte(h.Name, '@') + 1 // only a user name is case-sensitive
	return hostKey{h.Name[:hostStart] + strings.ToLower(h.Name[hostStart:]), h.Port}
}

// MarkLocalHosts sets IsLocal on the entries that name this host. One with a user or a port always needs a login.
func MarkLocalHosts(hosts []hostlist.Host) {
	if len(hosts) == 0 {
		return
	}
	const lookupTimeout = 2 * time.Second
	ctx, cancel := context.WithTimeout(context.Background(), lookupTimeout)
	defer cancel()
	own := newOwnHost()
	for i, h := range hosts {
		hosts[i].IsLocal = h.Port == 0 && !strings.Contains(h.Name, "@") && own.hasName(ctx, strings.ToLower(h.Name))
	}
}

// ownHost describes the launcher's host.
type ownHost struct {
	hostname  string
	addresses []netip.Addr
	// lookup resolves name, from the hosts file alone unless useDNS is set.
	lookup func(ctx context.Context, name string, useDNS bool) []netip.Addr
}

func newOwnHost() ownHost {
	hostname, _ := os.Hostname()
	own := ownHost{hostname: strings.ToLower(hostname), lookup: lookupAddresses}
	interfaceAddresses, _ := net.InterfaceAddrs()
	for _, address := range interfaceAddresses {
		if prefix, err := netip.ParsePrefix(address.String()); err == nil {
			own.addresses = append(own.addresses, prefix.Addr())
		}
	}
	return own
}

func lookupAddresses(ctx context.Context, name string, useDNS bool) []netip.Addr {
	resolver := net.DefaultResolver
	if !useDNS {
		refuse := func(context.Context, string, string) (net.Conn, error) { return nil, errors.ErrUnsupported }
		resolver = &net.Resolver{PreferGo: true, Dial: refuse}
	}
	addresses, _ := resolver.LookupNetIP(ctx, "ip", name)
	return addresses
}

// hasName reports whether the lower-case name or address refers to this host. So that a long list causes few DNS
// queries, it sends one only for a name that extends the host's short name, as node1.example and node1-ib extend node1.
func (o ownHost) hasName(ctx context.Context, name string) bool {
	shortName, _, _ := strings.Cut(o.hostname, ".")
	if slices.Contains([]string{"localhost", "127.0.0.1", "::1", o.hostname, shortName}, name) {
		return true
	}
	if address, err := netip.ParseAddr(name); err == nil {
		return slices.Contains(o.addresses, address.Unmap())
	}
	suffix, hasPrefix := strings.CutPrefix(name, shortName)
	addresses := o.lookup(ctx, name, hasPrefix && !unicode.IsLetter(rune(suffix[0])) && !unicode.IsDigit(rune(suffix[0])))
	isOther := func(a netip.Addr) bool { return !a.IsLoopback() && !slices.Contains(o.addresses, a.Unmap()) }
	return len(addresses) > 0 && !slices.ContainsFunc(addresses, isOther)
}

// mergeAliases gives the ranks of the hosts whose agents are on one host to the first of them, and returns the others.
func (s *supervisor) mergeAliases(r *remoteBackend) (aliases []*remoteHost) {
	hosts := r.hosts
	r.hosts = nil
	firstWithAgent := map[agentInfo]*remoteHost{}
	placed := make([]*hostlist.Host, len(s.mapping.hostOf))
	for _, h := range hosts {
		first := firstWithAgent[h.agent]
		if first == nil || h.agent.kernelIdentity == "" {
			first = h
			firstWithAgent[h.agent] = h
			r.hosts = append(r.hosts, h)
		} else {
			aliases = append(aliases, h)
		}
		for _, rank := range h.ranks {
			placed[rank] = &first.Host
		}
	}
	s.mapping = newHostMapping(placed)
	for index, ranks := range s.mapping.groupRanksByHost() {
		r.hosts[index].ranks = ranks
	}
	return aliases
}
