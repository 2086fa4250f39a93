package engine

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/weft/weft/internal/wire"
)

// selfReceives holds receives of a rank's messages to itself. The receive at each index has that index as its tag.
type selfReceives struct {
	t         *testing.T
	self      *Member
	requests  []Request
	readCount int
}

func newSelfReceives(t *testing.T, count int) *selfReceives {
	s := &selfReceives{t: t, self: newEngineWithStoppingPeer(t, new(stoppingPeer)).World().Member(0), requests: make([]Request, count)}
	for i := range count {
		s.post(i)
	}
	return s
}

func (s *selfReceives) post(index int) {
	source := Source{Team: s.self.team, Member: s.self, Mask: AnyTag}
	s.requests[index] = source.StartRecv(uint64(index), nil, 0, 1)
}

func (s *selfReceives) send(index int) {
	if _, err := s.self.StartSend(wire.TaggedChannel, uint64(index), nil, 0, false).Wait(s.t.Context()); err != nil {
		s.t.Error(err)
	}
}

func (s *selfReceives) waitAny(ctx context.Context) (int, error) {
	return WaitAny(ctx, len(s.requests), func(i int) Request {
		s.readCount++
		return s.requests[i]
	})
}

// take consumes the request that WaitAny returns, and returns its index.
func (s *selfReceives) take() int {
	i, err := s.waitAny(s.t.Context())
	if err != nil || i < 0 || s.requests[i].isActive() {
		s.t.Fatalf("WaitAny returned %d, %v, expected a request that has ended", i, err)
	}
	_, _ = s.requests[i].Wait(s.t.Context()) // some are canceled
	s.requests[i] = Request{}
	return i
}

// fillSet leaves every request in a waitSet.
func (s *selfReceives) fillSet() {
	ctx, cancel := context.WithCancel(s.t.Context())
	cancel()
	if i, err := s.waitAny(ctx); i != -1 || !errors.Is(err, context.Canceled) {
		s.t.Fatalf("WaitAny returned %d, %v, expected -1 and context.Canceled", i, err)
	}
}

func TestWaitAnyReadsFewRequestsInEachCall(t *testing.T) {
	const count, maxReadsPerCall = 5000, 150
	ascending := rand.New(rand.NewPCG(1, 2)).Perm(count)
	random := slices.Clone(ascending)
	slices.Sort(ascending)
	descending := slices.Clone(ascending)
	slices.Reverse(descending)
	for name, order := range map[string][]int{"ascending": ascending, "descending": descending, "random": random} {
		for _, batchSize := range []int{1, 100, count} {
			for _, roundCount := range []int{1, 2} {
				s := newSelfReceives(t, count)
				for round := range roundCount {
					for batch := range slices.Chunk(order, batchSize) {
						for _, i := range batch {
							s.requests[i].Cancel()
						}
						for range batch {
							if i := s.take(); round < roundCount-1 {
								s.post(i)
							}
						}
					}
				}
				if reads := s.readCount / (roundCount * count); reads > maxReadsPerCall {
					t.Errorf("%s order, batches of %d, %d rounds: %d reads for each call, expected at most %d",
						name, batchSize, roundCount, reads, maxReadsPerCall)
				}
			}
		}
	}
}

func TestWaitAnyPollsBeforeItScansEveryRequest(t *testing.T) {
	const count, maxReadsPerCall = 5000, 150
	s := newSelfReceives(t, count)
	s.fillSet()
	s.readCount = 0
	for i := range count {
		s.send(i)
		if got := s.take(); got != i {
			t.Fatalf("WaitAny returned %d, expected %d", got, i)
		}
	}
	if reads := s.readCount / count; reads > maxReadsPerCall {
		t.Errorf("%d reads for each call, expected at most %d", reads, maxReadsPerCall)
	}
}

func TestWaitAnySeesEveryChangeToItsSlice(t *testing.T) {
	const count = 300
	s, random := newSelfReceives(t, count), rand.New(rand.NewPCG(1, 2))
	s.fillSet()
	for step := range 2000 {
		i, j := random.IntN(count), random.IntN(count)
		s.requests[i], s.requests[j] = s.requests[j], s.requests[i]
		// The hint that this leaves names a request that has not ended.
		replacedIndex := random.IntN(count)
		s.requests[replacedIndex].Cancel()
		_, _ = s.requests[replacedIndex].Wait(t.Context())
		s.post(replacedIndex)
		if step%2 == 0 {
			s.requests[i].Cancel()
		} else {
			go s.requests[i].Cancel()
		}
		if got := s.take(); got != i {
			t.Fatalf("step %d: WaitAny returned %d, expected %d", step, got, i)
		}
		s.post(i)
	}
}

func TestRequestsWorkAfterWaitAny(t *testing.T) {
	const count, waited, tested, tracked, canceled = 100, 50, 51, 52, 53
	s := newSelfReceives(t, count)
	s.fillSet()
	requests := slices.Clone(s.requests)
	clear(s.requests[waited : canceled+1])
	finished := make(chan int)
	go func() {
		i, _ := s.waitAny(t.Context())
		finished <- i
	}()

	if _, isDone, err := requests[tested].Test(); isDone || err != nil {
		t.Errorf("Test returned %t, %v, expected false and no error", isDone, err)
	}
	counter := s.self.e.NewCounter()
	counter.Track(requests[tracked])
	requests[canceled].Cancel()
	go s.send(waited)
	_, waitErr := requests[waited].Wait(t.Context())
	s.send(tracked)
	s.send(tested)
	_, testErr := requests[tested].Wait(t.Context())
	if err := errors.Join(waitErr, testErr, counter.Wait(t.Context(), 1)); err != nil {
		t.Error(err)
	}
	if _, err := requests[canceled].Wait(t.Context()); !errors.Is(err, context.Canceled) {
		t.Errorf("Wait returned %v, expected context.Canceled", err)
	}
	s.send(count - 1)
	if i := <-finished; i != count-1 {
		t.Errorf("WaitAny returned %d, expected %d", i, count-1)
	}
}

func TestWaitAnyReturnsARequestThatACounterTracks(t *testing.T) {
	s := newSelfReceives(t, 100)
	s.fillSet()
	counter := s.self.e.NewCounter()
	counter.Track(s.requests[70])
	i, err := s.waitAny(t.Context())
	if i != 70 || err != nil {
		t.Fatalf("WaitAny returned %d, %v, expected 70", i, err)
	}
	if _, err := s.requests[i].Wait(t.Context()); !errors.Is(err, ErrInvalid) {
		t.Errorf("Wait returned %v, expected ErrInvalid", err)
	}
}

func TestWaitAnyRejectsARequestOfAnotherEngine(t *testing.T) {
	for _, count := range []int{2, 100} {
		s := newSelfReceives(t, count)
		s.fillSet()
		s.requests[count/2] = newSelfReceives(t, 1).requests[0]
		if i, err := s.waitAny(t.Context()); i != -1 || !errors.Is(err, ErrInvalid) {
			t.Errorf("%d requests: WaitAny returned %d, %v, expected -1 and ErrInvalid", count, i, err)
		}
	}
}

func TestWaitAnyOnALongSliceDoesNotAllocate(t *testing.T) {
	const count = 100
	s := newSelfReceives(t, count)
	allocations := testing.AllocsPerRun(20, func() {
		for i := range count {
			s.send(count - 1 - i)
			s.take()
		}
		for i := range count {
			s.post(i)
		}
	})
	if allocations > 0 {
		t.Errorf("%v allocations for %d calls, expected none", allocations, count)
	}
}
