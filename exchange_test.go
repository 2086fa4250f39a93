package weft_test

import (
	"context"
	"errors"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"
	"weak"

	"github.com/weft/weft"
)

// exchangeLengths are short enough for one frame, and long enough for a single copy.
var exchangeLengths = []int{5, 1 << 16}

// newRingExchange returns an exchange that sends src, which is registered memory, to the next rank.
func (r rank) newRingExchange(length int) (exchange *weft.Exchange, dst, src []int64) {
	dst, src = make([]int64, length), requireValue(weft.Make[int64](r.Endpoint(), length))
	parts := []weft.Part{weft.SendPart(r.next, src, weft.Layout{}), weft.RecvPart(r.previous, dst, weft.Layout{})}
	return requireValue(weft.NewExchange(r.ctx, r.Team, parts...)), dst, src
}

func runStep(ctx context.Context, exchange *weft.Exchange) error {
	exchange.Start()
	return exchange.Wait(ctx)
}

func runStepsUntilError(ctx context.Context, exchange *weft.Exchange) (err error) {
	for err == nil {
		err = runStep(ctx, exchange)
	}
	return err
}

func TestNewExchangeNamesTheCauseOnEveryRank(t *testing.T) {
	runOnTransports(t, []int{3}, func(r rank) {
		cells, narrow, all := []int64{1, 2, 3, 4, 5, 6, 7, 8}, make([]int32, 4), weft.Layout{}
		other := requireValue(r.Duplicate(r.ctx))
		zero, one, span := r.Peer(0), r.Peer(1), func(index, n int) weft.Layout { return weft.Vector(weft.Span{Index: index, Len: n}) }
		send, receive := weft.SendPart[int64], weft.RecvPart[int64]
		// Rank 0 sends two elements to rank 1, which has these parts.
		for _, c := range []struct {
			parts    []weft.Part
			expected error
			cause    string
		}{
			{[]weft.Part{receive(zero, cells, span(7, 2))}, weft.ErrInvalid, "parts[0]: index 8 of the layout is out of range for 8"},
			{[]weft.Part{receive(r.Peer(weft.NullRank), cells, span(-1, 2))}, weft.ErrInvalid, "index -1 of the layout"},
			{[]weft.Part{receive(zero, cells, weft.Indexed(1, 3, 3))}, weft.ErrInvalid, "overlaps itself: it selects element 3 twice"},
			{[]weft.Part{receive(zero, cells, span(0, 2)), receive(one, cells[1:], span(0, 2))}, weft.ErrInvalid,
				"the receive parts[0] overlaps parts[1], at element 1"},
			{[]weft.Part{send(one, cells, all), send(one, cells, span(1, 1)), receive(zero, cells, span(4, 2))}, weft.ErrInvalid,
				"the receive parts[2] overlaps parts[0], at element 4"},
			{[]weft.Part{send(one, cells, weft.Strided(0, weft.Dim{Count: 1 << 61}))}, weft.ErrInvalid, "overflows int"},
			{[]weft.Part{{}}, weft.ErrInvalid, "the Part is zero"},
			{[]weft.Part{receive(r.Any(), cells, all)}, weft.ErrInvalid, "cannot be Any"},
			{[]weft.Part{receive(r.Peer(3), cells, all)}, weft.ErrInvalid, "rank 3 is out of range"},
			{[]weft.Part{receive(other.Peer(0), cells, all)}, weft.ErrInvalid, "another team"},
			{[]weft.Part{weft.RecvPart(zero, []string{"a"}, all)}, weft.ErrInvalid, "contains pointers"},
			{nil, weft.ErrMismatch, "rank 0 has 1 sends to rank 1, which has 0 receives"},
			{[]weft.Part{receive(zero, cells, span(0, 3))}, weft.ErrMismatch, "sends 2 int64, but parts[0] of rank 1 receives 3 int64"},
			{[]weft.Part{weft.RecvPart(zero, narrow, all)}, weft.ErrMismatch, "sends 2 int64, but parts[0] of rank 1 receives 4 int32"},
			{[]weft.Part{receive(zero, cells, span(0, 2)), receive(r.Peer(2), cells, span(2, 2))}, weft.ErrMismatch,
				"rank 2 has 0 sends to rank 1, which has 1 receives"},
			{[]weft.Part{receive(zero, cells, span(0, 2)), send(one, cells, span(2, 2))}, weft.ErrMismatch,
				"rank 1 has 1 sends to rank 1, which has 0 receives"},
		} {
			parts := [][]weft.Part{{send(one, []int64{-1, -2}, all)}, c.parts, nil}[r.Rank()]
			if r.Rank() != 1 {
				c.expected = weft.ErrMismatch
			}
			requireError(dropValue(weft.NewExchange(r.ctx, r.Team, parts...)), c.expected, "NewExchange", c.cause)
			require(slices.Equal(cells, []int64{1, 2, 3, 4, 5, 6, 7, 8}) && slices.Max(narrow) == 0, "a slice was written")
		}
		// The team still works, and bytes match any type.
		bytes := make([]byte, 16)
		parts := [][]weft.Part{{send(one, []int64{-1, -1}, all)}, {weft.RecvPart(zero, bytes, all)}, nil}[r.Rank()]
		requireNoError(runStep(r.ctx, requireValue(weft.NewExchange(r.ctx, r.Team, parts...))))
		require(r.Rank() != 1 || slices.Min(bytes) == 0xff, "received %v", bytes)
	})
}

