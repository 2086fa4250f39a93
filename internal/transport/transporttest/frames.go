package transporttest

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"runtime"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/internal/wire"
)

// eventTimeout is how long an expected event may take on a loaded machine.
const eventTimeout = 20 * time.Second

var linkTests = map[string]func(t *testing.T, a, b *testLink){
	"FramesArriveWholeAndInOrder": testOrder,
	"HalvesRunConcurrently":       func(t *testing.T, a, b *testLink) { RunHalves(t, a, b) },
	"SingleFrameNeedsNoFlush":     testSingleFrame,
	"SendRetainsNoBuffer":         testOwnership,
	"FrameWakesArmedLink":         testWakeForFrame,
	"FreeSpaceWakesArmedLink":     testWakeForSpace,
	"FramesPrecedeDisconnect":     testClose,
	"SendToClosedPeerIsHarmless":  testSendToClosed,
}

// frameGenerator produces a reproducible sequence of frames.
type frameGenerator struct {
	random  *rand.Rand
	payload []byte
	chunk   int
	count   uint64
}

func newFrameGenerator(seed uint64, chunk int) *frameGenerator {
	s := &frameGenerator{random: rand.New(rand.NewPCG(seed, 0)), payload: make([]byte, 2*chunk+wire.MaxBody), chunk: chunk}
	_, _ = rand.NewChaCha8([32]byte{}).Read(s.payload)
	return s
}

func (s *frameGenerator) nextFrame() (wire.Header, []byte) {
	kind := wire.Short
	limit := []int{0, 8, 100, 1000, wire.MaxBody}[s.random.IntN(5)]
	size := limit - s.random.IntN(limit+1)*s.random.IntN(2)
	if s.random.IntN(20) == 0 {
		kind, size = wire.Data, s.chunk-s.random.IntN(s.chunk)*s.random.IntN(2)
	}
	s.count++
	meta := wire.Meta(kind, wire.AMChannel, uint16(s.count)) | wire.More*(s.count%2)
	h := wire.Header{Meta: meta, Route: s.random.Uint64(), Word: s.count}
	return h, s.payload[s.random.IntN(s.chunk):][:size]
}

func waitUntil(done func() bool) error {
	for deadline := time.Now().Add(eventTimeout); !done(); runtime.Gosched() {
		if time.Now().After(deadline) {
			return errors.New("timed out waiting for the condition")
		}
	}
	return nil
}

// expectFrame reads one frame and joins the parts of Data. If fill is set, it also calls Fill.
func expectFrame(l transport.Link, expected wire.Header, expectedBody []byte, fill bool) error {
	var headerErr error
	got := make([]byte, 0, len(expectedBody))
	err := waitUntil(func() bool {
		h, body := l.Next()
		if h.Kind() == wire.None {
			return false
		}
		if h != expected.WithSize(len(body)) {
			headerErr = fmt.Errorf("got header %+v, expected %+v (link error: %w)", h, expected, l.Err())
			return true
		}
		got = append(got, body...)
		if fill && h.Kind() == wire.Data {
			got = got[:len(got)+l.Fill(got[len(got):cap(got)])]
		}
		return h.Kind() != wire.Data || len(got) >= len(expectedBody)
	})
	err = errors.Join(err, headerErr)
	if err == nil && !bytes.Equal(got, expectedBody) {
		err = fmt.Errorf("the body of frame %d differs: %d bytes, expected %d", expected.Word, len(got), len(expectedBody))
	}
	return err
}

