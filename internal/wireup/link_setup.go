package wireup

import (
	"encoding/binary"
	"fmt"
	"io"
	"net/netip"
	"slices"

	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/internal/transport/multipath"
)

// linkSetup is what the dialer sends on a TCP session before the link is opened. An address is 16 bytes and a port.
//
//	0             8           9            10           11
//	| incarnation | NIC count | first path | path count | dialer's address, listener's address ...
type linkSetup struct {
	incarnation         uint64
	nicCount, firstPath int
	paths               []tcpPath
}

const setupHeaderSize, encodedAddressSize = 11, 18

func (s linkSetup) encode() []byte {
	b := append(binary.LittleEndian.AppendUint64(nil, s.incarnation), byte(s.nicCount), byte(s.firstPath), byte(len(s.paths)))
	for _, p := range s.paths {
		for _, address := range []netip.AddrPort{p.local, p.remote} {
			ip := address.Addr().As16()
			b = binary.LittleEndian.AppendUint16(append(b, ip[:]...), address.Port())
		}
	}
	return b
}

func readLinkSetup(r io.Reader) (s linkSetup, err error) {
	var header [setupHeaderSize]byte
	if _, err := io.ReadFull(r, header[:]); err != nil {
		return s, err
	}
	nicCount, firstPath, pathCount := int(header[8]), int(header[9]), int(header[10])
	if nicCount > transport.MaxNICs || pathCount > multipath.MaxPaths || firstPath >= pathCount {
		return s, fmt.Errorf("the peer's link set-up is invalid: it has %d NICs, and uses path %d of %d", nicCount, firstPath, pathCount)
	}
	encoded := make([]byte, 2*pathCount*encodedAddressSize)
	if _, err := io.ReadFull(r, encoded); err != nil {
		return s, err
	}
	parseAddress := func(b []byte) netip.AddrPort {
		return netip.AddrPortFrom(netip.AddrFrom16([16]byte(b)).Unmap(), binary.LittleEndian.Uint16(b[16:]))
	}
	s = linkSetup{incarnation: binary.LittleEndian.Uint64(header[:]), nicCount: nicCount, firstPath: firstPath}
	for b := range slices.Chunk(encoded, 2*encodedAddressSize) {
		s.paths = append(s.paths, tcpPath{parseAddress(b), parseAddress(b[encodedAddressSize:])})
	}
	return s, nil
}
