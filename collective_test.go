package weft_test

import (
	"errors"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weft/weft"
)

var teamSizes = []int{1, 2, 3, 4, 7}

func TestBarrierBlocksEveryRank(t *testing.T) {
	var arrivals sync.Map
	runOnTransports(t, teamSizes, func(r rank) {
		job := []uint64{rand.Uint64()}
		requireNoError(weft.Broadcast(r.ctx, r.Team, job, 0))
		counter, _ := arrivals.LoadOrStore(job[0], new(atomic.Int64))
		arrived := counter.(*atomic.Int64)
		if r.Size() == 2 {
			r.warmUp()
		}
		for round := 1; round <= 40; round++ {
			if round%4 == 0 && round%r.Size() == r.Rank() {
				time.Sleep(3 * time.Millisecond) // long enough for the others to sleep
			}
			arrived.Add(1)
			r.barrier()
			require(arrived.Load() >= int64(round*r.Size()), "left round %d early", round)
		}
	})
}

func TestConcurrentBlockingCollectivesFailOnEveryMember(t *testing.T) {
	calls := map[string]func(rank, *weft.Team) error{
		"Barrier":   func(r rank, team *weft.Team) error { return team.Barrier(r.ctx) },
		"Allreduce": func(r rank, team *weft.Team) error { return weft.Allreduce(r.ctx, team, []int{0}, []int{1}, weft.Sum) },
		"Allgather": func(r rank, team *weft.Team) error { return weft.Allgather(r.ctx, team, make([]int, 3), []int{1}) },
	}
	runOnTransports(t, []int{3}, func(r rank) {
		for _, name := range []string{"Barrier", "Allreduce", "Allgather"} {
			for _, behindStarted := range []bool{false, true} {
				team := requireValue(r.Duplicate(r.ctx))
				if r.Rank() == 0 {
					if behindStarted {
						r.Endpoint().NewCounter().Track(team.StartBarrier())
					}
					// The others make no call yet, so the two overlap.
					errs := make(chan error)
					for range 2 {
						go func() { errs <- calls[name](r, team) }()
					}
					for range 2 {
						requireError(<-errs, weft.ErrMismatch, "concurrent", name)
					}
				}
				r.barrier()
				requireError(team.Barrier(r.ctx), weft.ErrMismatch, "rank 0", "concurrent")
			}
		}
	})
}

func TestStartedCollectivesFromSeveralGoroutinesAreSerialized(t *testing.T) {
	runOnTransports(t, []int{3}, func(r rank) {
		var group sync.WaitGroup
		errs := make([]error, 4)
		for g := range errs {
			group.Go(func() {
				for i := 0; i < 30 && errs[g] == nil; i++ {
					v := []int{1}
					_, errs[g] = weft.StartAllreduce(r.Team, v, v, weft.Sum).Wait(r.ctx)
					if errs[g] == nil && v[0] != 3 {
						errs[g] = errors.New("wrong sum")
					}
				}
			})
		}
		group.Wait()
		requireNoError(errors.Join(errs...))
	})
}

func TestStartedCollectivesKeepTheirOrder(t *testing.T) {
	runOnTransports(t, []int{1, 3}, func(r rank) {
		const count = 1100 // past a checkpoint
		values, requests, counter := make([]int, count), make([]weft.Request, count), r.Endpoint().NewCounter()
		for i := range values {
			values[i] = i + r.Rank()
			if (i+r.Rank())%300 == 0 {
				requireNoError(weft.Allreduce(r.ctx, r.Team, values[i:i+1], values[i:i+1], weft.Max))
			} else {
				requests[i] = weft.StartAllreduce(r.Team, values[i:i+1], values[i:i+1], weft.Max)
			}
		}
		counter.Track(r.StartBarrier())
		polled := r.StartBarrier()
		for {
			_, completed, err := polled.Test()
			requireNoError(err)
			if completed {
				break
			}
		}
		requireError(dropValue(polled.Wait(r.ctx)), weft.ErrInvalid, "waited for already")
		requireNoError(counter.Wait(r.ctx, 1))
		last := []weft.Request{{}, r.StartBarrier()}
		index, _, err := weft.WaitAny(r.ctx, last)
		require(index == 1 && err == nil, "WaitAny returned %d, %v", index, err)
		slices.Reverse(requests)
		requireNoError(weft.WaitAll(r.ctx, requests...))
		for i, got := range values {
			require(got == i+r.Size()-1, "call %d returned %d", i, got)
		}
	})
}

