package shm

import (
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/internal/transport/transporttest"
)

// endpoint has an armed link to each of its peers.
type endpoint struct {
	*linkSet
	links, peers []*ringLink
}

func newEndpoint(t *testing.T, peerCount int) endpoint {
	local, remote := newTransport(t, maxSharingRanks, 0), newTransport(t, maxSharingRanks, 0)
	e := endpoint{linkSet: local.links}
	for range peerCount {
		dialer, listener := newSessions(t, remote, local)
		opened := make(chan transport.Link)
		go func() {
			peer, _ := dialer.Open() // the listener reports any error
			opened <- peer
		}()
		link, err := listener.Open()
		requireNoError(t, err, link.SetOwner(new(transporttest.SendLock)))
		peer := <-opened
		t.Cleanup(func() { requireNoError(t, link.Close(), peer.Close()) })
		link.Arm()
		e.links, e.peers = append(e.links, link.(*ringLink)), append(e.peers, peer.(*ringLink))
	}
	return e
}

func (e endpoint) isReadable() bool {
	for {
		n, err := unix.Poll([]unix.PollFd{{Fd: int32(e.Descriptor()), Events: unix.POLLIN}}, 0)
		if err == nil {
			return n > 0
		}
	}
}

// receive reads a frame from the link at index, which must be the only one that pollCount polls report, and arms it again.
func (e endpoint) receive(t *testing.T, index, pollCount int, checkDescriptor bool) transport.ArmResult {
	t.Helper()
	var owners []transport.Owner
	for range pollCount {
		owners = e.Poll(owners, checkDescriptor)
	}
	l := e.links[index]
	if !slices.Equal(slices.Compact(owners), []transport.Owner{l.owner}) {
		t.Fatalf("Poll reported %d owners, expected only that of link %d", len(owners), index)
	}
	l.Disarm(true)
	for l.Receive() {
		l.Next()
	}
	return l.Arm()
}

func TestDoorbellRingsOnlyDuringSleep(t *testing.T) {
	e := newEndpoint(t, readyBitCount+8)
	for _, index := range []int{0, 70, readyBitCount + 1} {
		for _, sleeps := range []bool{false, true} {
			e.Poll(nil, true)
			if e.HasReady() || sleeps && !e.Arm() {
				t.Fatal("an idle endpoint has an event")
			}
			e.peers[index].Send(newFrame(0, 8))
			if !e.HasReady() || e.isReadable() != sleeps {
				t.Fatalf("link %d, sleeping %t: HasReady is %t, and readable is %t", index, sleeps, e.HasReady(), e.isReadable())
			}
			e.receive(t, index, 1, sleeps)
		}
	}
}

func TestSleepCostFollowsTheLinksWithTraffic(t *testing.T) {
	e := newEndpoint(t, 20)
	for range recentSleeps + 1 {
		e.Arm()
		e.peers[0].Send(newFrame(0, 8))
		e.receive(t, 0, 1, true)
	}
	if len(e.recent) != 1 {
		t.Errorf("a sleep visits %d links, expected 1", len(e.recent))
	}
	e.Arm()
	e.peers[7].Send(newFrame(0, 8))
	if !e.isReadable() {
		t.Fatal("a link that was idle for long did not end the sleep")
	}
	e.receive(t, 7, 1, true)
}

func TestPeerThatClearsTheReadySetHidesNoOther(t *testing.T) {
	e := newEndpoint(t, 5)
	sendAndClear := func() {
		e.peers[3].Send(newFrame(0, 8))
		clear(e.peers[0].readySet[:])
	}
	sendAndClear()
	e.receive(t, 3, len(e.links), false)
	sendAndClear()
	if e.Arm() {
		t.Fatal("the endpoint went to sleep with a frame pending")
	}
	e.receive(t, 3, 1, false)
	e.Arm()
	sendAndClear()
	e.receive(t, 3, 1, true)
}

func TestOnlyABusyLinkNeedsASecondArming(t *testing.T) {
	e := newEndpoint(t, 1)
	for _, frameCount := range []int{1, 2, framesUntilPolled, 1, 1} {
		for i := range frameCount {
			e.peers[0].Send(newFrame(i, 8))
		}
		expected := transport.ArmedForRead
		if frameCount == framesUntilPolled {
			expected = transport.ArmedUnfenced
		}
		if result := e.receive(t, 0, 1, false); result != expected {
			t.Errorf("after %d frames Arm returned %d, expected %d", frameCount, result, expected)
		}
	}
}
