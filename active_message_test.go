package weft_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"runtime/debug"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/weft/weft"
)

func (r rank) waitUntil(done func() bool) { requireNoError(r.Await(r.ctx, done)) }

func TestActiveMessagesAreHandledIntactAndInOrder(t *testing.T) {
	runOnTransports(t, []int{1, 2, 3}, func(r rank) {
		var retained []*weft.Message
		var messages []weft.Request
		// Half are sent before there is a handler.
		for i := range 40 {
			if i == 20 {
				r.barrier()
				r.Handle(1000, func(m *weft.Message) { retained = append(retained, m.Retain()) })
			}
			payload := randomBytes(i, messageSizes[i*7%len(messageSizes)])
			messages = append(messages, r.next.StartPost(1000, randomBytes(i, i*6), payload[:len(payload)/3], nil,
				payload[len(payload)/3:]))
		}
		requireNoError(weft.WaitAll(r.ctx, messages...))
		r.waitUntil(func() bool { return len(retained) == 40 })
		for i, m := range retained {
			require(m.From == r.previous.Rank() && bytes.Equal(m.Header, randomBytes(i, i*6)) &&
				bytes.Equal(m.Payload, randomBytes(i, messageSizes[i*7%len(messageSizes)])), "message %d differs", i)
			requireError(m.Reply(0, nil), weft.ErrInvalid)
			m.Release()
		}
	})
}

func TestReplies(t *testing.T) {
	const count = 300
	runOnTransports(t, []int{1, 2}, func(r rank) {
		var misuse []error
		var replyErr error
		replyCount, intact := 0, true
		long := randomBytes(1, weft.MaxReply+1)
		r.Handle(1, func(m *weft.Message) {
			misuse = append(misuse, m.Reply(2, nil, long))
			// The replies are far longer than the requests, so they run out of credit first.
			if err := m.Reply(2, m.Header, long[:binary.LittleEndian.Uint32(m.Header)]); err != nil {
				replyErr = err
			}
			misuse = append(misuse, m.Reply(2, nil))
		})
		size := func(i int) int { return weft.MaxReply * i / (count - 1) }
		r.Handle(2, func(m *weft.Message) {
			intact = intact && bytes.Equal(m.Payload, long[:size(replyCount)])
			replyCount++
			misuse = append(misuse, m.Reply(2, nil))
		})
		for i := range count {
			requireNoError(r.next.Post(r.ctx, 1, binary.LittleEndian.AppendUint32(nil, uint32(size(i)))))
		}
		r.waitUntil(func() bool { return len(misuse) == 3*count })
		requireNoError(replyErr)
		require(intact, "a reply differs or is out of order")
		for _, err := range misuse {
			requireError(err, weft.ErrInvalid)
		}
	})
}

func TestHandleIntoDeliversToTheSuppliedBuffer(t *testing.T) {
	runOnTransports(t, []int{1, 2}, func(r rank) {
		buffer := make([]byte, 2<<20)
		var delivered []bool
		r.HandleInto(1, func(_ int, header []byte, _ int) []byte { return buffer[header[0]:] }, func(m *weft.Message) {
			delivered = append(delivered, bytes.Equal(m.Payload, randomBytes(2, len(m.Payload))) &&
				(len(m.Payload) == 0 || &m.Payload[0] == &buffer[m.Header[0]]))
		})
		for i, size := range messageSizes {
			requireNoError(r.next.Post(r.ctx, 1, []byte{byte(i)}, randomBytes(2, size)))
		}
		r.waitUntil(func() bool { return len(delivered) == len(messageSizes) })
		require(!slices.Contains(delivered, false), "delivered to the buffer: %v", delivered)

		r.HandleInto(2, func(int, []byte, int) []byte { return nil },
			func(m *weft.Message) { delivered = append(delivered, len(m.Payload) == 1<<17) })
		requireError(r.next.Post(r.ctx, 2, nil, make([]byte, 1<<20)), weft.ErrInvalid, "receive-buffer limit")
		requireNoError(r.next.Post(r.ctx, 2, nil, make([]byte, 1<<17)))
		r.waitUntil(func() bool { return len(delivered) > len(messageSizes) })
		require(delivered[len(messageSizes)], "the message with no supplied buffer differs")
	}, weft.WithBudget(1<<20))
}

