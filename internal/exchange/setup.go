package exchange

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/weft/weft/internal/arith"
	"github.com/weft/weft/internal/engine"
	"github.com/weft/weft/internal/layout"
	"github.com/weft/weft/internal/memory"
	"github.com/weft/weft/internal/raw"
)

// A rank's segment starts with a table that has a record for each of its parts. A rank reads only the tables of the ranks
// that it names. So the cost follows the neighbors, and a rank that names another and is not named back still finds that.

// record describes a part to the other ranks.
type record struct {
	index, peer, size, elementSize int
	// inboxOffset locates the inbox that the peer writes.
	inboxOffset int
	source      sourceRecord
	elementType arith.Type
	// isSend is 0 or 1.
	isSend uint8
}

// Address locates a rank's table. The zero Address is that of a rank whose New has failed.
type Address struct {
	Key       memory.Key
	PartCount int
}

// New checks a rank's parts, and allocates its segment. It is local. Connect must follow.
func New(team *engine.Team, resources Resources, parts []Part) (*Exchange, Address, error) {
	x := &Exchange{team: team, resources: resources, parts: make([]part, len(parts)), step: 1, getCache: sync.OnceValue(findCache)}
	for i, p := range parts {
		x.parts[i].Part = p
	}
	if err := measureParts(x.parts); err != nil {
		return nil, Address{}, err
	}
	if err := checkOverlap(x.parts); err != nil {
		return nil, Address{}, err
	}
	x.findNeighbors()
	table := make([]record, len(parts))
	var err error
	x.segment, err = resources.NewSegment(x.assignOffsets(len(raw.Bytes(table))))
	if err != nil {
		return nil, Address{}, err
	}
	x.mu.Lock()
	defer x.mu.Unlock()
	for i := range table {
		table[i] = x.newRecord(i)
	}
	copy(x.segment.Bytes, raw.Bytes(table))
	return x, Address{x.segment.Key, len(table)}, nil
}

func (x *Exchange) findNeighbors() {
	byRank := map[int]*neighbor{}
	for i := range x.parts {
		p := &x.parts[i]
		if p.Peer < 0 || p.Peer == x.team.Rank() {
			continue
		}
		if byRank[p.Peer] == nil {
			byRank[p.Peer] = &neighbor{rank: p.Peer, member: x.team.Member(p.Peer), sourceMappings: map[uint64]*memory.Mapping{}}
			x.neighbors = append(x.neighbors, byRank[p.Peer])
		}
		byRank[p.Peer].addPart(p)
	}
	for _, n := range x.neighbors {
		if len(n.sends) == 0 || len(n.receives) == 0 {
			n.addPart(&part{IsSend: len(n.sends) == 0, ElementSize: 1})
		}
	}
}

func (n *neighbor) addPart(p *part) {
	list := &n.receives
	if p.IsSend {
		list = &n.sends
	}
	p.neighbor, p.position = n, len(*list)
	*list = append(*list, p)
}

// assignOffsets lays out the segment behind a table of tableSize bytes, and returns its size.
func (x *Exchange) assignOffsets(tableSize int) int {
	size := roundToLines(tableSize)
	for _, n := range x.neighbors {
		n.local, n.remote = newInbox(n.receives), newInbox(n.sends)
		n.local.offset = size
		size += n.local.getSize(&n.remote)
		for _, p := range n.sends {
			size += x.reserveSource(p, size)
		}
	}
	return size
}

func (x *Exchange) newRecord(index int) record {
	p := &x.parts[index]
	r := record{index: index, peer: p.Peer, size: p.size, elementSize: p.ElementSize, elementType: p.Type}
	if p.neighbor != nil {
		r.inboxOffset = p.neighbor.local.offset
	}
	if p.IsSend {
		r.isSend, r.source = 1, x.publishSource(p)
	}
	return r
}