func TestExchangeCallsOutOfOrderAreErrors(t *testing.T) {
	runOnTransports(t, []int{1}, func(r rank) {
		for cause, misuse := range map[string]func(x *weft.Exchange){
			"Wait was called with no Start": func(*weft.Exchange) {},
			"Start was called twice":        func(x *weft.Exchange) { x.Start(); x.Start() },
			"Ready(0) was called after":     func(x *weft.Exchange) { x.Start(); x.Ready(0) },
			"Ready(0) was called twice":     func(x *weft.Exchange) { x.Ready(0); x.Ready(0); x.Start() },
			"Ready(1) does not name a send": func(x *weft.Exchange) { x.Ready(1); x.Start() },
			"Ready(2) does not name a send": func(x *weft.Exchange) { x.Ready(2); x.Start() },
		} {
			exchange, _, _ := r.newRingExchange(1)
			misuse(exchange)
			requireError(exchange.Wait(r.ctx), weft.ErrInvalid, cause)
			requireError(runStep(r.ctx, exchange), weft.ErrInvalid, cause)
			requireNoError(exchange.Close())
		}
	})
}

func TestExchangeStepCompletesWhileTheNeighborComputes(t *testing.T) {
	runOnTransports(t, []int{2}, func(r rank) {
		for _, length := range exchangeLengths {
			exchange, dst, src := r.newRingExchange(length)
			for step := range int64(4) {
				isLate := int(step)%2 == r.Rank()
				src[0], src[length-1] = step+1, step+1
				if isLate {
					time.Sleep(3 * time.Millisecond) // the other rank goes to sleep in Wait
				}
				exchange.Start()
				if isLate {
					r.waitForSignal(r.next)
				}
				requireNoError(exchange.Wait(r.ctx))
				clear(src)
				if !isLate {
					r.sendSignal(r.next)
				}
				require(dst[0] == step+1 && dst[length-1] == step+1, "step %d received %d and %d", step, dst[0], dst[length-1])
			}
		}
		// On shared memory the rank that waits first reads the other's long part, and packs its own.
		if traffic := r.next.Stats(); traffic.Transport == "shm" {
			short, long := uint64(8*exchangeLengths[0]), uint64(8*exchangeLengths[1])
			require(traffic.Mapped.ReadBytes == 2*long && traffic.Mapped.WrittenBytes == 4*short+2*long, "counted %+v", traffic.Mapped)
		}
	})
}

