package check

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/weft/weft"
)

// checkCancellation cancels one receive with Cancel and one with its context, before anything is sent.
func checkCancellation(ctx context.Context, t *caseRun) error {
	unusedBuffer := make([]byte, slices.Max(mixedSizes))
	request := weft.StartRecv(t.previous, dataTag, unusedBuffer)
	request.Cancel()
	if _, err := request.Wait(ctx); !errors.Is(err, context.Canceled) {
		return newUnexpectedError("a canceled receive", err, context.Canceled)
	}
	timeoutCtx, stop := context.WithTimeout(ctx, time.Millisecond)
	defer stop()
	if _, err := weft.Recv(timeoutCtx, t.team.Any(), weft.AnyTag, unusedBuffer); !errors.Is(err, context.DeadlineExceeded) {
		return newUnexpectedError("a receive with a deadline", err, context.DeadlineExceeded)
	}
	if err := t.team.Barrier(ctx); err != nil {
		return err
	}
	if err := checkSendRecv(ctx, t); err != nil {
		return err
	}
	if bytes.Count(unusedBuffer, []byte{0}) != len(unusedBuffer) {
		return errors.New("the buffer of a canceled receive was written")
	}
	return nil
}

func checkSendSync(ctx context.Context, t *caseRun) error {
	const size = 64
	send := weft.StartSendSync(t.next, dataTag, t.makePayload(0, size))
	// Once every message is known to have arrived, no send may be complete.
	if _, err := weft.Probe[byte](ctx, t.previous, dataTag); err != nil {
		return err
	}
	if err := t.verifyPending(ctx, "a synchronous send with no receive", send); err != nil {
		return err
	}
	if err := t.receive(ctx, t.previous, dataTag, t.expectFromPrevious(dataTag, 0, size)); err != nil {
		return err
	}
	if _, err := send.Wait(ctx); err != nil {
		return err
	}

	for seq, size := range mixedSizes {
		buf := make([]byte, size)
		receive := weft.StartRecv(t.previous, otherTag, buf)
		if err := weft.SendSync(ctx, t.next, otherTag, t.makePayload(seq, size)); err != nil {
			return err
		}
		if err := t.waitAndVerify(ctx, receive, buf, t.expectFromPrevious(otherTag, seq, size)); err != nil {
			return err
		}
	}
	return nil
}

// verifyPending tests a request between two barriers, while no rank can be completing it.
func (t *caseRun) verifyPending(ctx context.Context, what string, request weft.Request) error {
	if err := t.team.Barrier(ctx); err != nil {
		return err
	}
	if _, done, err := request.Test(); err != nil {
		return err
	} else if done {
		return fmt.Errorf("%s is complete", what)
	}
	return t.team.Barrier(ctx)
}

// checkTestAndWaitAny completes the first of its receives by Test and the others by WaitAny.
func checkTestAndWaitAny(ctx context.Context, t *caseRun) error {
	var receives []weft.Request
	var bufs [][]byte
	for seq, size := range mixedSizes {
		bufs = append(bufs, make([]byte, size))
		receives = append(receives, weft.StartRecv(t.previous, distinctTag(seq), bufs[seq]))
	}
	if err := t.verifyPending(ctx, "a receive with no send", receives[0]); err != nil {
		return err
	}
	sends := t.startMixedSends(distinctTag)

	var status weft.Status
	err := pollUntil(ctx, func() (done bool, err error) {
		status, done, err = receives[0].Test()
		return done, err
	})
	receives[0] = weft.Request{}
	reported := make([]bool, len(receives))
	for seq := 0; seq >= 0 || err != nil; seq, status, err = weft.WaitAny(ctx, receives) {
		if err != nil {
			return err
		}
		if reported[seq] {
			return fmt.Errorf("WaitAny reported request %d twice", seq)
		}
		reported[seq] = true
		if err := t.verify(status, bufs[seq], t.expectFromPrevious(distinctTag(seq), seq, mixedSizes[seq])); err != nil {
			return err
		}
	}
	if seq := slices.Index(reported, false); seq >= 0 {
		return fmt.Errorf("WaitAny never reported request %d", seq)
	}
	return weft.WaitAll(ctx, sends...)
}
