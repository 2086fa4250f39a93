package check

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"reflect"
	"slices"

	"github.com/weft/weft"
)

var segmentCases = []testCase{
	{"publishing with no segment", checkPublishNothing},
	{"segments of registered and of caller memory", checkSegmentCreation},
	{"invalid binds are rejected and change nothing", checkInvalidBinds},
	{"publishing over a temporary team, in two calls", withSegment(checkPublishInTwoCalls)},
	{"one segment on two endpoints transfers data", withSegment(checkSecondEndpoint)},
	{"a locally created endpoint transfers data", withSegment(checkLocalEndpoint)},
	{"get, put, active message and reply transfer data", withSegment(checkRemoteAccess)},
	{"single values, and publishing again", withSegment(checkLocalAccess)},
	{"groups of ranks that share memory", checkLocality},
}

// An Allocator selects how a rank's segment is allocated.
type Allocator int

// The allocators.
const (
	CallerAllocator  Allocator = iota // the caller's own slice
	LibraryAllocator                  // weft.NewSegment
	RandomAllocator                   // each rank picks one of those at random
)

// Segment holds the settings of the segment program.
type Segment struct {
	Allocator Allocator
	PageAlign bool // whether segments are whole pages, or start 16 bytes into the first
}

// pageOffset is the number of bytes by which a segment is shorter than whole pages.
func (s Segment) pageOffset() int {
	if s.PageAlign {
		return 0
	}
	return 16
}

// size differs between ranks, so that a key stored under the wrong rank is detected.
func (s Segment) size(rank int) int { return (1+rank%3)*os.Getpagesize() - s.pageOffset() }

// allocateCallerMemory returns size bytes that start pageOffset bytes into a page.
func (s Segment) allocateCallerMemory(size int) []byte {
	page := os.Getpagesize()
	buffer := make([]byte, size+2*page)
	return buffer[page-int(reflect.ValueOf(buffer).Pointer())%page+s.pageOffset():][:size]
}

// randomBool returns a value that depends only on the seed, rank and stream, so all ranks can compute it.
func (t *caseRun) randomBool(rank, stream int) bool {
	return rand.New(rand.NewPCG(t.config.Seed, uint64(rank)<<8|uint64(stream))).IntN(2) == 0
}

func (t *caseRun) newSegment() (*weft.Segment, error) {
	settings, rank := t.config.Segment, t.team.Rank()
	if settings.Allocator == LibraryAllocator || settings.Allocator == RandomAllocator && t.randomBool(rank, 0) {
		return weft.NewSegment(settings.size(rank))
	}
	return weft.SegmentOf(settings.allocateCallerMemory(settings.size(rank)))
}

// A boundSegment is a rank's segment, with the key from its first endpoint.
type boundSegment struct {
	*weft.Segment
	key weft.Key
}

// withSegment gives a case a bound segment on every rank.
func withSegment(run func(context.Context, *caseRun, boundSegment) error) func(context.Context, *caseRun) error {
	return func(ctx context.Context, t *caseRun) error {
		segment, err := t.newSegment()
		if err != nil {
			return err
		}
		return t.withBoundSegment(ctx, segment, func(key weft.Key) error { return run(ctx, t, boundSegment{segment, key}) })
	}
}

// withBoundSegment binds a segment, and closes it when all ranks have used it. After a failure
// it stays open, so that other ranks' errors do not hide the cause.
func (t *caseRun) withBoundSegment(ctx context.Context, segment *weft.Segment, use func(weft.Key) error) error {
	key, err := t.team.Endpoint().Bind(segment, weft.ReadWrite)
	if err != nil {
		return err
	}
	if err := use(key); err != nil {
		return err
	}
	if err := flushAndBarrier(ctx, t.team); err != nil {
		return err
	}
	return segment.Close()
}

// lastKey returns the key that a peer published last, or the zero key.
func lastKey(peer *weft.Peer) (key weft.Key) {
	if keys := peer.Keys(); len(keys) > 0 {
		key = keys[len(keys)-1]
	}
	return key
}

// keyCounts returns how many keys each member has published.
func keyCounts(team *weft.Team) []int {
	counts := make([]int, team.Size())
	for rank := range counts {
		counts[rank] = len(team.Peer(rank).Keys())
	}
	return counts
}

// publishAndVerifyUnchanged publishes keys that must not change any rank's key count.
func publishAndVerifyUnchanged(ctx context.Context, team *weft.Team, keys ...weft.Key) error {
	before := keyCounts(team)
	if err := team.Publish(ctx, keys...); err != nil {
		return err
	}
	if after := keyCounts(team); !slices.Equal(after, before) {
		return fmt.Errorf("the ranks had %v keys, and now have %v", before, after)
	}
	return nil
}

