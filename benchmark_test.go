package weft_test

import (
	"cmp"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/weft/weft"
)

// These benchmarks time a rank's messages to itself, which is the software overhead with no
// cache-line transfers between cores. "weft bench" times communication between ranks.

const batchSize = 64

func reportTimePerMessage(b *testing.B) {
	b.ReportMetric(float64(b.Elapsed().Nanoseconds())/float64(b.N*batchSize), "ns/message")
}

func BenchmarkStartedMessages(b *testing.B) {
	runRanks(b, 1, func(r rank) {
		src, dst, requests := make([]int64, 1), make([]int64, 1), make([]weft.Request, 2*batchSize)
		for b.Loop() {
			for i := range batchSize {
				requests[i] = weft.StartRecv(r.next, 1, dst)
			}
			for i := range batchSize {
				requests[batchSize+i] = weft.StartSend(r.next, 1, src)
			}
			requireNoError(weft.WaitAll(r.ctx, requests...))
		}
		reportTimePerMessage(b)
	})
}

func BenchmarkBlockingMessages(b *testing.B) {
	runRanks(b, 1, func(r rank) {
		src, dst := make([]int64, 1), make([]int64, 1)
		for b.Loop() {
			var err error
			for i := 0; i < batchSize && err == nil; i++ {
				if err = weft.Send(r.ctx, r.next, 1, src); err == nil {
					_, err = weft.Recv(r.ctx, r.next, 1, dst)
				}
			}
			requireNoError(err)
		}
		reportTimePerMessage(b)
	})
}

func BenchmarkActiveMessages(b *testing.B) {
	runRanks(b, 1, func(r rank) {
		payload, handled := make([]byte, 8), 0
		r.Handle(1, func(*weft.Message) { handled++ })
		for b.Loop() {
			var err error
			for i := 0; i < batchSize && err == nil; i++ {
				err = r.next.Post(r.ctx, 1, nil, payload)
			}
			requireNoError(err)
			r.waitUntil(func() bool { return handled == batchSize })
			handled = 0
		}
		reportTimePerMessage(b)
	})
}

// BenchmarkWaitAny drains receives whose messages arrive one for each call. With refill, each index is used twice.
func BenchmarkWaitAny(b *testing.B) {
	for _, order := range []string{"ascending", "descending", "random", "refill"} {
		for _, count := range []int{3000, 30000} {
			b.Run(fmt.Sprintf("%s/%d", order, count), func(b *testing.B) {
				tags := listTags(order, count)
				runRanks(b, 1, func(r rank) {
					requests := make([]weft.Request, count)
					for b.Loop() {
						for i := range requests {
							requests[i] = weft.StartRecv[byte](r.next, weft.Tag(i), nil)
						}
						for step, tag := range tags {
							requireNoError(weft.Send[byte](r.ctx, r.next, weft.Tag(tag), nil))
							i, _, err := weft.WaitAny(r.ctx, requests)
							requireNoError(err)
							if step < len(tags)-count {
								requests[i] = weft.StartRecv[byte](r.next, weft.Tag(i), nil)
							}
						}
					}
					b.ReportMetric(float64(b.Elapsed().Nanoseconds())/float64(b.N*len(tags)), "ns/request")
				})
			})
		}
	}
}

func listTags(order string, count int) []int {
	tags := rand.Perm(count)
	switch order {
	case "ascending":
		slices.Sort(tags)
	case "descending":
		slices.Sort(tags)
		slices.Reverse(tags)
	case "refill":
		tags = append(tags, rand.Perm(count)...)
	}
	return tags
}

