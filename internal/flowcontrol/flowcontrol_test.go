package flowcontrol

import (
	"testing"

	"pgregory.net/rapid"
)

func TestCreditIsConservedAndMemoryIsBounded(t *testing.T) {
	const windowSize, poolSize, maxCost = 4000, 20000, 1000
	rapid.Check(t, func(t *rapid.T) {
		pool, receiver := NewPool(poolSize), NewReceiver(windowSize)
		var sender Sender
		sender.Grant(windowSize)
		var heldCosts []int
		release := func(cost int) {
			if receiver.Release(cost) {
				sender.Grant(receiver.TakeCredit())
			}
		}
		consume := func(*rapid.T) {
			if len(heldCosts) > 0 {
				release(receiver.Uncharge(heldCosts[0], &pool))
				heldCosts = heldCosts[1:]
			}
		}
		t.Repeat(map[string]func(*rapid.T){
			"send": func(t *rapid.T) {
				cost := rapid.IntRange(FrameCost, maxCost).Draw(t, "cost")
				if !sender.Has(cost) {
					if !receiver.OnRequest(maxCost) {
						t.Fatalf("a window with %d bytes of credit is not exhausted", sender.getCredit())
					}
					return
				}
				sender.Spend(cost)
				if rapid.Bool().Draw(t, "consumed") {
					release(cost)
					return
				}
				if !receiver.Charge(cost) {
					t.Fatalf("a frame of %d bytes had credit, but does not fit", cost)
				}
				heldCosts = append(heldCosts, cost)
			},
			"consume": consume,
			"grow": func(*rapid.T) {
				if receiver.IsExhausted() && receiver.Grow(&pool) {
					sender.Grant(receiver.TakeCredit())
				}
			},
			"": func(t *rapid.T) {
				if sender.getCredit()+receiver.held+receiver.pending != receiver.size ||
					receiver.size != windowSize+pool.Used() || pool.Used() > poolSize {
					t.Fatalf("inconsistent state: %+v, %+v, %+v", sender, receiver, pool)
				}
			},
		})
		receiver.Close(&pool)
		for len(heldCosts) > 0 {
			consume(t)
		}
		if pool.Used() != 0 || receiver.HeldOutsidePool() != 0 {
			t.Fatalf("memory is in use after Close: %+v, %+v", receiver, pool)
		}
	})
}

func TestAFrameWithoutCreditIsRejected(t *testing.T) {
	receiver := NewReceiver(1000)
	if !receiver.Charge(1000) || receiver.Charge(1) {
		t.Error("expected a window of 1000 bytes to hold exactly that")
	}
}