// Connect pairs the parts with the neighbors'. addresses has every rank's. No rank may close its exchange until
// all have returned from Connect, and then each must call Enable.
func (x *Exchange) Connect(ctx context.Context, addresses []Address) error {
	rank := x.team.Rank()
	own := raw.Elements[record](x.segment.Bytes)[:len(x.parts)]
	if err := checkAgreement(rank, own, rank, own); err != nil {
		return err
	}
	sends, receives := selectRecords(own, rank)
	for i := range sends {
		p, dst := &x.parts[sends[i].index], &x.parts[receives[i].index]
		prepared := layout.PrepareCopy(dst.Memory, dst.newCursor(), p.Memory, p.newCursor())
		p.byParity = [2]layout.PreparedCopy{prepared, prepared}
		x.localSends = append(x.localSends, p)
	}
	for _, n := range x.neighbors {
		n.key, n.regions = addresses[n.rank].Key, addresses[n.rank].Key.Regions()
		table, err := n.fetchTable(ctx, addresses[n.rank].PartCount)
		if err != nil {
			return err
		}
		if err := checkAgreement(rank, own, n.rank, table); err != nil {
			return err
		}
		if err := x.connectNeighbor(ctx, n, table); err != nil {
			return err
		}
	}
	return x.allocateStaging()
}

var errMalformedTable = errors.New("protocol violation: its description of the exchange lies outside its segment")

func (n *neighbor) fetchTable(ctx context.Context, partCount int) ([]record, error) {
	recordSize := len(raw.Bytes(make([]record, 1)))
	if partCount < 0 || partCount > int(n.key.Size)/recordSize {
		return nil, n.newError(errMalformedTable)
	}
	if err := memory.CheckSize(partCount * recordSize); err != nil {
		return nil, err
	}
	table := make([]record, partCount)
	_, err := n.member.StartGet(raw.Bytes(table), n.getLocation(0)).Wait(ctx)
	return table, err
}

// selectRecords returns the records of a table that name peer.
func selectRecords(table []record, peer int) (sends, receives []record) {
	for _, r := range table {
		if r.peer == peer && r.isSend != 0 {
			sends = append(sends, r)
		} else if r.peer == peer {
			receives = append(receives, r)
		}
	}
	return sends, receives
}

// checkAgreement returns an error unless the sends of each of two ranks pair with the receives of the other.
func checkAgreement(rankA int, tableA []record, rankB int, tableB []record) error {
	sendsA, receivesA := selectRecords(tableA, rankB)
	sendsB, receivesB := selectRecords(tableB, rankA)
	if err := checkPairs(rankA, sendsA, rankB, receivesB); err != nil {
		return err
	}
	return checkPairs(rankB, sendsB, rankA, receivesA)
}

func checkPairs(sender int, sends []record, receiver int, receives []record) error {
	if len(sends) != len(receives) {
		return fmt.Errorf("%w about the exchange: rank %d has %d sends to rank %d, which has %d receives from it",
			engine.ErrMismatch, sender, len(sends), receiver, len(receives))
	}
	for i, s := range sends {
		r := receives[i]
		if s.size != r.size || s.elementType != r.elementType && s.elementType != 0 && r.elementType != 0 {
			return fmt.Errorf("%w about the exchange: parts[%d] of rank %d sends %s, but parts[%d] of rank %d receives %s",
				engine.ErrMismatch, s.index, sender, s.describe(), r.index, receiver, r.describe())
		}
	}
	return nil
}

func (r record) describe() string {
	if r.elementType == 0 {
		return fmt.Sprintf("%d bytes", r.size)
	}
	return fmt.Sprintf("%d %v", r.size/max(r.elementSize, 1), r.elementType)
}

