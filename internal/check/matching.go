package check

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/weft/weft"
)

// startMixedSends starts a message of each of mixedSizes to the next rank.
func (t *caseRun) startMixedSends(tagOf func(seq int) weft.Tag) []weft.Request {
	var sends []weft.Request
	for seq, size := range mixedSizes {
		sends = append(sends, t.startSend(tagOf(seq), seq, size))
	}
	return sends
}

func sameTag(int) weft.Tag         { return dataTag }
func distinctTag(seq int) weft.Tag { return weft.Tag(seq) }

// checkSendOrder posts the receives first, alternately exact and wildcard: the earliest must match.
func checkSendOrder(ctx context.Context, t *caseRun) error {
	sources := []*weft.Peer{t.previous, t.team.Any()}
	tags := []weft.Tag{dataTag, dataTag, weft.AnyTag, weft.AnyTag}
	var receives []weft.Request
	var bufs [][]byte
	for seq, size := range mixedSizes {
		bufs = append(bufs, make([]byte, size))
		receives = append(receives, weft.StartRecv(sources[seq%len(sources)], tags[seq%len(tags)], bufs[seq]))
	}
	if err := t.team.Barrier(ctx); err != nil {
		return err
	}
	sends := t.startMixedSends(sameTag)
	for seq, size := range mixedSizes {
		if err := t.waitAndVerify(ctx, receives[seq], bufs[seq], t.expectFromPrevious(dataTag, seq, size)); err != nil {
			return err
		}
	}
	return weft.WaitAll(ctx, sends...)
}

func checkTagOrder(ctx context.Context, t *caseRun) error {
	sends := t.startMixedSends(distinctTag)
	for seq, size := range slices.Backward(mixedSizes) {
		if err := t.receive(ctx, t.previous, distinctTag(seq), t.expectFromPrevious(distinctTag(seq), seq, size)); err != nil {
			return err
		}
	}
	return weft.WaitAll(ctx, sends...)
}

// checkWildcards has every rank send to rank 0, which receives each rank's last message by tag,
// its first by source, and the rest with both wildcards.
func checkWildcards(ctx context.Context, t *caseRun) error {
	const count, size = 8, 200
	var sends []weft.Request
	for seq := range count {
		sends = append(sends, weft.StartSend(t.team.Peer(0), distinctTag(seq), t.makePayload(seq, size)))
	}
	if t.team.Rank() != 0 {
		return weft.WaitAll(ctx, sends...)
	}

	ranks, buf := t.team.Size(), make([]byte, size)
	// receiveAny receives messages first to last of every rank, with a wildcard source.
	receiveAny := func(tag weft.Tag, first, last int) error {
		received := make([]int, ranks)
		for range ranks * (last - first + 1) {
			status, err := weft.Recv(ctx, t.team.Any(), tag, buf)
			if err != nil {
				return err
			}
			seq := first + received[status.From]
			received[status.From]++
			if err := t.verify(status, buf, expectedMessage{messageID{status.From, seq, size}, distinctTag(seq)}); err != nil {
				return err
			}
		}
		return nil
	}
	if err := receiveAny(distinctTag(count-1), count-1, count-1); err != nil {
		return err
	}
	for rank := range ranks {
		if err := t.receive(ctx, t.team.Peer(rank), weft.AnyTag, expectedMessage{messageID{rank, 0, size}, distinctTag(0)}); err != nil {
			return err
		}
	}
	if err := receiveAny(weft.AnyTag, 1, count-2); err != nil {
		return err
	}
	return weft.WaitAll(ctx, sends...)
}

// checkTagMasks puts a message's sequence number in the low half of its tag and the number's parity
// in the high half, and receives the odd ones before the even ones.
func checkTagMasks(ctx context.Context, t *caseRun) error {
	const highHalf, ignoredBits weft.Tag = 0xffff_ffff << 32, 0xbeef
	tagOf := func(seq int) weft.Tag { return weft.Tag(seq%2)<<32 | weft.Tag(seq) }
	sends := t.startMixedSends(tagOf)
	for parity, from := range slices.Backward([]*weft.Peer{t.previous.Masked(highHalf), t.team.Any().Masked(highHalf)}) {
		for seq := parity; seq < len(mixedSizes); seq += 2 {
			expected := t.expectFromPrevious(tagOf(seq), seq, mixedSizes[seq])
			if err := t.receive(ctx, from, weft.Tag(parity)<<32|ignoredBits, expected); err != nil {
				return err
			}
		}
	}
	return weft.WaitAll(ctx, sends...)
}

func checkProbes(ctx context.Context, t *caseRun) error {
	sends := t.startMixedSends(distinctTag)
	for seq, size := range mixedSizes {
		if err := t.probeAndReceive(ctx, t.expectFromPrevious(distinctTag(seq), seq, size)); err != nil {
			return err
		}
	}
	return weft.WaitAll(ctx, sends...)
}

// probeAndReceive probes the oldest message, receives it, and verifies that a further probe finds nothing.
func (t *caseRun) probeAndReceive(ctx context.Context, expected expectedMessage) error {
	status, err := weft.Probe[byte](ctx, t.team.Any(), weft.AnyTag)
	if err != nil {
		return err
	}
	if err := expected.verifyStatus(status); err != nil {
		return err
	}
	if again, found, err := weft.TryProbe[byte](t.previous, expected.tag); err != nil {
		return err
	} else if !found || again != status {
		return fmt.Errorf("TryProbe returned %+v (found: %t) after Probe returned %+v", again, found, status)
	}
	buf, status, err := weft.RecvAppend[byte](ctx, t.previous, expected.tag, nil)
	if err != nil {
		return err
	}
	if err := errors.Join(expected.verifyStatus(status), t.pattern.verify(buf, expected.messageID)); err != nil {
		return err
	}
	if _, found, err := weft.TryProbe[byte](t.previous, expected.tag); err != nil || !found {
		return err
	}
	return fmt.Errorf("TryProbe found %v after it was received", expected.messageID)
}

func checkTruncation(ctx context.Context, t *caseRun) error {
	sends := t.startMixedSends(sameTag)
	for seq, size := range mixedSizes {
		if size > 0 {
			_, err := weft.Recv(ctx, t.previous, dataTag, make([]byte, size-1))
			expected := weft.TruncatedError{From: t.previous.Rank(), Tag: dataTag, Len: size, Room: size - 1}
			if got, ok := errors.AsType[*weft.TruncatedError](err); !ok || *got != expected {
				return newUnexpectedError("a truncated receive", err, &expected)
			}
		}
		if err := t.receive(ctx, t.previous, dataTag, t.expectFromPrevious(dataTag, seq, size)); err != nil {
			return err
		}
	}
	return weft.WaitAll(ctx, sends...)
}

// newUnexpectedError describes a call that should have failed with expected. It wraps neither error,
// since got may be nil and expected did not occur.
func newUnexpectedError(call string, got, expected error) error {
	return errors.New(fmt.Sprint(call, " returned ", got, ", expected ", expected))
}
