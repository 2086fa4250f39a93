package weft_test

import (
	"bytes"
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/weft/weft"
)

var oneToNineRanks = []int{1, 2, 3, 4, 5, 6, 7, 8, 9}

// scriptedMessage is sent in the order of its index in a script, which is also the seed of its payload.
type scriptedMessage struct {
	From, To, Size int
	Tag            weft.Tag
	IsSync         bool
}

func drawScript(ranks int) []scriptedMessage {
	return rapid.SliceOfN(rapid.Custom(func(t *rapid.T) scriptedMessage {
		anyRank := rapid.IntRange(0, ranks-1)
		return scriptedMessage{
			From: anyRank.Draw(t, "from"), To: anyRank.Draw(t, "to"), Tag: weft.Tag(rapid.IntRange(0, 2).Draw(t, "tag")),
			Size: rapid.SampledFrom(messageSizes[:len(messageSizes)-1]).Draw(t, "size"), IsSync: rapid.Bool().Draw(t, "sync"),
		}
	}), 60, 60).Example(ranks)
}

// startScript starts the caller's sends, and returns the indexes of its incoming messages, and a function that waits for the sends.
func (r rank) startScript(script []scriptedMessage) (incoming []int, waitForSends func()) {
	sent, sendCount := make(chan weft.Request, len(script)), 0
	for index, m := range script {
		if m.To == r.Rank() {
			incoming = append(incoming, index)
		}
		if m.From == r.Rank() {
			start := map[bool]func(*weft.Peer, weft.Tag, []byte) weft.Request{false: weft.StartSend[byte], true: weft.StartSendSync[byte]}
			start[m.IsSync](r.Peer(m.To), m.Tag, randomBytes(index, m.Size)).Notify(sent)
			sendCount++
		}
	}
	return incoming, func() {
		for range sendCount {
			r.takeCompleted(sent)
		}
	}
}

// takeCompleted receives a request, and asserts that it has succeeded.
func (r rank) takeCompleted(c <-chan weft.Request) weft.Status {
	select {
	case request := <-c:
		status, isComplete, err := request.Test()
		require(isComplete && err == nil, "the notified request reports %t, %v", isComplete, err)
		return status
	case <-r.ctx.Done():
		panic(failure{r.ctx.Err()})
	}
}

func TestClaimsAndNotifiedReceivesAgreeWithASerialQueue(t *testing.T) {
	runOnTransports(t, oneToNineRanks, func(r rank) {
		script := drawScript(r.Size())
		queue, waitForSends := r.startScript(script)
		choices := rapid.SliceOfN(rapid.IntRange(0, 1<<20), len(queue), len(queue)).Example(r.Rank())
		var deferred []func()
		for step, choice := range choices {
			target, tag := script[queue[choice%len(queue)]], weft.AnyTag
			if choice/7%2 == 0 {
				tag = target.Tag
			}
			position := slices.IndexFunc(queue, func(i int) bool {
				return script[i].From == target.From && (tag == weft.AnyTag || script[i].Tag == tag)
			})
			index := queue[position]
			queue = slices.Delete(queue, position, position+1)
			deferred = append(deferred, r.takeScripted(script[index], index, tag, step))
		}
		for _, finish := range slices.Backward(deferred) {
			finish()
		}
		waitForSends()
		r.barrier()
		_, found, err := weft.TryClaim[byte](r.Any(), weft.AnyTag)
		require(!found && err == nil, "a message is left: %t, %v", found, err)
		r.barrier()
	})
}

// takeScripted takes the next message that matches tag, which must be expected, in a way that step selects. The result finishes that.
func (r rank) takeScripted(expected scriptedMessage, seed int, tag weft.Tag, step int) (finish func()) {
	from, dst := r.Peer(expected.From), make([]byte, expected.Size)
	checkStatus := func(status weft.Status) {
		require(status == weft.Status{From: expected.From, Tag: expected.Tag, Len: expected.Size}, "got %+v, expected %+v", status, expected)
	}
	checkPayload := func() { require(bytes.Equal(dst, randomBytes(seed, len(dst))), "wrong payload of %+v", expected) }
	var claimed weft.Claimed[byte]
	switch step % 3 {
	case 0:
		received := make(chan weft.Request, 1)
		weft.StartRecv(from, tag, dst).Notify(received)
		checkStatus(r.takeCompleted(received))
		return checkPayload
	case 1:
		claimed = requireValue(weft.Claim[byte](r.ctx, from, tag))
	case 2:
		requireValue(weft.Probe[byte](r.ctx, from, tag))
		claimed, _, _ = weft.TryClaim[byte](from, tag)
	}
	checkStatus(claimed.Status)
	finish = func() {
		if step%5 < 2 {
			requireNoError(claimed.Discard())
		} else {
			requireNoError(claimed.Recv(r.ctx, dst))
			checkPayload()
		}
		requireError(claimed.Discard(), weft.ErrInvalid, "claimed message")
	}
	if step%2 == 0 {
		finish()
		return func() {}
	}
	return finish
}

