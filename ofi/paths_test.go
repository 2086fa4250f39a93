//go:build libfabric

package ofi

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/weft/weft"
)

const longSize = 4 << 20

// transferUntil repeats long messages, puts and gets from rank 0 to rank 1 until done, which rank 0 calls, returns true.
func transferUntil(ctx context.Context, world *weft.Team, remote weft.Remote[byte], done func() bool) error {
	for round, isDone := 0, []bool{false}; !isDone[0]; round++ {
		err := sendAndVerify(ctx, world, longSize, byte(round))
		if world.Rank() == 0 {
			err = errors.Join(err, putAndGet(ctx, remote, newRandomBytes(longSize, byte(round))))
			isDone[0] = done()
		}
		if err = errors.Join(err, weft.Broadcast(ctx, world, isDone, 0)); err != nil {
			return fmt.Errorf("round %d: %w", round, err)
		}
	}
	return nil
}

// newTrafficCondition returns a function that reports whether each of the first nicCount NICs has since carried a long transfer.
func (m mock) newTrafficCondition(nicCount int) func() bool {
	var before []int64
	for i := range nicCount {
		before = append(before, m.getNICBytes(i))
	}
	return func() bool {
		for i, count := range before {
			if m.getNICBytes(i)-count < 2*longSize {
				return false
			}
		}
		return true
	}
}

func TestMockLongTransfersUseEveryNIC(t *testing.T) {
	const nicCount = 4
	m := newMock(t, strictest, settings{"nic_count": nicCount})
	m.run(t, func(ctx context.Context, world *weft.Team) error {
		_, remote := publishSegment(ctx, world, longSize)
		return transferUntil(ctx, world, remote, m.newTrafficCondition(nicCount))
	})
	if m.get("reads") == 0 || m.get("writes") != 0 {
		t.Errorf("there were %d reads and %d writes, expected gets by RMA and puts by messages", m.get("reads"), m.get("writes"))
	}
}

// Each NIC in turn goes down in mid-transfer, and is used again when it returns.
func TestMockTransfersSurviveTheLossOfEitherNIC(t *testing.T) {
	const nicCount = 2
	m := newMock(t, profiles["cxi"], settings{"nic_count": nicCount})
	m.run(t, func(ctx context.Context, world *weft.Team) error {
		_, remote := publishSegment(ctx, world, longSize)
		err := transferUntil(ctx, world, remote, m.newTrafficCondition(nicCount))
		for failed := 0; failed < nicCount && err == nil; failed++ {
			if world.Rank() == 0 {
				time.AfterFunc(rand.N(10*time.Millisecond), func() { m.set("down_nics", 1<<failed) })
			}
			roundsWhileDown := 0
			err = transferUntil(ctx, world, remote, func() bool {
				roundsWhileDown += int(min(m.get("down_nics"), 1))
				return roundsWhileDown > 1
			})
			if world.Rank() == 0 {
				m.set("down_nics", 0)
			}
			err = errors.Join(err, transferUntil(ctx, world, remote, m.newTrafficCondition(nicCount)))
		}
		return err
	})
}