func TestStartedCollectiveProgressesInTheBackground(t *testing.T) {
	var finished sync.Map
	runColdAndWarm(t, 4, func(r rank) {
		job := []uint64{rand.Uint64()}
		requireNoError(weft.Broadcast(r.ctx, r.Team, job, 0))
		done, _ := finished.LoadOrStore(job[0], make(chan struct{}))
		v := slices.Repeat([]int{1}, 50_000)
		request := weft.StartAllreduce(r.Team, v, v, weft.Sum)
		if r.Rank() != 3 {
			<-done.(chan struct{}) // no weft call until rank 3 has the result
		}
		_, err := request.Wait(r.ctx)
		if r.Rank() == 3 {
			close(done.(chan struct{}))
		}
		require(err == nil && v[len(v)-1] == 4, "got %d, %v", v[len(v)-1], err)
	})
}

func TestHandlerStartsACollective(t *testing.T) {
	runColdAndWarm(t, 2, func(r rank) {
		var request weft.Request
		started, v := false, []int{r.Rank() + 1}
		r.Handle(1, func(*weft.Message) { request, started = weft.StartAllreduce(r.Team, v, v, weft.Sum), true })
		requireNoError(r.next.Post(r.ctx, 1, nil))
		requireNoError(r.Await(r.ctx, func() bool { return started }))
		r.barrier()
		requireValue(request.Wait(r.ctx))
		require(v[0] == 3, "got %d", v[0])
	})
}

// A rank that only sends gets ahead of one that is late, and must be woken when that one catches up.
func TestSendersOfRootedCollectivesRunAhead(t *testing.T) {
	runOnTransports(t, []int{2, 5}, func(r rank) {
		r.warmUp()
		last := r.Size() - 1
		for round := range 60 {
			if round%20 == 0 && r.Rank() == round/20%r.Size() {
				time.Sleep(5 * time.Millisecond)
			}
			v := slices.Repeat([]int{round * r.Rank()}, 1+round%3*1000)
			if round < 30 {
				requireNoError(weft.Broadcast(r.ctx, r.Team, v, last))
			} else {
				requireNoError(weft.Reduce(r.ctx, r.Team, v[:1], v[:1], weft.Max, last))
			}
			require(v[0] == round*last || round >= 30 && r.Rank() != last, "round %d returned %d", round, v[0])
		}
	})
}

// Some members are sleeping when the root arrives and the others arrive later, so the wakeup must bypass the late ones.
func TestLateRootWakesEverySleepingRank(t *testing.T) {
	if !slices.Contains(listTransports(), "shm") {
		t.Skip("messages cannot bypass a member, and this system has no shared memory")
	}
	runRanks(t, 13, func(r rank) {
		r.warmUp()
		for root := range r.Size() {
			absent := r.Rank() != root && (r.Rank()+root)%3 == 0
			r.barrier()
			if r.Rank() == root {
				time.Sleep(5 * time.Millisecond)
			} else if absent {
				r.waitForSignal(r.Peer(root))
			}
			v := []int{r.Rank()}
			requireNoError(weft.Broadcast(r.ctx, r.Team, v, root))
			require(v[0] == root, "got %d from root %d", v[0], root)
			if r.Rank() != root && !absent {
				r.sendSignal(r.Peer(root))
			}
			for _, late := range []bool{false, true} {
				for other := 0; other < r.Size() && r.Rank() == root; other++ {
					switch {
					case other == root || late != ((other+root)%3 == 0):
					case late:
						r.sendSignal(r.Peer(other))
					default:
						r.waitForSignal(r.Peer(other))
					}
				}
			}
		}
	}, weft.WithTransport("shm"))
}