func TestConcurrentClaimsGetEachMessageOnce(t *testing.T) {
	runOnTransports(t, []int{1, 3}, func(r rank) {
		const messageCount, workerCount = 200, 8
		var counts [messageCount]atomic.Int32
		var workers sync.WaitGroup
		errs := make([]error, workerCount)
		for worker := range errs {
			workers.Go(func() {
				errs[worker] = catchFailure(func() {
					for range messageCount / workerCount {
						claimed := requireValue(weft.Claim[byte](r.ctx, r.Any(), weft.AnyTag))
						dst := make([]byte, claimed.Len)
						requireNoError(claimed.Recv(r.ctx, dst))
						require(bytes.Equal(dst, randomBytes(int(claimed.Tag), len(dst))), "wrong payload of %+v", claimed.Status)
						counts[claimed.Tag].Add(1)
					}
				})
			})
		}
		for i := range messageCount {
			requireNoError(weft.Send(r.ctx, r.next, weft.Tag(i), randomBytes(i, messageSizes[i%(len(messageSizes)-1)])))
		}
		workers.Wait()
		for _, err := range errs {
			requireNoError(err)
		}
		for tag := range counts {
			require(counts[tag].Load() == 1, "tag %d was received %d times", tag, counts[tag].Load())
		}
	})
}

func TestAClaimOutlastsAFailedReceive(t *testing.T) {
	const size = 4 << 20
	runOnTransports(t, []int{1}, func(r rank) {
		send := weft.StartSendSync(r.next, 1, randomBytes(1, size))
		requireError(dropValue(weft.Claim[[3]byte](r.ctx, r.next, 1)), weft.ErrInvalid, "whole number")
		claimed, dst := requireValue(weft.Claim[byte](r.ctx, r.next, 1)), make([]byte, size)
		requireError(claimed.Recv(r.ctx, dst[:1]), nil, "the receive buffer has 1")
		receive := claimed.StartRecv(dst)
		requireError(claimed.Discard(), weft.ErrInvalid)
		receive.Cancel()
		if _, err := receive.Wait(r.ctx); err != nil {
			_, found, err := weft.TryProbe[byte](r.Any(), weft.AnyTag)
			require(!found && err == nil, "a probe finds the claimed message: %t, %v", found, err)
			requireNoError(claimed.Recv(r.ctx, dst))
		}
		require(bytes.Equal(dst, randomBytes(1, size)), "wrong payload")
		requireValue(send.Wait(r.ctx))
		requireError(dropValue(weft.Claim[byte](r.cancelAfter(time.Millisecond), r.next, 1)), context.Canceled)
		requireError(weft.Claimed[byte]{}.Recv(r.ctx, dst), weft.ErrInvalid)
		null := requireValue(weft.Claim[byte](r.ctx, r.Peer(weft.NullRank), 1))
		requireNoError(null.Recv(r.ctx, dst))
		requireNullStatus(null.StartRecv(dst).Wait(r.ctx))
		requireNoError(null.Discard())
	})
}

func TestAClaimReportsWhyItsMessageIsLost(t *testing.T) {
	runOnPair(t, func(r rank) {
		team := requireValue(r.Duplicate(r.ctx))
		requireNoError(weft.Send(r.ctx, team.Peer(1), 0, make([]byte, 1000)))
		requireNoError(team.Close(r.ctx))
		canceled := weft.StartSendSync(r.next, 1, []byte{1})
		weft.StartSendSync(r.next, 2, []byte{2})
		r.waitForSignal(r.next)
		canceled.Cancel()
		r.sendSignal(r.next)
		r.waitForSignal(r.next)
		r.crash()
	}, func(r rank) {
		team := requireValue(r.Duplicate(r.ctx))
		ofClosedTeam := requireValue(weft.Claim[byte](r.ctx, team.Any(), 0))
		requireNoError(team.Close(r.ctx))
		requireError(ofClosedTeam.Discard(), weft.ErrClosed)
		require(r.Endpoint().Stats().Held < 1000, "%d bytes are still held", r.Endpoint().Stats().Held)
		canceled, ofFailedRank := requireValue(weft.Claim[byte](r.ctx, r.next, 1)), requireValue(weft.Claim[byte](r.ctx, r.next, 2))
		r.sendSignal(r.next)
		r.waitForSignal(r.next)
		r.sendSignal(r.next)
		requirePeerError(dropValue(weft.Claim[byte](r.ctx, r.next, 3)), 0)
		requireError(canceled.Recv(r.ctx, []byte{0}), weft.ErrAborted)
		requirePeerError(ofFailedRank.Recv(r.ctx, []byte{0}), 0)
	})
}