func TestTryPostNeverWaits(t *testing.T) {
	for _, size := range []int{100, weft.MaxReply} {
		runOnTransports(t, []int{1, 2}, func(r rank) {
			payload, sent := randomBytes(3, size), 0
			tryPost := func() bool {
				accepted := requireValue(r.next.TryPost(1, nil, payload))
				if accepted {
					sent++
				}
				return accepted
			}
			// With no handler and no buffer space, the window fills and stays full.
			for rejections := 0; rejections < 1000 || sent == 0; rejections++ {
				for tryPost() {
					require(sent*size < 8<<20, "the peer accepts active messages without limit")
				}
				requireNoError(r.ctx.Err())
			}
			r.barrier()
			handled, total := 0, []int{sent + 50}
			r.Handle(1, func(m *weft.Message) {
				if bytes.Equal(m.Payload, payload) {
					handled++
				}
			})
			for sent < total[0] {
				tryPost()
				requireNoError(r.ctx.Err())
			}
			remote := []int{0}
			requireValue(weft.SendRecv(r.ctx, r.next, 0, total, r.previous, 0, remote))
			r.waitUntil(func() bool { return handled == remote[0] })
		}, weft.WithBudget(0))
	}
}

func TestFlushWaitsForHandlers(t *testing.T) {
	runOnPair(t, func(r rank) {
		requireNoError(r.next.Post(r.ctx, 1, nil))
		requireError(r.Flush(r.cancelAfter(20*time.Millisecond)), context.Canceled)
		r.sendSignal(r.next)
		requireNoError(r.Flush(r.ctx))
		r.sendSignal(r.next)
	}, func(r rank) {
		r.waitForSignal(r.next)
		handled := false
		r.Handle(1, func(*weft.Message) { handled = true })
		r.waitForSignal(r.next)
		require(handled, "Flush returned before the handler ran")
	})
}

func TestHandlersStartOperationsButCannotWait(t *testing.T) {
	runOnTransports(t, []int{1, 2}, func(r rank) {
		var send weft.Request
		var waitErr error
		long := randomBytes(4, 1<<20)
		r.Handle(1, func(m *weft.Message) {
			send = weft.StartSend(r.Peer(m.From), 1, long)
			_, waitErr = weft.Recv[byte](r.ctx, r.Any(), 99, nil)
		})
		requireNoError(r.next.Post(r.ctx, 1, nil))
		got, _, err := weft.RecvAppend[byte](r.ctx, r.next, 1, nil)
		require(err == nil && bytes.Equal(got, long), "got %d bytes, %v", len(got), err)
		r.waitUntil(func() bool { return waitErr != nil })
		requireError(waitErr, weft.ErrInvalid, "handler")
		requireValue(send.Wait(r.ctx))
	})
}

func TestPanicInAwaitDoesNotHang(t *testing.T) {
	runOnTransports(t, []int{1}, func(r rank) {
		func() {
			defer func() { require(recover() == "boom", "the panic did not propagate") }()
			r.waitUntil(func() bool { panic("boom") })
		}()
		requireError(r.Barrier(r.ctx), weft.ErrClosed, "panicked")
	})
}

func TestPayloadOutlivesAnEarlyRelease(t *testing.T) {
	const size = 20 << 10
	runRanks(t, 1, func(r rank) {
		var got []byte
		r.Handle(1, func(m *weft.Message) {
			m.Retain().Release()
			_, _ = r.next.TryPost(2, nil, randomBytes(2, size)) // this takes a buffer of the same size
			got = bytes.Clone(m.Payload)
		})
		r.Handle(2, func(*weft.Message) {})
		requireNoError(r.next.Post(r.ctx, 1, nil, randomBytes(1, size)))
		requireNoError(r.Await(r.ctx, func() bool { return got != nil }))
		require(bytes.Equal(got, randomBytes(1, size)), "the payload changed while its handler ran")
	})
}

