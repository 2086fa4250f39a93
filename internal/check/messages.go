package check

import (
	"context"
	"fmt"
	"slices"

	"github.com/weft/weft"
)

var messageCases = []testCase{
	{"ping-pong of 0 B to 64 MiB", checkPingPong},
	{"floods of 0 B to 64 MiB, expected", checkExpectedFloods},
	{"floods of 0 B to 64 MiB, unexpected", checkUnexpectedFloods},
	{"SendRecv shifts messages around a ring", checkSendRecv},
	{"one tag matches in the order sent", checkSendOrder},
	{"distinct tags match in any order", checkTagOrder},
	{"wildcard source and tag", checkWildcards},
	{"tag masks", checkTagMasks},
	{"a probe reports a message without receiving it", checkProbes},
	{"truncation is an error and keeps the message", checkTruncation},
	{"a canceled receive consumes no message", checkCancellation},
	{"SendSync waits for a matching receive", checkSendSync},
	{"Test and WaitAny report each request once", checkTestAndWaitAny},
}

const (
	dataTag weft.Tag = iota + 1
	otherTag
)

// startSend starts this rank's message number seq to the next rank.
func (t *caseRun) startSend(tag weft.Tag, seq, size int) weft.Request {
	return weft.StartSend(t.next, tag, t.makePayload(seq, size))
}

// An expectedMessage describes the message that a receive must return.
type expectedMessage struct {
	messageID
	tag weft.Tag
}

func (t *caseRun) expectFromPrevious(tag weft.Tag, seq, size int) expectedMessage {
	return expectedMessage{messageID{t.previous.Rank(), seq, size}, tag}
}

func (a expectedMessage) verifyStatus(got weft.Status) error {
	if expected := (weft.Status{From: a.from, Tag: a.tag, Len: a.size}); got != expected {
		return fmt.Errorf("%v has status %+v, expected %+v", a.messageID, got, expected)
	}
	return nil
}

// verify checks the status and the buffer of a completed receive.
func (t *caseRun) verify(status weft.Status, buf []byte, expected expectedMessage) error {
	if err := expected.verifyStatus(status); err != nil {
		return err
	}
	return t.pattern.verify(buf[:expected.size], expected.messageID)
}

// waitAndVerify waits for a receive into buf and verifies it.
func (t *caseRun) waitAndVerify(ctx context.Context, receive weft.Request, buf []byte, expected expectedMessage) error {
	status, err := receive.Wait(ctx)
	if err != nil {
		return err
	}
	return t.verify(status, buf, expected)
}

// receive receives from a source and tag that may be wildcards, and verifies the message.
func (t *caseRun) receive(ctx context.Context, from *weft.Peer, tag weft.Tag, expected expectedMessage) error {
	buf := make([]byte, expected.size)
	return t.waitAndVerify(ctx, weft.StartRecv(from, tag, buf), buf, expected)
}

func checkPingPong(ctx context.Context, t *caseRun) error {
	ping := func(ctx context.Context) error {
		sizes := sweepSizes(t.team.Rank())
		buf := make([]byte, slices.Max(sizes))
		for seq, size := range sizes {
			if err := weft.Send(ctx, t.next, dataTag, t.makePayload(seq, size)); err != nil {
				return err
			}
			status, err := weft.Recv(ctx, t.next, otherTag, buf)
			if err != nil {
				return err
			}
			if err := t.pattern.verify(buf[:status.Len], messageID{t.team.Rank(), seq, size}); err != nil {
				return fmt.Errorf("echo of %w", err)
			}
		}
		return nil
	}
	pong := func(ctx context.Context) error {
		sizes := sweepSizes(t.previous.Rank())
		buf := make([]byte, slices.Max(sizes))
		for seq, size := range sizes {
			status, err := weft.Recv(ctx, t.previous, dataTag, buf)
			if err != nil {
				return err
			}
			if err := t.verify(status, buf, t.expectFromPrevious(dataTag, seq, size)); err != nil {
				return err
			}
			if err := weft.Send(ctx, t.previous, otherTag, buf[:size]); err != nil {
				return err
			}
		}
		return nil
	}
	return runConcurrently(ctx, ping, pong)
}

func checkExpectedFloods(ctx context.Context, t *caseRun) error   { return t.runFloods(ctx, true) }
func checkUnexpectedFloods(ctx context.Context, t *caseRun) error { return t.runFloods(ctx, false) }

// runFloods sends a burst of each size around the ring, after or before its receives are started.
func (t *caseRun) runFloods(ctx context.Context, receivesFirst bool) error {
	const maxBurstLength, burstBytes = 32, 256 << 10
	buf := make([]byte, max(burstBytes, slices.Max(sweepSizes(t.previous.Rank()))))
	for step, size := range sweepSizes(0) {
		burstFrom := func(rank int) int {
			if step >= len(sweepSizes(rank)) {
				return 0
			}
			return min(max(burstBytes/max(size, 1), 1), maxBurstLength)
		}
		sends := make([]weft.Request, burstFrom(t.team.Rank()))
		receives := make([]weft.Request, burstFrom(t.previous.Rank()))
		slot := func(i int) []byte { return buf[i*size:][:size] }
		first := func() {
			for i := range sends {
				sends[i] = t.startSend(dataTag, step*maxBurstLength+i, size)
			}
		}
		second := func() {
			for i := range receives {
				receives[i] = weft.StartRecv(t.previous, dataTag, slot(i))
			}
		}
		if receivesFirst {
			first, second = second, first
		}

		first()
		if err := t.team.Barrier(ctx); err != nil {
			return err
		}
		second()
		for i, receive := range receives {
			if err := t.waitAndVerify(ctx, receive, slot(i), t.expectFromPrevious(dataTag, step*maxBurstLength+i, size)); err != nil {
				return err
			}
		}
		if err := weft.WaitAll(ctx, sends...); err != nil {
			return err
		}
	}
	return nil
}

func checkSendRecv(ctx context.Context, t *caseRun) error {
	buf := make([]byte, slices.Max(mixedSizes))
	for seq, size := range mixedSizes {
		status, err := weft.SendRecv(ctx, t.next, dataTag, t.makePayload(seq, size), t.previous, dataTag, buf)
		if err != nil {
			return err
		}
		if err := t.verify(status, buf, t.expectFromPrevious(dataTag, seq, size)); err != nil {
			return err
		}
	}
	return nil
}
