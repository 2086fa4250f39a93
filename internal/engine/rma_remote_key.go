package engine

import (
	"github.com/weft/weft/internal/memory"
	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/internal/wire"
)

// A segment's key has space for one 32-bit remote key, and none for a base address. For any other registration the origin asks
// the owner, on first use, for those of each of its NICs. No operation waits for the response: until then they are messages.

const (
	// maxCachedRemoteKeys and maxRemoteKeyRequests are limits for each connection. The second bounds the owner's control frames.
	maxCachedRemoteKeys  = 4096
	maxRemoteKeyRequests = 16
)

// remoteKeyCache holds the regions of a peer's segments, by key ID.
type remoteKeyCache struct {
	// regions has nil for a segment whose remote keys have been requested, or that has none.
	regions      map[uint64][]memory.Region
	requestCount int
}

func (k *remoteKeyCache) set(id uint64, regions []memory.Region) {
	if _, isCached := k.regions[id]; k.regions == nil || !isCached && len(k.regions) >= maxCachedRemoteKeys {
		k.regions = map[uint64][]memory.Region{}
	}
	k.regions[id] = regions
}

// resolveLocation returns the address by which the NICs of c reach at. It has no regions if they cannot.
func (e *Engine) resolveLocation(c *conn, at Location) transport.RMAAddress {
	if at.Flags&memory.RemoteKeyOnRequest == 0 {
		return transport.RMAAddress{Regions: at.Regions, Offset: at.Offset}
	}
	keys := &c.rma.remoteKeys
	regions, isCached := keys.regions[at.Key]
	if !isCached && keys.requestCount < maxRemoteKeyRequests {
		keys.set(at.Key, nil)
		keys.requestCount++
		e.sendControlWord(c, wire.RemoteKeyRequest, 0, at.Key)
	}
	return transport.RMAAddress{Regions: regions, Offset: at.Offset}
}

func (e *Engine) onRemoteKeyRequest(c *conn, h wire.Header) {
	if c.rma == nil {
		e.failProtocol(c, h)
		return
	}
	e.ticker.notePeerRequest()
	body := memory.AppendRegions(nil, e.rma.findBinding(h.Word).Regions())
	e.sendControl(c, wire.Header{Meta: wire.Meta(wire.RemoteKey, wire.ControlChannel, 0), Word: h.Word}, body)
}

func (e *Engine) onRemoteKey(c *conn, h wire.Header, body []byte) {
	regions, ok := memory.ParseRegions(nil, body)
	if !ok || c.rma == nil || c.rma.remoteKeys.requestCount == 0 {
		e.failProtocol(c, h)
		return
	}
	c.rma.remoteKeys.requestCount--
	c.rma.remoteKeys.set(h.Word, regions)
}