// The number of copies may change from step to step, with the timing of earlier steps.
func TestExchangeOfRegisteredRowsIsRightInEveryStep(t *testing.T) {
	runOnTransports(t, []int{2}, func(r rank) {
		const rowCount, rowLength, pitch, stepCount = 2048, 17, 19, 24
		src, dst := requireValue(weft.Make[int64](r.Endpoint(), rowCount*pitch)), make([]int64, rowCount*rowLength)
		rows := weft.Strided(1, weft.Dim{Count: rowCount, Stride: pitch}, weft.Dim{Count: rowLength, Stride: 1})
		exchange := requireValue(weft.NewExchange(r.ctx, r.Team, weft.SendPart(r.next, src, rows), weft.RecvPart(r.next, dst, weft.Layout{})))
		for step := range stepCount {
			for row := range rowCount {
				src[row*pitch+1], src[row*pitch+rowLength] = int64(step+row), int64(step-row)
			}
			requireNoError(runStep(r.ctx, exchange))
			for row := range rowCount {
				if first, last := dst[row*rowLength], dst[(row+1)*rowLength-1]; first != int64(step+row) || last != int64(step-row) {
					require(false, "step %d: row %d starts with %d and ends with %d", step, row, first, last)
				}
			}
		}
	})
}

// A rank that only sends must not overwrite what its neighbor has yet to receive, nor lose it by closing.
func TestExchangeInOneDirectionLosesNoStep(t *testing.T) {
	runOnTransports(t, []int{2}, func(r rank) {
		for steps := int64(200); steps < 202; steps++ {
			value := make([]int64, 1)
			part := []weft.Part{weft.SendPart(r.next, value, weft.Layout{}), weft.RecvPart(r.next, value, weft.Layout{})}[r.Rank()]
			exchange := requireValue(weft.NewExchange(r.ctx, r.Team, part))
			for step := range steps {
				value[0] = step * int64(1-r.Rank())
				exchange.Start()
				if r.Rank() == 1 && step == steps-1 {
					r.waitForSignal(r.next)
				}
				requireNoError(exchange.Wait(r.ctx))
				require(value[0] == step, "step %d received %d", step, value[0])
			}
			requireNoError(exchange.Close())
			if r.Rank() == 0 {
				r.sendSignal(r.next)
			}
		}
	})
}

func TestExchangeOutlivesTheRegistrationOfItsSource(t *testing.T) {
	runOnTransports(t, []int{2}, func(r rank) {
		const length, closingStep = 1 << 16, 2
		for _, phase := range []string{"Free before Start", "Close before Start", "Close after Ready", "Close after Start", "Close during Wait"} {
			array, dst := requireValue(weft.NewArray[int64](r.ctx, r.Team, length)), make([]int64, length)
			src, closeSource := array.Local(), func() { requireNoError(array.Close(r.ctx)) }
			if phase == "Free before Start" {
				src = requireValue(weft.Make[int64](r.Endpoint(), length))
				closeSource = func() { requireNoError(weft.Free(r.Endpoint(), src)) }
			}
			parts := []weft.Part{weft.SendPart(r.next, src, weft.Layout{}), weft.RecvPart(r.next, dst, weft.Layout{})}
			exchange := requireValue(weft.NewExchange(r.ctx, r.Team, parts...))
			for step := int64(1); step <= closingStep+2; step++ {
				closeIn := func(suffix string) {
					if step == closingStep && strings.HasSuffix(phase, suffix) {
						closeSource()
					}
				}
				closeIn("before Start")
				for i := range src {
					src[i] = step
				}
				exchange.Ready(0)
				closeIn("after Ready")
				exchange.Start()
				closeIn("after Start")
				var closer sync.WaitGroup
				closer.Go(func() { closeIn("during Wait") })
				// The Wait of rank 0 must not need that of rank 1.
				if r.Rank() == 1 {
					r.waitForSignal(r.next)
				}
				requireNoError(exchange.Wait(r.ctx))
				if r.Rank() == 0 {
					r.sendSignal(r.next)
				}
				closer.Wait()
				require(slices.Min(dst) == step && slices.Max(dst) == step, "%s: step %d received values from %d to %d",
					phase, step, slices.Min(dst), slices.Max(dst))
			}
			requireNoError(exchange.Close())
		}
	})
}

