package flowcontrol

import (
	"slices"
	"testing"
	"time"

	"pgregory.net/rapid"
)

const testWindow = 1 << 20

var longPath = Path{InitialWindow: testWindow, RoundTripTime: 20 * time.Millisecond}

// channel is both sides of a virtual channel, with the frames in flight as the functions that handle them.
type channel struct {
	pool                 *Pool
	sender               Sender
	receiver             Receiver
	toReceiver, toSender []func()
	heldCosts            []int
	// creditInFlight is the credit that the frames of both directions carry.
	creditInFlight int
	now            time.Duration
	fail           func(format string, args ...any)
}

func newChannel(pool *Pool, fail func(string, ...any)) *channel {
	c := &channel{pool: pool, receiver: NewReceiver(testWindow), fail: fail}
	c.sender.Grant(testWindow)
	return c
}

func (c *channel) enqueue(queue *[]func(), credit int, handle func()) {
	c.creditInFlight += credit
	*queue = append(*queue, func() {
		c.creditInFlight -= credit
		handle()
	})
}

func deliver(queue *[]func(), count int) {
	for ; count > 0 && len(*queue) > 0; count-- {
		handle := (*queue)[0]
		*queue = (*queue)[1:]
		handle()
	}
}

// trySend reports false, and requests an extension, if there is no credit.
func (c *channel) trySend(cost int) bool {
	if !c.sender.Has(cost) {
		if size := c.sender.RequestExtension(longPath); size > 0 {
			c.enqueue(&c.toReceiver, 0, func() {
				c.receiver.OnExtensionRequest(size)
				c.grantExtension()
			})
		}
		return false
	}
	c.sender.Spend(cost)
	c.enqueue(&c.toReceiver, cost, func() {
		if !c.receiver.Charge(cost) {
			c.fail("a frame of %d bytes had credit, but does not fit in %+v", cost, c.receiver)
		}
		c.heldCosts = append(c.heldCosts, cost)
	})
	return true
}

func (c *channel) grantExtension() {
	if size := c.receiver.GrantExtension(c.pool); size > 0 {
		if c.pool.Used() > c.pool.Capacity()/2 {
			c.fail("a grant of %d bytes took memory from deadlock avoidance: %+v", size, c.pool)
		}
		c.enqueue(&c.toSender, size, func() {
			if !c.sender.Extend(size, c.now) {
				c.fail("a grant of %d bytes was not requested", size)
			}
		})
	}
}

func (c *channel) releaseExtension() {
	size := c.sender.ReleaseExtension(0)
	c.enqueue(&c.toReceiver, size, func() {
		if !c.receiver.Shrink(size, c.pool) {
			c.fail("a release of %d bytes was rejected by %+v", size, c.receiver)
		}
	})
}

func (c *channel) sendCredit() {
	credit, recall := c.receiver.TakeCredit(), c.receiver.ShouldRecall(c.pool)
	c.enqueue(&c.toSender, credit, func() {
		c.sender.Grant(credit)
		if recall {
			c.releaseExtension()
		}
	})
	c.grantExtension()
}

func (c *channel) consume(count int) {
	for ; count > 0 && len(c.heldCosts) > 0; count-- {
		if c.receiver.Release(c.receiver.Uncharge(c.heldCosts[0], c.pool)) {
			c.sendCredit()
		}
		c.heldCosts = c.heldCosts[1:]
	}
}

// runRoundTrip sends at most byteCount bytes to a receiver that consumes them, and returns how many it sent.
func (c *channel) runRoundTrip(byteCount int) (sent int) {
	const cost, all = 64 << 10, 1 << 30
	for sent < byteCount && c.trySend(cost) {
		sent += cost
	}
	c.consume(all)
	for len(c.toReceiver) > 0 {
		deliver(&c.toReceiver, 1)
		c.consume(1)
	}
	c.now += longPath.RoundTripTime
	deliver(&c.toSender, all)
	if c.sender.CanRelease() && c.sender.ReviewExtension(longPath, c.now) {
		c.releaseExtension()
	}
	return sent
}

