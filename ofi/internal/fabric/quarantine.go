package fabric

import "errors"

// A write names its target by key and address. Once a region has closed, a later one must differ in either to reject it.
// Where the provider chooses the keys, a key is known only once its region accepts writes, so the addresses must differ.

// ErrQuarantined is the error of a registration that could accept a write to a quarantined region.
var ErrQuarantined = errors.New("a late put of a disconnected peer to a closed device segment could reach those addresses")

// BeginQuarantine keeps later regions from accepting a write to r after r has closed, until EndQuarantine.
func (r *Region) BeginQuarantine() { r.endpoint.quarantined[r] = struct{}{} }

// EndQuarantine does nothing unless r is quarantined.
func (r *Region) EndQuarantine() { delete(r.endpoint.quarantined, r) }

// overlapsQuarantine ignores open regions, whose keys the provider cannot give to r.
func (r *Region) overlapsQuarantine() bool {
	for old := range r.endpoint.quarantined {
		if old.object == 0 && r.Base < old.Base+old.size && old.Base < r.Base+r.size {
			return true
		}
	}
	return false
}

func (e *Endpoint) isKeyQuarantined(key uint64) bool {
	for old := range e.quarantined {
		if old.Key == key {
			return true
		}
	}
	return false
}
