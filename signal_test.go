package weft_test

import (
	"context"
	"slices"
	"testing"
	"time"

	"github.com/weft/weft"
)

func TestDataIsVisibleBeforeItsSignal(t *testing.T) {
	runOnSegmentKinds(t, []int{1, 2}, 1<<15, func(r rank, local []uint64, own, next weft.Remote[uint64]) {
		for round := uint64(1); round <= 60; round++ {
			n := []int{0, 1, 5000, 1<<15 - 1}[round%4]
			r.barrier()
			if round%10 == uint64(r.Rank()) {
				time.Sleep(3 * time.Millisecond) // the other rank sleeps
			}
			requireNoError(next.PutSignal(r.ctx, 1, slices.Repeat([]uint64{round}, n),
				weft.Signal{Words: next, Op: weft.Sum, Operand: 1}))
			require(requireValue(weft.Watch(r.ctx, own, 0, func(v uint64) bool { return v >= round })) == round,
				"the count is ahead")
			require(n == 0 || local[1] == round && local[n] == round, "round %d came late", round)
		}
		requireError(dropValue(weft.Watch(r.cancelAfter(time.Millisecond), own, 0, func(uint64) bool { return false })),
			context.Canceled)
		requireError(next.PutSignal(r.ctx, 0, nil, weft.Signal{}), weft.ErrInvalid)
	})
}

func TestWatchFailsWhenItsKeyIsRevoked(t *testing.T) {
	runRanks(t, 1, func(r rank) {
		for _, revoke := range []bool{false, true} {
			s := requireValue(weft.NewSegment(8))
			key := requireValue(r.Endpoint().Bind(s, weft.ReadWrite|weft.Revocable))
			watching, result := make(chan struct{}, 1), make(chan error)
			go func() {
				result <- dropValue(weft.Watch(r.cancelAfter(5*time.Second), weft.RemoteAt[int](r.next, key, 0), 0, func(int) bool {
					select {
					case watching <- struct{}{}:
					default:
					}
					return false
				}))
			}()
			<-watching
			if revoke {
				requireNoError(r.Endpoint().Revoke(key))
			} else {
				requireNoError(s.Close())
			}
			requireError(<-result, weft.ErrInvalid, "revoked")
			requireNoError(s.Close())
		}
	})
}