func TestExtensionsConserveCreditAndAreReleased(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		pool := NewPool(rapid.IntRange(1, 64).Draw(t, "poolMiB") << 20)
		channels := []*channel{newChannel(&pool, t.Fatalf), newChannel(&pool, t.Fatalf), newChannel(&pool, t.Fatalf)}
		newAction := func(run func(c *channel, count int)) func(*rapid.T) {
			return func(t *rapid.T) {
				run(channels[rapid.IntRange(0, len(channels)-1).Draw(t, "channel")], rapid.IntRange(1, 64).Draw(t, "count"))
			}
		}
		t.Repeat(map[string]func(*rapid.T){
			"send": newAction(func(c *channel, count int) {
				for c.trySend(count * 4000) {
				}
			}),
			"receive":   newAction(func(c *channel, count int) { deliver(&c.toReceiver, count) }),
			"consume":   newAction((*channel).consume),
			"getCredit": newAction(func(c *channel, count int) { deliver(&c.toSender, count) }),
			"roundTrip": newAction(func(c *channel, count int) { c.runRoundTrip(count << 18) }),
			"release":   newAction(func(c *channel, _ int) { c.releaseExtension() }),
			"growBlocked": newAction(func(c *channel, _ int) {
				if c.receiver.OnRequest(testWindow/16) && c.receiver.Grow(&pool) {
					c.sendCredit()
				}
			}),
			"": func(t *rapid.T) {
				grown := 0
				for _, c := range channels {
					r := &c.receiver
					grown += r.size - testWindow
					if c.sender.getCredit()+c.creditInFlight+r.held+r.pending != r.size || r.size < testWindow+r.extension {
						t.Fatalf("inconsistent state with %d bytes in flight: %+v, %+v", c.creditInFlight, c.sender, r)
					}
				}
				if grown != pool.Used() || grown > pool.Capacity() {
					t.Fatalf("the windows have grown by %d bytes, but the pool is %+v", grown, pool)
				}
			},
		})
		for _, c := range channels[1:] {
			for range 3 * minReviewPeriod / longPath.RoundTripTime {
				c.runRoundTrip(0)
			}
			if c.receiver.extension != 0 {
				t.Fatalf("an idle window is still extended: %+v, %+v", c.sender, c.receiver)
			}
		}
		for _, c := range channels {
			c.receiver.Close(&pool)
			c.consume(len(c.heldCosts))
		}
		if pool.Used() != 0 {
			t.Fatalf("memory is in use after Close: %+v", pool)
		}
	})
}

func TestAWindowReachesTheBandwidthDelayProductInTwoRoundTrips(t *testing.T) {
	const bandwidthDelayProduct = 20 << 20
	pool := NewPool(128 << 20)
	c := newChannel(&pool, t.Fatalf)
	for i := range 200 {
		if sent := c.runRoundTrip(bandwidthDelayProduct); i >= 2 && sent < bandwidthDelayProduct {
			t.Fatalf("round trip %d carried %d bytes, expected %d", i, sent, bandwidthDelayProduct)
		}
	}
}

func TestBusySendersShareThePool(t *testing.T) {
	const senderCount, roundTrips = 6, 100
	pool := NewPool(128 << 20)
	var channels []*channel
	for range senderCount {
		channels = append(channels, newChannel(&pool, t.Fatalf))
		for range 10 {
			channels[len(channels)-1].runRoundTrip(1 << 30)
		}
	}
	sent := make([]int, senderCount)
	for i := range senderCount * roundTrips {
		sent[i%senderCount] += channels[i%senderCount].runRoundTrip(1 << 30)
	}
	if slices.Max(sent) > 3*slices.Min(sent) {
		t.Errorf("the senders sent %v bytes", sent)
	}
}

func TestAThousandStoppedSendersLeaveHalfThePool(t *testing.T) {
	pool := NewPool(128 << 20)
	for range 1000 {
		receiver := NewReceiver(testWindow)
		receiver.OnExtensionRequest(1 << 40)
		receiver.GrantExtension(&pool)
	}
	if pool.Used() == 0 || pool.Free() < pool.Capacity()/2 {
		t.Errorf("the pool is %+v", pool)
	}
}

func TestAWindowIsNotExtendedWithoutNeed(t *testing.T) {
	if size := new(Sender).RequestExtension(Path{testWindow, 20 * time.Microsecond}); size != 0 {
		t.Errorf("%d bytes were requested on a short path", size)
	}
	pool := NewPool(128 << 20)
	c := newChannel(&pool, t.Fatalf)
	for c.trySend(1000) {
	}
	deliver(&c.toReceiver, len(c.toReceiver))
	if pool.Used() != 0 {
		t.Errorf("%d bytes were granted by a receiver that consumes nothing", pool.Used())
	}
}
