package wireup

import (
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"net/netip"
	"net/url"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"
)

// addressRecord holds what a peer needs to connect to an endpoint. It is encoded as a URL
// query, so that a build with another wire version can parse it and reach the version check.
type addressRecord struct {
	host string
	// networkStack is equal for endpoints that share a loopback interface and abstract Unix sockets.
	networkStack string
	incarnation  uint64
	// transports lists the endpoint's transports in order of preference.
	transports   []string
	shmAddress   string
	tcpAddresses []netip.AddrPort
	// tcpInterfaces has a number for each of tcpAddresses, which is equal for those of one interface.
	tcpInterfaces []int
}

func (r addressRecord) encode() []byte {
	fields := url.Values{
		"host":        {r.host},
		"stack":       {r.networkStack},
		"incarnation": {strconv.FormatUint(r.incarnation, 16)},
		"link":        r.transports,
		SHM:           {r.shmAddress},
	}
	for _, address := range r.tcpAddresses {
		fields.Add(TCP, address.String())
	}
	for _, index := range r.tcpInterfaces {
		fields.Add("if", strconv.Itoa(index))
	}
	return []byte(fields.Encode())
}

func parseAddressRecord(text []byte) (r addressRecord, err error) {
	malformed := fmt.Errorf("the peer published the malformed address record %.100q", text)
	fields, err := url.ParseQuery(string(text))
	if err != nil {
		return r, malformed
	}
	r = addressRecord{host: fields.Get("host"), networkStack: fields.Get("stack"), transports: fields["link"], shmAddress: fields.Get(SHM)}
	r.incarnation, err = strconv.ParseUint(fields.Get("incarnation"), 16, 64)
	if err != nil || r.shmAddress != "" && !strings.HasPrefix(r.shmAddress, "@weft-") {
		return r, malformed
	}
	for _, field := range fields[TCP] {
		address, err := netip.ParseAddrPort(field)
		if err != nil {
			return r, malformed
		}
		r.tcpAddresses = append(r.tcpAddresses, address)
	}
	for _, field := range fields["if"] {
		index, err := strconv.Atoi(field)
		if err != nil {
			return r, malformed
		}
		r.tcpInterfaces = append(r.tcpInterfaces, index)
	}
	return r, nil
}

// bindToRank makes the incarnation depend on the endpoint's job rank, which it may learn only after publishing r. Two
// teams can propose different ranks for one waiting process, and a dial of the rank that it did not take must fail.
func (r *addressRecord) bindToRank(rank int) { r.incarnation += 2 * uint64(rank) }

func (r *addressRecord) addTCPAddress(address netip.AddrPort, interfaceIndex int) {
	r.tcpAddresses, r.tcpInterfaces = append(r.tcpAddresses, address), append(r.tcpInterfaces, interfaceIndex)
}

// findInterface returns the number of the interface that has address, or noInterface.
func (r addressRecord) findInterface(address netip.Addr) int {
	if i := r.indexAddress(address); i >= 0 && i < len(r.tcpInterfaces) {
		return r.tcpInterfaces[i]
	}
	return noInterface
}

// findListener returns address with the port on which the endpoint listens there, or with port 0.
func (r addressRecord) findListener(address netip.Addr) netip.AddrPort {
	if i := r.indexAddress(address); i >= 0 {
		return r.tcpAddresses[i]
	}
	return netip.AddrPortFrom(address, 0)
}

func (r addressRecord) indexAddress(address netip.Addr) int {
	return slices.IndexFunc(r.tcpAddresses, func(a netip.AddrPort) bool { return a.Addr() == address })
}

// sharesMemoryWith reports whether both endpoints have the shm transport, and r can reach the shm listener of peer.
func (r addressRecord) sharesMemoryWith(peer addressRecord) bool {
	return r.host == peer.host && r.networkStack == peer.networkStack && peer.shmAddress != "" &&
		slices.Contains(r.transports, SHM) && slices.Contains(peer.transports, SHM)
}

// selectNetworkTransport returns the index in peer.transports of the best transport but shm that both endpoints have.
func (r addressRecord) selectNetworkTransport(peer addressRecord) (int, error) {
	for _, name := range r.transports {
		if i := slices.Index(peer.transports, name); i >= 0 && name != SHM {
			return i, nil
		}
	}
	return 0, fmt.Errorf("no transport joins the peer, on host %s with %v, to this endpoint, on host %s with %v",
		peer.host, peer.transports, r.host, r.transports)
}

// listCandidateAddresses returns the TCP addresses that may reach peer, those on a local subnet first.
func (r addressRecord) listCandidateAddresses(peer addressRecord, localPrefixes func() []netip.Prefix) []netip.AddrPort {
	var onSubnet, routed []netip.AddrPort
	sameStack := r.networkStack == peer.networkStack
	for _, candidate := range peer.tcpAddresses {
		address := candidate.Addr()
		isAssigned := func(p netip.Prefix) bool { return p.Addr() == address }
		switch {
		case sameStack && address.IsLoopback():
			return []netip.AddrPort{candidate}
		case !sameStack && (address.IsLoopback() || slices.ContainsFunc(localPrefixes(), isAssigned)):
			// It would reach this host instead, as the address of a container bridge does.
		case slices.ContainsFunc(localPrefixes(), func(p netip.Prefix) bool { return p.Contains(address) }):
			onSubnet = append(onSubnet, candidate)
		default:
			routed = append(routed, candidate)
		}
	}
	return append(onSubnet, routed...)
}

// getNetworkStackID identifies the running kernel and the network namespace. Without /proc it uses the host name.
func getNetworkStackID() string {
	kernel, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	if err != nil {
		host, _ := os.Hostname()
		kernel = []byte(host)
	}
	const namespacePath = "/proc/self/ns/net"
	namespace, _ := os.Readlink(namespacePath)
	// Linux's link names the inode that it leads to. That of a gVisor without namespaces does not, and differs between processes.
	var target syscall.Stat_t
	if syscall.Stat(namespacePath, &target) != nil || namespace != fmt.Sprintf("net:[%d]", target.Ino) {
		namespace = ""
	}
	sum := sha256.Sum256(append(kernel, namespace...))
	return hex.EncodeToString(sum[:8])
}