// A blocking call takes a fast path, and a started one does not. They must use the same tags and rounds, also at a checkpoint.
func TestBlockingAndStartedShortCollectivesMatch(t *testing.T) {
	runRanks(t, 3, func(r rank) {
		for i := range 300 {
			count, root := []int{0, 1, 3, 128, 512, 513}[i%6], i/6%r.Size()
			src, dst := slices.Repeat([]int{i + r.Rank()}, 3*count), make([]int, 3*count)
			check := func(name string, run func() error, start func() weft.Request, expected []int) {
				if r.Rank() == 1 {
					run = func() error { return dropValue(start().Wait(r.ctx)) }
				}
				requireNoError(run())
				require(slices.Equal(dst[:len(expected)], expected), "%s of %d returned %v", name, count, dst)
			}
			all := slices.Concat(slices.Repeat([]int{i}, count), slices.Repeat([]int{i + 1}, count), slices.Repeat([]int{i + 2}, count))
			check("Allgather", func() error { return weft.Allgather(r.ctx, r.Team, dst, src[:count]) },
				func() weft.Request { return weft.StartAllgather(r.Team, dst, src[:count]) }, all)
			check("Allreduce", func() error { return weft.Allreduce(r.ctx, r.Team, dst[:count], src[:count], weft.Sum) },
				func() weft.Request { return weft.StartAllreduce(r.Team, dst[:count], src[:count], weft.Sum) },
				slices.Repeat([]int{3*i + 3}, count))
			check("Alltoall", func() error { return weft.Alltoall(r.ctx, r.Team, dst, src) },
				func() weft.Request { return weft.StartAlltoall(r.Team, dst, src) }, all)
			copy(dst, src)
			check("Broadcast", func() error { return weft.Broadcast(r.ctx, r.Team, dst[:count], root) },
				func() weft.Request { return weft.StartBroadcast(r.Team, dst[:count], root) }, slices.Repeat([]int{i + root}, count))
		}
	})
}

// With nothing between the calls, a member writes one round while another still reads the last.
// The longest vectors are written with non-temporal stores.
func TestBackToBackCollectives(t *testing.T) {
	lengths := append(slices.Repeat([]int{1, 2, 17_000, 600, 9000, 40_000}, 15), 1<<20+3)
	for _, size := range []int{2, 3} {
		runRanks(t, size, func(r rank) {
			buffer := [2][]int{make([]int, slices.Max(lengths)*size), make([]int, slices.Max(lengths)*size)}
			for round, n := range lengths {
				dst, src, counts := buffer[0][:n*size], buffer[1][:n*size], slices.Repeat([]int{n}, size)
				for i := range src {
					src[i] = (round+i)*size + r.Rank()
				}
				requireResult := func(name string, err error, expected func(from, i int) int) {
					requireNoError(err)
					for from := range size {
						for i, got := range dst[from*n:][:n] {
							if got != expected(from, i) {
								require(false, "%s of %d: element %d of block %d is %d, expected %d", name, n, i, from, got,
									expected(from, i))
							}
						}
					}
				}
				transposed := func(from, i int) int { return (round+r.Rank()*n+i)*size + from }
				requireResult("AlltoallV", weft.AlltoallV(r.ctx, r.Team, dst, src, counts, counts), transposed)
				requireResult("Allgather", weft.Allgather(r.ctx, r.Team, dst, src[:n]),
					func(from, i int) int { return (round+i)*size + from })
				requireResult("Alltoall", weft.Alltoall(r.ctx, r.Team, dst, src), transposed)
				requireResult("Allreduce", weft.Allreduce(r.ctx, r.Team, dst, src, weft.Max),
					func(from, i int) int { return (round+from*n+i+1)*size - 1 })
			}
		})
	}
}