func TestCanceledExchangeFailsOnEveryRank(t *testing.T) {
	runOnTransports(t, []int{5}, func(r rank) {
		for _, length := range exchangeLengths {
			exchange, dst, src := r.newRingExchange(length)
			src[0] = 7
			requireNoError(runStep(r.ctx, exchange))
			switch r.Rank() {
			case 0:
				requireError(runStep(r.cancelAfter(2*time.Millisecond), exchange), context.Canceled)
				src[0] = -1
				r.sendSignal(r.next)
				requireError(runStep(r.ctx, exchange), context.Canceled)
			case 1:
				r.waitForSignal(r.previous)
				fallthrough
			default:
				err := runStepsUntilError(r.ctx, exchange)
				requirePeerError(err, 0)
				requireError(err, weft.ErrAborted)
				require(dst[0] == 7, "received %d, which was written after the sender's Wait had returned", dst[0])
			}
			// The sends to a canceled exchange are no failure of the team.
			r.barrier()
			requireNoError(r.Flush(r.ctx))
		}
	})
}

func TestTeamDoesNotRetainAFailedExchange(t *testing.T) {
	runRanks(t, 1, func(r rank) {
		exchange, _, _ := r.newRingExchange(1)
		requireError(exchange.Wait(r.ctx), weft.ErrInvalid)
		reference := weak.Make(exchange)
		runtime.GC()
		require(reference.Value() == nil, "the exchange is still reachable")
	})
}

func TestExchangeNamesAFailedRankOnEveryRank(t *testing.T) {
	runOnTransports(t, []int{5}, func(r rank) {
		exchange, _, _ := r.newRingExchange(exchangeLengths[1])
		requireNoError(runStep(r.ctx, exchange))
		r.barrier()
		if r.Rank() == 2 {
			exchange.Start()
			r.crash()
			return
		}
		requirePeerError(runStepsUntilError(r.ctx, exchange), 2)
	})
}

func TestShrinkInterruptsAnExchange(t *testing.T) {
	runOnTransports(t, []int{3}, func(r rank) {
		value, all := make([]byte, 1), weft.Layout{}
		parts := [][]weft.Part{{weft.SendPart(r.Peer(1), value, all)}, {weft.RecvPart(r.Peer(0), value, all)}, nil}
		exchange := requireValue(weft.NewExchange(r.ctx, r.Team, parts[r.Rank()]...))
		switch r.Rank() {
		case 2:
			r.waitForSignal(r.next)
			r.waitForSignal(r.previous)
			r.crash()
			return
		case 1:
			r.sendSignal(r.Peer(2))
			requirePeerError(runStep(r.ctx, exchange), 2)
		case 0:
			r.sendSignal(r.Peer(2))
			<-r.Done()
		}
		require(requireValue(r.Shrink(r.ctx)).Size() == 2, "the new team does not have the two survivors")
	})
}

func TestClosingEndsAWaitInAnExchange(t *testing.T) {
	runOnTransports(t, []int{2}, func(r rank) {
		exchange, _, _ := r.newRingExchange(1)
		if r.Rank() == 0 {
			time.AfterFunc(3*time.Millisecond, func() { _ = exchange.Close() })
			requireError(runStep(r.ctx, exchange), weft.ErrClosed, "the exchange is closed")
			requireNoError(exchange.Close())
		}
		r.barrier()

		inner := r.on(requireValue(r.Duplicate(r.ctx)))
		for _, c := range []struct {
			rank
			close func(context.Context) error
		}{{inner, inner.Close}, {r, r.Endpoint().Close}} {
			exchange, _, _ := c.newRingExchange(1)
			if r.Rank() == 0 {
				err := runStep(r.ctx, exchange)
				requirePeerError(err, 1)
				requireError(err, weft.ErrClosed)
			} else {
				time.Sleep(3 * time.Millisecond)
			}
			requireNoError(c.close(r.ctx))
			require(errors.Is(runStep(r.ctx, exchange), weft.ErrClosed), "a closed exchange runs a step")
		}
	})
}