// connectNeighbor finds the remote inbox in the table of n, which agrees with this rank's, and maps it if that is possible.
func (x *Exchange) connectNeighbor(ctx context.Context, n *neighbor, table []record) error {
	sends, receives := selectRecords(table, x.team.Rank())
	n.remote.offset = slices.Concat(sends, receives)[0].inboxOffset
	if !isValidRange(n.remote.offset, n.remote.getSize(&n.local), int(n.key.Size)) {
		return n.newError(errMalformedTable)
	}
	n.isConnected = true
	if n.key.Flags&memory.Mappable == 0 {
		return nil
	}
	mapping, err := x.mapSegment(ctx, n)
	if mapping == nil || len(mapping.Bytes) != int(n.key.Size) {
		return err
	}
	n.mapping = mapping
	n.store(n.remote.getIsMappedOffset(), 1)
	for i, send := range sends {
		if err := x.acceptSource(ctx, n.receives[i], send.source); err != nil {
			return err
		}
	}
	return nil
}

// isValidRange reports whether a range starts on a cache line, and lies in a segment.
func isValidRange(offset, size, segmentSize int) bool {
	return offset >= 0 && offset%lineSize == 0 && size <= segmentSize && offset <= segmentSize-size
}

// mapSegment returns nil and no error if the segment of n cannot be mapped.
func (x *Exchange) mapSegment(ctx context.Context, n *neighbor) (*memory.Mapping, error) {
	for {
		mapping, pending := x.resources.Mappings.Find(n.member.JobRank(), n.key.ID)
		if pending == nil {
			return mapping, nil
		}
		if err := memory.Await(ctx, pending); err != nil {
			return nil, err
		}
	}
}

// allocateStaging makes a segment, since a NIC reads only registered memory in place.
func (x *Exchange) allocateStaging() (err error) {
	unmapped := slices.DeleteFunc(slices.Clone(x.neighbors), func(n *neighbor) bool { return n.mapping != nil })
	size := 0
	for _, n := range unmapped {
		size += n.remote.slotSize
	}
	if size == 0 {
		return nil
	}
	x.staging, err = x.resources.NewSegment(size)
	if err != nil {
		return err
	}
	free := x.staging.Bytes
	for _, n := range unmapped {
		n.staging, free = free[:n.remote.slotSize], free[n.remote.slotSize:]
	}
	return nil
}

// minInPlacePutSize is the length from which a put of its own costs less than packing a contiguous part.
const minInPlacePutSize = 64 << 10

// Enable prepares the copies, now that the neighbors have said what they have mapped.
func (x *Exchange) Enable() {
	for _, n := range x.neighbors {
		sendSlots, receiveSlots := x.selectSlots(n)
		prepareCopies(n.sends, n.remote.partOffsets, sendSlots)
		prepareCopies(n.receives, n.local.partOffsets, receiveSlots)
		for _, p := range n.sends {
			switch {
			case n.mapping == nil:
				p.isInPlace = p.runCount == 1 && p.size >= minInPlacePutSize
			case p.isSourceAccepted():
				p.isInPlace = true
				n.offers = append(n.offers, p)
				// On an oversubscribed host, the time of a few steps depends mostly on the kernel's scheduler.
				x.timesSteps = x.team.Engine().MaySpin()
			}
		}
	}
	findPartners(x.parts)
	x.findPipelines()
}

// selectSlots returns where the parts for n are packed, and from where its parts are unpacked, in even and in odd steps.
func (x *Exchange) selectSlots(n *neighbor) (sendSlots, receiveSlots [2][]byte) {
	own := x.segment.Bytes
	receiveSlots = [2][]byte{own[n.local.getSlotOffset(0):], own[n.local.getSlotOffset(1):]}
	if n.mapping == nil {
		return [2][]byte{n.staging, n.staging}, receiveSlots
	}
	sendSlots = [2][]byte{n.mapping.Bytes[n.remote.getSlotOffset(0):], n.mapping.Bytes[n.remote.getSlotOffset(1):]}
	if atomic.LoadUint64(getWord(own, n.local.getIsMappedOffset())) != 0 {
		sendSlots[1], receiveSlots[1] = receiveSlots[0], sendSlots[0]
	}
	return sendSlots, receiveSlots
}