func TestWaitDeepInAHandlerFails(t *testing.T) {
	runRanks(t, 1, func(r rank) {
		var descend func(depth int) error
		descend = func(depth int) error {
			if depth > 0 {
				return descend(depth - 1)
			}
			return dropValue(weft.Recv[byte](r.cancelAfter(5*time.Second), r.next, 0, nil))
		}
		var err error
		r.Handle(1, func(*weft.Message) { err = descend(500) })
		requireNoError(r.next.Post(r.ctx, 1, nil))
		requireNoError(r.Await(r.ctx, func() bool { return err != nil }))
		requireError(err, weft.ErrInvalid, "handler")
	})
}

// A caller may start a send while it holds a lock that its handlers take.
func TestStartingASendRunsNoHandler(t *testing.T) {
	const count = 200
	runOnTransports(t, []int{2}, func(r rank) {
		handled, insideStart := 0, 0
		r.Handle(1, func(*weft.Message) {
			handled++
			if bytes.Contains(debug.Stack(), []byte(".StartSend")) {
				insideStart++
			}
		})
		r.barrier()
		long := make([]byte, 100<<10)
		var sends []weft.Request
		for range count {
			requireNoError(r.next.Post(r.ctx, 1, nil))
			sends = append(sends, weft.StartSend(r.next, 0, long))
		}
		for range count {
			_, err := weft.Recv(r.ctx, r.previous, 0, make([]byte, len(long)))
			requireNoError(err)
		}
		requireNoError(weft.WaitAll(r.ctx, sends...))
		r.waitUntil(func() bool { return handled == count })
		require(insideStart == 0, "%d handlers ran inside StartSend", insideStart)
	})
}

func TestExpiredMessageNeverBecomesAnother(t *testing.T) {
	const messageCount = 300
	runOnTransports(t, []int{3}, func(r rank) {
		array := requireValue(weft.NewArray[byte](r.ctx, r.Team, 1))
		var expired []*weft.Message
		var senders []int
		var wrongCount, replyCount atomic.Int64
		r.Handle(2, func(*weft.Message) { replyCount.Add(1) })
		r.Handle(1, func(m *weft.Message) {
			for i, old := range expired {
				retained := old.Retain()
				if old.From != senders[i] || len(old.Header)+len(old.Payload)+len(retained.Payload) > 0 ||
					!errors.Is(old.Reply(2, nil), weft.ErrInvalid) ||
					!errors.Is(array.At(m.From).Reply(old, 2, nil, 0, []byte{1}), weft.ErrInvalid) {
					wrongCount.Add(1)
				}
			}
			expired, senders = append(expired, m), append(senders, m.From)
		})
		for range messageCount / 2 * min(r.Rank(), 1) {
			requireNoError(r.Peer(0).Post(r.ctx, 1, []byte("header"), []byte("payload")))
		}
		requireNoError(r.Flush(r.ctx))
		r.barrier()
		require(wrongCount.Load() == 0 && replyCount.Load() == 0 && array.Local()[0] == 0,
			"%d wrong uses and %d replies", wrongCount.Load(), replyCount.Load())
	})
}

func TestDoubleReleaseDoesNotAffectOtherMessages(t *testing.T) {
	runOnTransports(t, []int{1}, func(r rank) {
		retained := make(chan *weft.Message, 1)
		r.Handle(1, func(m *weft.Message) { retained <- m.Retain() })
		receive := func(text string) *weft.Message {
			requireNoError(r.next.Post(r.ctx, 1, []byte(text), []byte(text)))
			return <-retained
		}
		first := receive("first")
		first.Release()
		second := receive("other")
		first.Release()
		receive("third")
		require(first.Payload == nil && string(second.Header)+string(second.Payload) == "otherother",
			"got %+v and %+v", first, second)
	})
}