// BenchmarkConcurrentJoins times that many calls of Group.Join at once, on each of 4 ranks.
func BenchmarkConcurrentJoins(b *testing.B) {
	for _, joinCount := range []int{300, 3000} {
		b.Run(strconv.Itoa(joinCount), func(b *testing.B) {
			var elapsed time.Duration
			for b.Loop() {
				runRanks(b, 4, func(r rank) {
					requireNoError(r.Barrier(r.ctx))
					start, errs := time.Now(), make([]error, joinCount)
					var joins sync.WaitGroup
					for i := range joinCount {
						joins.Go(func() { _, errs[i] = r.Range(0, r.Size(), 1).Join(r.ctx) })
					}
					joins.Wait()
					requireNoError(errors.Join(errs...))
					if r.Rank() == 0 {
						elapsed += time.Since(start)
					}
				})
			}
			b.ReportMetric(float64(elapsed.Microseconds())/1000/float64(b.N), "joining-ms/op")
		})
	}
}

// runPingPong times round trips of 8 bytes between two ranks, which receive with the result of newReceiver.
func runPingPong(b *testing.B, name string, newReceiver func(r rank, dst []byte) func() error) {
	for _, transport := range listTransports() {
		b.Run(name+"/"+transport, func(b *testing.B) {
			b.ReportAllocs()
			runRanks(b, 2, func(r rank) {
				data := make([]byte, 8)
				receive := newReceiver(r, data)
				for step := r.Rank(); step < 2*b.N+r.Rank(); step++ {
					var err error
					if step%2 == 0 {
						err = weft.Send(r.ctx, r.next, 1, data)
					} else {
						err = receive()
					}
					if err != nil {
						requireNoError(err)
					}
				}
			}, weft.WithTransport(transport))
		})
	}
}

// BenchmarkSelect compares Notify with a goroutine that waits.
func BenchmarkSelect(b *testing.B) {
	runPingPong(b, "Notify", func(r rank, dst []byte) func() error {
		completed := make(chan weft.Request, 1)
		return func() error {
			weft.StartRecv(r.next, 1, dst).Notify(completed)
			return dropValue((<-completed).Wait(r.ctx))
		}
	})
	runPingPong(b, "goroutine", func(r rank, dst []byte) func() error {
		completed := make(chan error, 1)
		return func() error {
			request := weft.StartRecv(r.next, 1, dst)
			go func() { completed <- dropValue(request.Wait(r.ctx)) }()
			return <-completed
		}
	})
}

// BenchmarkClaim compares Claim with Probe and Recv under a mutex.
func BenchmarkClaim(b *testing.B) {
	runPingPong(b, "Claim", func(r rank, dst []byte) func() error {
		return func() error {
			claimed, err := weft.Claim[byte](r.ctx, r.next, weft.AnyTag)
			return cmp.Or(err, claimed.Recv(r.ctx, dst))
		}
	})
	runPingPong(b, "mutex", func(r rank, dst []byte) func() error {
		var mu sync.Mutex
		return func() error {
			mu.Lock()
			defer mu.Unlock()
			status, err := weft.Probe[byte](r.ctx, r.next, weft.AnyTag)
			return cmp.Or(err, dropValue(weft.Recv(r.ctx, r.next, status.Tag, dst)))
		}
	})
}

// BenchmarkMappedAccess times 8-byte operations on a mapping, which take a few nanoseconds with their counters.
func BenchmarkMappedAccess(b *testing.B) {
	for _, name := range []string{"Put", "PutValue", "Get", "Fetch", "Update"} {
		b.Run(name, func(b *testing.B) {
			runRanks(b, 1, func(r rank) {
				remote, data := requireValue(weft.NewArray[int64](r.ctx, r.Team, 1)).At(0), []int64{1}
				access := map[string]func() error{
					"Put":      func() error { return remote.Put(r.ctx, 0, data) },
					"PutValue": func() error { return remote.PutValue(r.ctx, 0, 1) },
					"Get":      func() error { return remote.Get(r.ctx, data, 0) },
					"Fetch":    func() error { return dropValue(weft.Fetch(r.ctx, remote, 0, weft.Sum, 1)) },
					"Update":   func() error { return weft.Update(r.ctx, remote, 0, weft.Sum, 1) },
				}[name]
				for b.Loop() {
					if err := access(); err != nil {
						requireNoError(err)
					}
				}
			})
		})
	}
}