func checkPublishNothing(ctx context.Context, t *caseRun) error {
	seed := []uint64{t.config.Seed + uint64(t.team.Rank())}
	if err := weft.Broadcast(ctx, t.team, seed, 0); err != nil {
		return err
	}
	if seed[0] != t.config.Seed {
		return fmt.Errorf("the broadcast delivered seed %d, expected %d", seed[0], t.config.Seed)
	}
	return publishAndVerifyUnchanged(ctx, t.team)
}

func checkSegmentCreation(_ context.Context, t *caseRun) error {
	size := t.config.Segment.size(0)
	memory := t.config.Segment.allocateCallerMemory(size)
	library, libraryErr := weft.NewSegment(size)
	client, clientErr := weft.SegmentOf(memory)
	if err := cmp.Or(libraryErr, clientErr); err != nil {
		return err
	}
	var mismatch error
	if got := len(library.Bytes()); got < size {
		mismatch = fmt.Errorf("a new segment has %d bytes, expected at least %d", got, size)
	} else if got := client.Bytes(); len(got) != size || &got[0] != &memory[0] {
		mismatch = fmt.Errorf("a segment of %d bytes at %p has %d at %p", size, memory, len(got), got)
	}
	return cmp.Or(mismatch, library.Close(), client.Close())
}

func checkInvalidBinds(ctx context.Context, t *caseRun) error {
	unused, unusedErr := t.newSegment()
	segment, segmentErr := t.newSegment()
	if err := cmp.Or(unusedErr, segmentErr); err != nil {
		return err
	}
	second, err := t.team.NewEndpoint(ctx)
	if err != nil {
		return err
	}
	if err := cmp.Or(second.Endpoint().Close(ctx), unused.Close()); err != nil {
		return err
	}
	verifyRejected := func(what string, e *weft.Endpoint, s *weft.Segment) error {
		if _, err := e.Bind(s, weft.Readable); !errors.Is(err, weft.ErrInvalid) {
			return newUnexpectedError("binding "+what, err, weft.ErrInvalid)
		}
		return nil
	}
	first := t.team.Endpoint()
	if err := cmp.Or(
		verifyRejected("a nil segment", first, nil),
		verifyRejected("a closed segment", first, unused),
		verifyRejected("to a closed endpoint", second.Endpoint(), segment),
	); err != nil {
		return err
	}
	return t.withBoundSegment(ctx, segment, func(key weft.Key) error {
		// The first key must keep its write access.
		return cmp.Or(verifyRejected("a second time", first, segment), t.storeAndLoad(ctx, boundSegment{segment, key}))
	})
}

func checkPublishInTwoCalls(ctx context.Context, t *caseRun, own boundSegment) error {
	rank, ranks, before := t.team.Rank(), t.team.Size(), keyCounts(t.team)
	// The odd ranks descending, then the even ones.
	temporary, err := t.team.Split(ctx, 0, (1-rank%2)*ranks-rank)
	if err != nil {
		return err
	}
	for _, first := range []bool{true, false} {
		var keys []weft.Key
		if t.randomBool(rank, 1) == first {
			keys = append(keys, own.key)
		}
		if err := temporary.Publish(ctx, keys...); err != nil {
			return err
		}
	}
	if err := temporary.Close(ctx); err != nil {
		return err
	}
	for other, count := range keyCounts(t.team) {
		key, size := lastKey(t.team.Peer(other)), t.config.Segment.size(other)
		if count != before[other]+1 || key.SegmentSize() != size || (key == own.key) != (other == rank) {
			return fmt.Errorf("rank %d has %d new keys, the last for %d bytes; expected one, for %d bytes",
				other, count-before[other], key.SegmentSize(), size)
		}
	}
	return nil
}

func checkSecondEndpoint(ctx context.Context, t *caseRun, own boundSegment) error {
	second, err := t.team.NewEndpoint(ctx)
	if err != nil {
		return err
	}
	if err := t.putThrough(ctx, second, own); err != nil {
		t.fail(err) // before Close, which waits for the other ranks
	}
	return second.Endpoint().Close(ctx)
}

func (t *caseRun) putThrough(ctx context.Context, second *weft.Team, own boundSegment) error {
	key, err := second.Endpoint().Bind(own.Segment, weft.ReadWrite)
	if err != nil {
		return err
	}
	if err := second.Publish(ctx, key); err != nil {
		return err
	}
	peer := second.Peer(t.next.Rank())
	return t.putAndVerify(ctx, weft.RemoteAt[byte](peer, lastKey(peer), 0), own)
}

// putAndVerify fills the segment of the next rank, and verifies what the previous one has put.
func (t *caseRun) putAndVerify(ctx context.Context, next weft.Remote[byte], own boundSegment) error {
	if err := next.Put(ctx, 0, t.makePayload(0, next.Len())); err != nil {
		return err
	}
	if err := t.team.Barrier(ctx); err != nil {
		return err
	}
	return t.pattern.verify(own.Bytes(), messageID{t.previous.Rank(), 0, len(own.Bytes())})
}