func TestCallsThatDoNotWaitRunNoHandler(t *testing.T) {
	const messageCount = 200
	long := make([]byte, 1<<17)
	runOnPair(t, func(r rank) {
		var mutex sync.Mutex
		handledCount := 0
		r.Handle(1, func(*weft.Message) {
			mutex.Lock()
			defer mutex.Unlock()
			handledCount++
		})
		unmatched, counter := weft.StartRecv[byte](r.next, 5, nil), r.Endpoint().NewCounter()
		calls := []func(){
			func() { requireValue(r.next.TryPost(2, nil, long[:weft.MaxReply])) },
			func() { _, _, err := weft.TryProbe[byte](r.Any(), 5); requireNoError(err) },
			func() { _, _, err := unmatched.Test(); requireNoError(err) },
			func() { counter.Read() },
			func() { counter.Track(r.next.StartPost(2, nil, long)) },
		}
		for i, call := range calls {
			r.sendSignal(r.next)
			// Only this call polls, so it also shows that handlers run meanwhile.
			for done, callCount := false, 0; !done; callCount++ {
				mutex.Lock()
				if i < len(calls)-1 || callCount < 100 {
					call()
				}
				done = handledCount == (i+1)*messageCount
				mutex.Unlock()
				requireNoError(r.ctx.Err())
			}
		}
		unmatched.Cancel()
		requireNoError(counter.Wait(r.ctx, 1))
		r.sendSignal(r.next)
	}, func(r rank) {
		r.Handle(2, func(*weft.Message) {})
		for range 5 {
			r.waitForSignal(r.next)
			for range messageCount {
				requireNoError(r.next.Post(r.ctx, 1, nil))
			}
		}
		r.waitForSignal(r.next)
	})
}

func TestEveryWaitInAHandlerIsInvalid(t *testing.T) {
	runOnTransports(t, []int{2}, func(r rank) {
		second := requireValue(r.NewEndpoint(r.ctx))
		// A barrier that fails revokes its team's collectives, and a later one would end without waiting.
		duplicate := requireValue(second.Duplicate(r.ctx))
		listener := requireValue(r.Endpoint().Listen("127.0.0.1:0"))
		if r.Rank() == 0 {
			calls := map[string]func() error{
				"Join":           func() error { return dropValue(r.Group(0, 1).Join(r.ctx)) },
				"Accept":         func() error { return dropValue(listener.Accept(r.ctx)) },
				"Dial":           func() error { return dropValue(second.Endpoint().Dial(r.ctx, listener.Addr().String())) },
				"Recv":           func() error { return dropValue(weft.Recv[byte](r.ctx, second.Peer(1), 1, nil)) },
				"Await":          func() error { return second.Await(r.ctx, alwaysFalse) },
				"Barrier":        func() error { return second.Barrier(r.ctx) },
				"StartBarrier":   func() error { return dropValue(duplicate.StartBarrier().Wait(r.ctx)) },
				"Counter":        func() error { return second.Endpoint().NewCounter().Wait(r.ctx, 1) },
				"Endpoint.Close": func() error { return second.Endpoint().Close(r.ctx) },
			}
			for _, name := range []string{"Join", "Accept", "Dial", "Recv", "Await", "Counter", "Endpoint.Close", "Barrier",
				"StartBarrier"} {
				result := make(chan error, 1)
				r.Handle(1, func(*weft.Message) { result <- calls[name]() })
				requireNoError(r.Peer(0).Post(r.ctx, 1, nil))
				err := <-result
				require(errors.Is(err, weft.ErrInvalid), "%s returned %v", name, err)
			}
		}
		r.barrier()
		requireNoError(second.Endpoint().Close(r.ctx))
	}, serviceSecret)
}

func TestMissingHandlerFailsOnlyItsOwnMessages(t *testing.T) {
	t.Parallel()
	runOnPair(t, func(r rank) {
		for _, size := range []int{0, 16 << 10} {
			requireNoError(r.next.Post(r.ctx, 0xffff, nil, make([]byte, size)))
			var err error
			sentCount := 0
			for ; err == nil; sentCount++ {
				time.Sleep(time.Millisecond)
				err = r.next.Post(r.ctx, 1, nil)
			}
			requireError(err, weft.ErrStalled, "no handler for id 65535")
			requireNoError(r.next.Post(r.ctx, 1, nil))
			requireNoError(r.Flush(r.ctx))
			requireNoError(weft.Send(r.ctx, r.next, 1, []int{sentCount}))
			r.waitForSignal(r.next)
		}
		requireError(r.next.Post(r.ctx, 9, nil, make([]byte, 8<<20)), weft.ErrStalled, "no handler for id 9")
		r.sendSignal(r.next)
	}, func(r rank) {
		var handledCount atomic.Int64
		r.Handle(1, func(*weft.Message) { handledCount.Add(1) })
		for range 2 {
			sentCount := []int64{0}
			requireValue(weft.Recv(r.ctx, r.next, 1, sentCount))
			got := handledCount.Swap(0)
			require(got == sentCount[0], "%d of %d messages were handled", got, sentCount[0])
			r.sendSignal(r.next)
		}
		r.waitForSignal(r.next)
	}, shortStallOptions...)
}

