package exchange

import "github.com/weft/weft/internal/layout"

// preparedCopies is how a part is packed, unpacked, or copied to a receive of the rank itself.
type preparedCopies struct {
	// byParity has the copy of even steps and that of odd ones.
	byParity [2]layout.PreparedCopy
	// partner is a part whose copy is fused with this one's if both are due.
	partner *part
	// isFirstPartner is set on one of two partners.
	isFirstPartner bool
	isDue          bool
}

// prepareCopies prepares the copies between parts and the slots of even and of odd steps.
func prepareCopies(parts []*part, offsets []int, slots [2][]byte) {
	for i, p := range parts {
		for parity, slot := range slots {
			packed, cursor := slot[offsets[i]:][:p.size], newCursor(new(layout.Layout), p.size, 1)
			if p.IsSend {
				p.byParity[parity] = layout.PrepareCopy(packed, cursor, p.Memory, p.newCursor())
			} else {
				p.byParity[parity] = layout.PrepareCopy(p.Memory, p.newCursor(), packed, cursor)
			}
		}
	}
}

// findPartners pairs each part with the next one of the same slice and direction that it can be fused with.
func findPartners(parts []part) {
	type group struct {
		first  *byte
		isSend bool
	}
	unpaired := map[group]*part{}
	for i := range parts {
		p := &parts[i]
		if !p.byParity[0].CanFuse(&p.byParity[0]) {
			continue
		}
		key := group{&p.Memory[0], p.IsSend}
		if other := unpaired[key]; other != nil && p.byParity[0].CanFuse(&other.byParity[0]) {
			p.partner, other.partner, other.isFirstPartner = other, p, true
			delete(unpaired, key)
		} else {
			unpaired[key] = p
		}
	}
}

// runDueCopies makes the copies of the parts that are due, and those of their partners.
func (x *Exchange) runDueCopies(parts []*part) {
	parity := x.step % 2
	for _, p := range parts {
		switch prepared := &p.byParity[parity]; {
		case !p.isDue:
		case p.pipeline != nil && p.IsSend:
			x.runPipeline(p.pipeline)
		case p.partner != nil && p.partner.isDue:
			prepared.RunFusedRows(&p.partner.byParity[parity], p.unpackedRowCount, prepared.CountRows())
			p.partner.isDue, p.partner.unpackedRowCount = false, 0
		case p.unpackedRowCount > 0:
			prepared.RunRows(p.unpackedRowCount, prepared.CountRows())
		default:
			prepared.Run()
		}
		p.isDue, p.unpackedRowCount = false, 0
	}
}
