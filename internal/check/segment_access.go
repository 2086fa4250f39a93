package check

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/weft/weft"
)

// checkRemoteAccess divides the start of each segment into these quarters.
const (
	getQuarter = iota
	putQuarter
	requestQuarter
	replyQuarter
)

func checkRemoteAccess(ctx context.Context, t *caseRun, own boundSegment) error {
	size := t.config.Segment.size(0) / 4
	quarter := func(i int) []byte { return own.Bytes()[i*size:][:size] }
	copy(quarter(getQuarter), t.makePayload(getQuarter, size))
	if err := t.team.Publish(ctx, own.key); err != nil {
		return err
	}
	next := weft.RemoteAt[byte](t.next, lastKey(t.next), 0)
	previous := weft.RemoteAt[byte](t.previous, lastKey(t.previous), 0)

	handled := 0
	t.team.Handle(requestID, func(m *weft.Message) {
		handled++
		if err := cmp.Or(
			verifyInPlace(m, quarter(requestQuarter)),
			t.pattern.verify(quarter(putQuarter), messageID{m.From, putQuarter, size}),
			t.pattern.verify(m.Payload, messageID{m.From, requestQuarter, size}),
		); err != nil {
			t.fail(err)
		} else if err := previous.Reply(m, replyID, nil, replyQuarter*size, m.Payload); err != nil {
			t.fail(err)
		}
	})
	t.team.Handle(replyID, func(m *weft.Message) {
		handled++
		id := messageID{t.team.Rank(), requestQuarter, size}
		if err := cmp.Or(verifyInPlace(m, quarter(replyQuarter)), t.pattern.verify(m.Payload, id)); err != nil {
			t.fail(err)
		}
	})

	got := make([]byte, size)
	get := next.StartGet(got, getQuarter*size)
	if err := cmp.Or(
		next.Put(ctx, putQuarter*size, t.makePayload(putQuarter, size)),
		next.Post(ctx, requestID, nil, requestQuarter*size, t.makePayload(requestQuarter, size)),
		weft.WaitAll(ctx, get),
	); err != nil {
		return err
	}
	if err := t.pattern.verify(got, messageID{t.next.Rank(), getQuarter, size}); err != nil {
		return err
	}
	return t.team.Await(ctx, func() bool { return handled == 2 })
}

// verifyInPlace checks that a message's payload aliases destination and is not a copy.
func verifyInPlace(m *weft.Message, destination []byte) error {
	if len(m.Payload) != len(destination) || len(destination) > 0 && &m.Payload[0] != &destination[0] {
		return fmt.Errorf("a payload from rank %d has %d bytes at %p, expected %d at %p",
			m.From, len(m.Payload), m.Payload, len(destination), destination)
	}
	return nil
}

func checkLocalAccess(ctx context.Context, t *caseRun, own boundSegment) error {
	if err := t.team.Publish(ctx, own.key); err != nil {
		return err
	}
	if err := publishAndVerifyUnchanged(ctx, t.team, own.key); err != nil {
		return err
	}
	own.key = lastKey(t.team.Peer(t.team.Rank()))
	return t.storeAndLoad(ctx, own)
}

// storeAndLoad accesses the last words of the rank's own segment through its key.
func (t *caseRun) storeAndLoad(ctx context.Context, own boundSegment) error {
	words, err := weft.Elements[uint64](own.Segment)
	if err != nil {
		return err
	}
	remote, last := weft.RemoteAt[uint64](t.team.Peer(t.team.Rank()), own.key, 0), len(words)-1
	stored, preset := t.config.Seed|1, ^t.config.Seed|2
	words[last-1] = preset
	if err := remote.PutValue(ctx, last, stored); err != nil {
		return err
	}
	loaded, err := remote.GetValue(ctx, last-1)
	if err == nil && (loaded != preset || words[last] != stored) {
		err = fmt.Errorf("loaded %#x and stored %#x, expected %#x and %#x", loaded, words[last], preset, stored)
	}
	return err
}

func checkLocality(ctx context.Context, t *caseRun) error {
	locality, err := t.team.Locality(ctx)
	if err != nil {
		return err
	}
	groups, groupOfRank := locality.Neighbourhoods, make([]int, t.team.Size())
	if err := weft.Allgather(ctx, t.team, groupOfRank, []int{locality.Neighbourhood}); err != nil {
		return err
	}
	expected := make([][]int, slices.Max(groupOfRank)+1)
	for rank, group := range groupOfRank {
		expected[group] = append(expected[group], rank)
	}
	if !slices.EqualFunc(groups, expected, slices.Equal) {
		return fmt.Errorf("Locality.Neighbourhoods is %v, but the ranks' own indexes give %v", groups, expected)
	}
	t.detail = fmt.Sprintf("%d: %v", len(groups), groups)

	// Only ranks that share memory can map each other's segments with Slice.
	array, err := weft.NewArray[int](ctx, t.team, 1)
	if err != nil {
		return err
	}
	array.Local()[0] = 1 + t.team.Rank()
	if err := t.team.Barrier(ctx); err != nil {
		return err
	}
	next := t.next.Rank()
	switch slice, err := array.At(next).Slice(ctx); {
	case groupOfRank[next] != locality.Neighbourhood:
		if !errors.Is(err, errors.ErrUnsupported) {
			return newUnexpectedError("Slice without shared memory", err, errors.ErrUnsupported)
		}
	case err != nil:
		return err
	case slice[0] != 1+next:
		return fmt.Errorf("the slice of rank %d holds %d, expected %d", next, slice[0], 1+next)
	}
	return nil
}