func TestUnhandledMessageThatBlocksNothingSurvivesTheStallTimeout(t *testing.T) {
	t.Parallel()
	runOnPair(t, func(r rank) {
		requireNoError(r.next.Post(r.ctx, 1, nil))
		r.waitForSignal(r.next)
	}, func(r rank) {
		time.Sleep(200 * time.Millisecond)
		handled := false
		r.Handle(1, func(*weft.Message) { handled = true })
		requireNoError(r.Await(r.ctx, func() bool { return handled }))
		r.sendSignal(r.next)
	}, weft.WithStallLimit(20*time.Millisecond))
}

func alwaysFalse() bool { return false }

func TestWaitingForRanksThatHaveClosedFails(t *testing.T) {
	t.Parallel()
	runOnTransports(t, []int{2, 5}, func(r rank) {
		a := requireValue(weft.NewArray[int](r.ctx, r.Team, 1))
		if r.Rank() != 1 {
			return
		}
		for _, err := range []error{r.Await(r.ctx, alwaysFalse),
			dropValue(weft.Watch(r.ctx, a.At(1), 0, func(int) bool { return false }))} {
			requireError(err, weft.ErrStalled)
			requireError(err, weft.ErrClosed, "every other rank")
		}
	}, shortStallOptions...)
}

func TestAwaitContinuesAfterRanksCloseWhileHandlersRun(t *testing.T) {
	const messages = 30
	runOnPair(t, func(r rank) {
		handled := 0
		r.Handle(2, func(*weft.Message) { handled++ })
		requireError(dropValue(weft.Recv[byte](r.ctx, r.next, 1, nil)), weft.ErrClosed)
		go func() {
			for i := range messages {
				time.Sleep(time.Millisecond)
				_ = r.Peer(i%2).Post(r.ctx, weft.HandlerID(2-i%2), nil) // Await reports a failure
			}
		}()
		requireNoError(r.Await(r.ctx, func() bool { return handled == messages }))
	}, func(r rank) {
		r.Handle(1, func(m *weft.Message) { _ = m.Reply(2, nil) })
	})
}

func TestAwaitWaitsForTheSlowReplyOfAClosedRank(t *testing.T) {
	t.Parallel()
	runOnPair(t, func(r rank) {
		replied := false
		r.Handle(2, func(*weft.Message) { replied = true })
		requireError(dropValue(weft.Recv[byte](r.ctx, r.next, 1, nil)), weft.ErrClosed)
		requireNoError(r.next.Post(r.ctx, 1, nil))
		requireNoError(r.Await(r.ctx, func() bool { return replied }))
	}, func(r rank) {
		r.Handle(1, func(m *weft.Message) {
			time.Sleep(250 * time.Millisecond)
			_ = m.Reply(2, nil)
		})
	}, shortStallOptions...)
}

func TestAwaitNamesAMissingHandler(t *testing.T) {
	t.Parallel()
	runOnTransports(t, []int{1, 2}, func(r rank) {
		if r.Rank() == r.Size()-1 {
			requireNoError(r.Peer(0).Post(r.ctx, 77, nil))
		}
		if r.Rank() == 0 {
			requireError(r.Await(r.ctx, alwaysFalse), weft.ErrStalled, "id 77")
			r.Handle(77, func(*weft.Message) {})
		}
		r.barrier()
	}, shortStallOptions...)
}

