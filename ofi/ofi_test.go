package ofi

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/weft/weft"
	"github.com/weft/weft/internal/nic"
	"github.com/weft/weft/ofi/internal/fabric"
	"github.com/weft/weft/wefttest"
)

func expectStartError(t *testing.T, library string, policy nic.Policy, cause string) {
	t.Helper()
	p := &provider{library: library, policy: policy}
	if err := p.Start(); err == nil || !strings.Contains(err.Error(), cause) {
		t.Errorf("Start returned %v, expected an error with %q", err, cause)
	}
}

func TestMissingLibraryIsNamed(t *testing.T) {
	expectStartError(t, "libfabric-missing.so.1", nic.Policy{}, "libfabric-missing.so.1")
}

func TestAutoLoadsNothingWithoutHardware(t *testing.T) {
	p := &provider{library: "libfabric-missing.so.1", policy: nic.Policy{IsAutomatic: true, Root: fstest.MapFS{}}}
	if err := p.Start(); !errors.Is(err, errNoHardware) {
		t.Errorf("Start returned %v, expected %v", err, errNoHardware)
	}
	wefttest.Run(t, 2, func(ctx context.Context, world *weft.Team) error { return world.Barrier(ctx) }, Transport())
}

func TestSocketsOfOneHostStayOnLoopback(t *testing.T) {
	infos := []fabric.Info{
		{Provider: "tcp;ofi_rxm", Domain: "eth0", IP: netip.MustParseAddr("fe80::1")},
		{Provider: "tcp;ofi_rxm", Domain: "eth0", IP: netip.MustParseAddr("192.0.2.1")},
		{Provider: "tcp;ofi_rxm", Domain: "lo", IP: netip.MustParseAddr("127.0.0.1")},
		{Provider: "tcp;ofi_rxm", Domain: "lo", IP: netip.MustParseAddr("::1")},
		{Provider: "udp;ofi_rxd", Domain: "eth1", IP: netip.MustParseAddr("192.0.2.2")},
	}
	for isSingleHost, expected := range map[bool]string{true: "[127.0.0.1]", false: "[192.0.2.1]"} {
		p := &provider{policy: nic.Policy{IsSingleHost: isSingleHost, Root: fstest.MapFS{}}}
		kept, err := p.keepOneProvider(infos)
		var usable []netip.Addr
		for _, info := range kept {
			if p.describeDevice(info).Unusable == nil {
				usable = append(usable, info.IP)
			}
		}
		if err != nil || fmt.Sprint(usable) != expected {
			t.Errorf("with IsSingleHost %v, got %v and %v, expected %s", isSingleHost, usable, err, expected)
		}
	}
}

func TestRoutesPreferOneFabric(t *testing.T) {
	on := func(provider, fabric string) endpointInfo {
		return endpointInfo{Provider: provider, Fabric: fabric, PacketSize: largePacketSize}
	}
	routes := listRoutes([]endpointInfo{on("tcp", "a"), on("tcp", "b")}, []endpointInfo{on("udp", "a"), on("tcp", "b")})
	if expected := []route{{1, 1}, {0, 1}}; !slices.Equal(routes, expected) {
		t.Errorf("got routes %v, expected %v", routes, expected)
	}
}

func FuzzPacket(f *testing.F) {
	grant := leaseMessage{grantMessage, 1, 2, 3, 4}.encode()
	f.Add(append(make([]byte, packetHeaderSize), grant[:]...))
	f.Fuzz(func(t *testing.T, packet []byte) {
		if len(packet) < packetHeaderSize {
			return
		}
		encoded := make([]byte, packetHeaderSize)
		parsePacketHeader(packet).put(encoded)
		if m, ok := parseLeaseMessage(packet[packetHeaderSize:]); ok {
			body := m.encode()
			encoded = append(encoded, body[:]...)
		}
		if !slices.Equal(encoded, packet[:len(encoded)]) {
			t.Errorf("%x is encoded again as %x", packet, encoded)
		}
	})
}
