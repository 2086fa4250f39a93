package shm

import (
	"bytes"
	"fmt"
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/weft/weft/internal/memory"
	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/internal/transport/transporttest"
	"github.com/weft/weft/internal/wire"
)

// defaultExpansionLimit is that of an endpoint with the default receive-buffer limit.
const defaultExpansionLimit = 256 << 20 / 10

func newTransport(t *testing.T, localRankCount, expansionLimit int) *Transport {
	t.Helper()
	tr, err := New(expansionLimit)
	requireNoError(t, err)
	tr.SetLocalRankCount(localRankCount)
	t.Cleanup(func() { requireNoError(t, tr.Close()) })
	return tr
}

// linkPair is the two ends of a link that has no socket.
type linkPair struct {
	ends [2]*ringLink
	file *os.File
}

func newLinkPair(t *testing.T, a, b *Transport) (p linkPair) {
	t.Helper()
	sizes := a.budget.sizes
	file, err := newRingFile(sizes)
	requireNoError(t, err)
	rings, err := memory.Map(file, 2*sizes.capacity)
	requireNoError(t, err)
	p.file = file
	t.Cleanup(func() { _, _ = memory.Unmap(rings), file.Close() }) // a test may have closed it
	first, second := rings[:sizes.capacity], rings[sizes.capacity:]
	p.ends = [2]*ringLink{a.newLink(second, first, sizes.initial), b.newLink(first, second, sizes.initial)}
	for _, l := range p.ends {
		l.doorbell, l.doorbellIn, l.owner, l.release = -1, -1, new(transporttest.SendLock), func() error { return nil }
	}
	return p
}

// countAllocatedBytes asks the kernel how much of the ring file has pages.
func (p linkPair) countAllocatedBytes(t *testing.T) int {
	var status unix.Stat_t
	requireNoError(t, unix.Fstat(int(p.file.Fd()), &status))
	return int(status.Blocks) * 512
}

var chunk = bytes.Repeat([]byte{1, 2, 3, 4, 5, 6, 7}, wire.MaxInline)[:wire.MaxInline]

// transfer moves at least size bytes from the end with the given index to the other, and fills the ring as it does.
func (p linkPair) transfer(t *testing.T, from, size int) {
	writer, reader := p.ends[from], p.ends[1-from]
	header := wire.Header{Meta: wire.Meta(wire.Data, 0, 0)}
	for sent, received := 0, 0; received < max(size, sent); {
		for sent < size && writer.Send(header, chunk) != transport.WouldBlock {
			sent += len(chunk)
		}
		writer.Flush()
		for h, body := reader.Next(); h.Kind() != wire.None; h, body = reader.Next() {
			if h.Kind() != wire.Data || !bytes.HasPrefix(chunk[received%len(chunk):], body) {
				t.Fatalf("the frame at byte %d is %+v, or has the wrong body", received, h)
			}
			received += len(body)
		}
	}
}

// getBusyTraffic returns enough bytes to expand a ring of ringSize bytes.
func getBusyTraffic(ringSize int) int { return (wrapsToExpand + 3) * ringSize }

func (p linkPair) expectAllocated(t *testing.T, name string, expandedSize int) {
	t.Helper()
	if actual, expected := p.countAllocatedBytes(t), expandedSize+p.ends[1].writer.initialSize; actual != expected {
		t.Fatalf("%s has %d bytes, expected %d", name, actual, expected)
	}
}

func TestBusyRingExpandsIfBothEndsHaveQuota(t *testing.T) {
	initialSize := roundToPages(mediumRingSize)
	newEndpoint := func() *Transport { return newTransport(t, 2, 2*largeRingSize) }
	newBusyPair := func(writer, reader *Transport) linkPair {
		p := newLinkPair(t, writer, reader)
		p.transfer(t, 0, 2*getBusyTraffic(initialSize))
		return p
	}
	writer, reader := newEndpoint(), newEndpoint()
	first := newBusyPair(writer, reader)
	first.expectAllocated(t, "a busy link", largeRingSize)
	newBusyPair(writer, newEndpoint()).expectAllocated(t, "a link whose writer has no quota left", initialSize)
	newBusyPair(newEndpoint(), reader).expectAllocated(t, "a link whose reader has no quota left", initialSize)
	_, _ = first.ends[0].Close(), first.ends[1].Close() // they have no descriptor
	newBusyPair(writer, reader).expectAllocated(t, "a link that follows a closed one", largeRingSize)
}

func TestIdleRingYieldsItsMemory(t *testing.T) {
	for _, sharedEnd := range []string{"writer", "reader"} {
		t.Run(sharedEnd, func(t *testing.T) {
			const ringSize = 128 << 10 // more than one medium ring needs, and less than two
			shared := newTransport(t, maxSharingRanks, 2*ringSize)
			newPair := func() linkPair {
				if sharedEnd == "writer" {
					return newLinkPair(t, shared, newTransport(t, maxSharingRanks, defaultExpansionLimit))
				}
				return newLinkPair(t, newTransport(t, maxSharingRanks, defaultExpansionLimit), shared)
			}
			sizes, first, second := shared.budget.sizes, newPair(), newPair()
			for range idleTurnovers {
				first.transfer(t, 0, 2*getBusyTraffic(sizes.initial))
				second.transfer(t, 0, 2*getBusyTraffic(sizes.initial))
			}
			first.expectAllocated(t, "the first of two busy links", sizes.capacity)
			second.expectAllocated(t, "the second of two busy links", sizes.initial)

			for range 2 * idleTurnovers {
				second.transfer(t, 0, ringSize)
				first.ends[1].Next()
			}
			second.expectAllocated(t, "the only busy link", sizes.capacity)
			if sharedEnd == "reader" {
				// The writer learns at its next wrap that the grant has ended.
				first.transfer(t, 0, 4*ringSize)
			}
			first.expectAllocated(t, "the idle link", sizes.initial)
			first.transfer(t, 0, ringSize)
		})
	}
}

// Every rank sends two chunks to every other, and enough to expand more rings than its quota allows to some.
func TestMemoryOfAHostIsBounded(t *testing.T) {
	// The collective workspace takes up to 64 MiB more.
	const hostLimit = 192 << 20
	for rankCount, busyPeerCount := range map[int]int{16: 4, 64: 17, 128: 8} {
		t.Run(fmt.Sprint(rankCount), func(t *testing.T) {
			ranks := make([]*Transport, rankCount)
			for i := range ranks {
				ranks[i] = newTransport(t, rankCount, defaultExpansionLimit)
			}
			initialSize := ranks[0].budget.sizes.initial
			total, expandedCount := rankCount*os.Getpagesize(), 0
			for i := range ranks {
				for j := range i {
					p := newLinkPair(t, ranks[i], ranks[j])
					for from, distance := range []int{j + rankCount - i, i - j} {
						p.transfer(t, from, 2*len(chunk))
						if distance <= busyPeerCount {
							p.transfer(t, from, getBusyTraffic(initialSize))
						}
						if p.ends[from].getSize() > initialSize {
							expandedCount++
						}
					}
					total += p.countAllocatedBytes(t)
					requireNoError(t, p.file.Close())
				}
			}
			t.Logf("%d MiB, with %d expanded rings", total>>20, expandedCount)
			if total > hostLimit || expandedCount != rankCount*(busyPeerCount-1) {
				t.Errorf("%d bytes with %d expanded rings, expected at most %d bytes with %d for each rank",
					total, expandedCount, hostLimit, busyPeerCount-1)
			}
		})
	}
}