func requireNoError(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func testOrder(t *testing.T, a, b *testLink) {
	const frames = 3000
	for seed, direction := range [][2]*testLink{{a, b}, {b, a}} {
		from, to := direction[0], direction[1]
		chunk := from.Capabilities().MaxChunkSize
		from.own(t)
		to.own(t)
		sent := make(chan error)
		go func() {
			sent <- sendFrames(from, from.owner, newFrameGenerator(uint64(seed), chunk), frames, from.Receive)
		}()
		err := receiveFrames(to, newFrameGenerator(uint64(seed), chunk), frames)
		requireNoError(t, errors.Join(err, <-sent))
	}
}

var shortHeader = wire.Header{Meta: wire.Meta(wire.Short, wire.TaggedChannel, 0), Word: 7}

func testSingleFrame(t *testing.T, a, b *testLink) {
	if result := a.Send(shortHeader, []byte("hello")); result != transport.Sent {
		t.Fatalf("Send returned %d, expected Sent", result)
	}
	requireNoError(t, expectFrame(b, shortHeader, []byte("hello"), false))
}

// sendUntilBlocked sends chunks until WouldBlock, overwriting each after Send, and returns how many were accepted.
func sendUntilBlocked(t *testing.T, l transport.Link) (h wire.Header, count int) {
	h = wire.Header{Meta: wire.Meta(wire.Data, wire.TaggedChannel, 0)}
	body := make([]byte, l.Capabilities().MaxChunkSize)
	for ; ; count++ {
		if count*len(body) > 1<<30 {
			t.Fatal("the link accepts frames without limit")
		}
		copy(body, bytes.Repeat([]byte{byte(count + 1)}, len(body)))
		result := l.Send(h, body)
		clear(body)
		if result == transport.WouldBlock {
			return h, count
		}
	}
}

func testOwnership(t *testing.T, a, b *testLink) {
	h, count := sendUntilBlocked(t, a)
	b.own(t)
	flushed := make(chan error)
	go func() { flushed <- waitUntil(a.pollAndFlush) }()
	var err error
	for i := 0; i < count && err == nil; i++ {
		err = expectFrame(b, h, bytes.Repeat([]byte{byte(i + 1)}, a.Capabilities().MaxChunkSize), true)
	}
	requireNoError(t, errors.Join(err, <-flushed))
}

// pollAndFlush is Flush for a link that may need acknowledgments.
func (l *testLink) pollAndFlush() bool {
	l.Receive()
	return l.Flush()
}

// own gives the link an owner, and so an Interface if it has one.
func (l *testLink) own(t *testing.T) {
	if l.owner == nil {
		l.owner = new(SendLock)
		requireNoError(t, l.SetOwner(l.owner))
	}
}

// prepareSleep arms the link, and then its Interface.
func (l *testLink) prepareSleep(t *testing.T) transport.ArmResult {
	l.own(t)
	result := l.Arm()
	if i := l.Capabilities().Interface; result != transport.NotArmed && i != nil && !i.Arm() {
		return transport.NotArmed
	}
	return result
}

// waitForEvent reports whether the link has the event that armed names within timeout.
func waitForEvent(l *testLink, armed transport.ArmResult, timeout time.Duration) bool {
	capabilities := l.Capabilities()
	fds := []unix.PollFd{{Fd: int32(capabilities.Descriptor), Events: unix.POLLIN}}
	if capabilities.Interface != nil {
		fds[0].Fd = int32(capabilities.Interface.Descriptor())
	} else if armed == transport.ArmedForReadWrite {
		fds[0].Events |= unix.POLLOUT
	}
	for deadline := time.Now().Add(timeout); ; {
		n, err := unix.Poll(fds, int(max(time.Until(deadline), 0).Milliseconds()))
		switch i := capabilities.Interface; {
		case errors.Is(err, unix.EINTR):
		case n <= 0 || i == nil:
			return n > 0
		case pollUntilArmed(i, l.owner):
			return true
		case time.Now().After(deadline):
			return false
		}
	}
}

// pollUntilArmed reports whether i has an event for owner. If it has woken for work of its own instead, it is armed again.
func pollUntilArmed(i transport.Interface, owner transport.Owner) bool {
	for !slices.Contains(i.Poll(nil, true), owner) {
		if i.Arm() {
			return false
		}
	}
	return true
}

// sleepUntilEvent waits as the engine does, and fails if the link has no event.
func sleepUntilEvent(t *testing.T, l *testLink, armed transport.ArmResult) {
	t.Helper()
	l.own(t)
	signaled := armed == transport.ArmedUnfenced && waitForEvent(l, armed, time.Millisecond)
	if armed == transport.ArmedUnfenced && !signaled && l.Arm() == transport.NotArmed {
		armed = transport.NotArmed
	}
	if armed != transport.NotArmed && !signaled && !waitForEvent(l, armed, eventTimeout) {
		t.Fatal("the armed link had no event")
	}
	l.Disarm(armed != transport.NotArmed)
}

func testWakeForFrame(t *testing.T, a, b *testLink) {
	for range 3 {
		armed := b.prepareSleep(t)
		if armed == transport.NotArmed || waitForEvent(b, armed, 0) {
			t.Fatalf("an idle link has an event, or Arm returned %d", armed)
		}
		a.Send(shortHeader, nil)
		a.Send(shortHeader, nil)
		requireNoError(t, waitUntil(a.Flush))
		sleepUntilEvent(t, b, armed)
		requireNoError(t, expectFrame(b, shortHeader, nil, false))
		sleepUntilEvent(t, b, b.prepareSleep(t)) // the second frame came before this Arm
		requireNoError(t, expectFrame(b, shortHeader, nil, false))
	}
}

func testWakeForSpace(t *testing.T, a, b *testLink) {
	h, count := sendUntilBlocked(t, a)
	b.own(t)
	armed := a.prepareSleep(t)
	read := make(chan error, 1)
	go func() {
		var err error
		for i := 0; i < count && err == nil; i++ {
			err = expectFrame(b, h, bytes.Repeat([]byte{byte(i + 1)}, a.Capabilities().MaxChunkSize), false)
		}
		read <- err
	}()
	sleepUntilEvent(t, a, armed)
	for a.Send(h, make([]byte, a.Capabilities().MaxChunkSize)) == transport.WouldBlock {
		sleepUntilEvent(t, a, a.prepareSleep(t))
	}
	requireNoError(t, waitUntil(func() bool { return a.pollAndFlush() || len(read) > 0 }))
	requireNoError(t, <-read)
}

func expectDisconnect(t *testing.T, l *testLink) {
	for h, _ := l.Next(); h.Kind() != wire.LinkFailed; h, _ = l.Next() {
		if h.Kind() != wire.None {
			t.Fatalf("unexpected frame: %+v", h)
		}
		sleepUntilEvent(t, l, l.prepareSleep(t))
	}
	if !errors.Is(l.Err(), transport.ErrDisconnected) {
		t.Errorf("got link error %v, expected ErrDisconnected", l.Err())
	}
}

func testClose(t *testing.T, a, b *testLink) {
	const frames = 50 // They fit in the smallest ring.
	armed := b.prepareSleep(t)
	for range frames {
		a.Send(shortHeader, []byte("final frame"))
	}
	requireNoError(t, errors.Join(waitUntil(a.Flush), a.Close()))
	sleepUntilEvent(t, b, armed)
	for range frames {
		requireNoError(t, expectFrame(b, shortHeader, []byte("final frame"), false))
	}
	expectDisconnect(t, b)
}

func testSendToClosed(t *testing.T, a, b *testLink) {
	b.prepareSleep(t)
	requireNoError(t, b.Close())
	for range 100 {
		a.Send(shortHeader, nil)
		a.Flush()
		a.RingDoorbell()
	}
	expectDisconnect(t, a)
}