// The waiters get spurious wakeups for so long that they are throttled, and no longer check after each handler.
func TestThrottledAwaitsSeeAChangeDuringTraffic(t *testing.T) {
	const waiters = 20
	runOnPair(t, func(r rank) {
		replies, flag := 0, false
		r.Handle(2, func(m *weft.Message) { replies, flag = replies+1, flag || len(m.Header) > 0 })
		roundTrip := func(header ...byte) {
			var before int
			requireNoError(r.Await(r.ctx, func() bool { before = replies; return true }))
			requireNoError(r.next.Post(r.ctx, 1, header))
			requireNoError(r.Await(r.ctx, func() bool { return replies > before }))
		}
		for _, trafficContinues := range []bool{true, false} {
			seen := make(chan error, waiters)
			requireNoError(r.Await(r.ctx, func() bool { flag = false; return true }))
			for range waiters {
				go func() { seen <- r.Await(r.ctx, func() bool { return flag }) }()
			}
			for start := time.Now(); time.Since(start) < 30*time.Millisecond; {
				roundTrip()
			}
			for roundTrip(1); trafficContinues && len(seen) < waiters; {
				roundTrip()
			}
			for range waiters {
				requireNoError(<-seen)
			}
		}
		r.barrier()
	}, func(r rank) {
		r.Handle(1, func(m *weft.Message) { _ = m.Reply(2, m.Header) }) // Await reports a failure
		r.barrier()
	})
}

func TestRetainedMessageDoesNotKeepOthersAlive(t *testing.T) {
	const messageCount, payloadSize = 400, 256 << 10
	runOnTransports(t, []int{1}, func(r rank) {
		var retained []*weft.Message
		r.Handle(1, func(m *weft.Message) { retained = append(retained, m.Retain()) })
		before, payload := readLiveHeap(), make([]byte, payloadSize)
		for range messageCount {
			requireNoError(r.Peer(0).Post(r.ctx, 1, nil, payload))
		}
		requireNoError(r.Flush(r.ctx))
		last := retained[messageCount/2]
		clear(retained)
		after := readLiveHeap()
		require(after < before+16*payloadSize, "one retained message keeps %d bytes alive", after-before)
		last.Release()
	})
}

func TestUserConstructedMessageCanBeRetained(t *testing.T) {
	m := &weft.Message{From: 2, Header: []byte("head"), Payload: []byte("body")}
	retained := m.Retain()
	clear(m.Header)
	clear(m.Payload)
	if retained.From != 2 || !bytes.Equal(retained.Header, []byte("head")) || !bytes.Equal(retained.Payload, []byte("body")) {
		t.Errorf("Retain returned %d, %q and %q", retained.From, retained.Header, retained.Payload)
	}
	retained.Release()
}

func TestAwaitChannel(t *testing.T) {
	const request, response, roundCount = 1, 2, 300
	runOnTransports(t, []int{3}, func(r rank) {
		// Each goroutine has a channel, and its index in the header.
		channels := []chan byte{make(chan byte, 1), make(chan byte, 1), make(chan byte, 1)}
		r.Handle(request, func(m *weft.Message) { _ = m.Reply(response, m.Header) })
		r.Handle(response, func(m *weft.Message) { channels[m.Header[0]] <- m.Header[1] })
		for goroutineCount := 1; goroutineCount <= len(channels); goroutineCount += 2 {
			var callers errgroup.Group
			for index := range goroutineCount {
				callers.Go(func() error {
					return catchFailure(func() {
						for round := range roundCount {
							requireNoError(r.next.Post(r.ctx, request, []byte{byte(index), byte(round)}))
							received := requireValue(r.Endpoint().AwaitChannel(r.ctx, channels[index]))
							require(received == byte(round), "got %d in round %d", received, round)
						}
					})
				})
			}
			requireNoError(callers.Wait())
		}
		ctx, cancel := context.WithTimeout(r.ctx, 5*time.Millisecond)
		defer cancel()
		requireError(dropValue(r.Endpoint().AwaitChannel(ctx, channels[0])), context.DeadlineExceeded)
		requireNoError(r.Barrier(r.ctx))
	})
}
