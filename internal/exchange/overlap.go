package exchange

import (
	"cmp"
	"slices"

	"github.com/weft/weft/internal/layout"
	"github.com/weft/weft/internal/memory"
	"github.com/weft/weft/internal/raw"
)

// listSuspects returns the indexes of the parts that may have a forbidden overlap. It compares a part's footprint with all
// others only if there are fewer of those than it has runs, so its cost is at most linear in the number of runs.
func listSuspects(parts []part) []int {
	var indexes []int
	footprints := make([]layout.Footprint, len(parts))
	for i := range parts {
		if p := &parts[i]; p.runCount > 0 {
			indexes, footprints[i] = append(indexes, i), p.Layout.GetFootprint(p.Memory, p.ElementSize)
		}
	}
	return slices.DeleteFunc(slices.Clone(indexes), func(i int) bool {
		p := &parts[i]
		mayOverlap := func(j int) bool {
			if p.IsSend && parts[j].IsSend {
				return false
			}
			if j == i {
				return !p.Layout.IsDisjoint()
			}
			return !footprints[i].IsDisjointFrom(&footprints[j])
		}
		return p.runCount >= len(indexes) && !slices.ContainsFunc(indexes, mayOverlap)
	})
}

// addressRange is a contiguous run of the part with an index.
type addressRange struct {
	start, end uintptr
	index      int
}

// checkOverlap returns an error if a receive writes a byte twice, or one that another part uses.
func checkOverlap(parts []part) error {
	var ranges []addressRange
	for _, i := range listSuspects(parts) {
		p := &parts[i]
		for offset, size := range p.runs {
			if len(ranges) == cap(ranges) {
				// A layout that repeats elements can have more runs than there is memory to sort.
				if err := memory.CheckSize(2 * len(raw.Bytes(ranges))); err != nil {
					return err
				}
			}
			start := raw.Address(p.Memory) + uintptr(offset)
			ranges = append(ranges, addressRange{start, start + uintptr(size), i})
		}
	}
	slices.SortFunc(ranges, func(a, b addressRange) int { return cmp.Compare(a.start, b.start) })
	// Of the ranges so far, these end last.
	var lastReceive, lastSend addressRange
	for _, r := range ranges {
		isSend := parts[r.index].IsSend
		switch {
		case r.start < lastReceive.end:
			return newOverlapError(parts, lastReceive.index, r.index, r.start)
		case !isSend && r.start < lastSend.end:
			return newOverlapError(parts, r.index, lastSend.index, r.start)
		case !isSend:
			lastReceive = r
		case r.end > lastSend.end:
			lastSend = r
		}
	}
	return nil
}

func newOverlapError(parts []part, receive, other int, address uintptr) error {
	element := int(address-raw.Address(parts[receive].Memory)) / parts[receive].ElementSize
	if other == receive {
		return newInvalidError("the receive parts[%d] overlaps itself: it selects element %d twice", receive, element)
	}
	return newInvalidError("the receive parts[%d] overlaps parts[%d], at element %d of its slice", receive, other, element)
}
