package cuda

import (
	"context"
	"flag"
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/weft/weft"
)

var seedCount = flag.Int("seeds", 4, "the number of random jobs in each property test")

// Each job has random hosts, and a receive-buffer limit that may be the least. Each rank chooses its memory and form of call.
func TestRandomPipelinedCallsMatchTheHost(t *testing.T) {
	for seed := range uint64(*seedCount) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			random := rand.New(rand.NewPCG(seed, 0))
			hosts, hostCount := make([]int, 1+random.IntN(9)), 1+random.IntN(3)
			for i := range hosts {
				hosts[i] = random.IntN(hostCount)
			}
			chunkSize := []int{256, 1000, 20 << 10, longChunkSize}[random.IntN(4)]
			j := newPipelinedJob(t, []string{"shm", "tcp"}[random.IntN(2)], chunkSize, hosts...)
			if random.IntN(2) == 0 {
				j.options = append(j.options, weft.WithBudget(0))
			}
			j.run(len(hosts), func(r rank) {
				shared, own := rand.New(rand.NewPCG(seed, 1)), rand.New(rand.NewPCG(seed, 2+uint64(r.Rank())))
				for range 6 {
					count := max(shared.IntN(6)*chunkSize/8+shared.IntN(3)-1, 1)
					requireRandomCallMatches(r, count, shared, own)
				}
			})
		})
	}
}

// requireRandomCallMatches compares a call with its slice form. shared gives the same values on every rank.
func requireRandomCallMatches(r rank, count int, shared, own *rand.Rand) {
	ctx, t, root, kind := r.ctx, r.Team, shared.IntN(r.Size()), shared.IntN(6)
	values := randomValues(r, count, func(x float64) float64 { return x })
	expected, result := make([]float64, count), weft.Span{Len: count}
	counts := make([]int, r.Size())
	if kind == 0 {
		for rank, start := 0, 0; rank < r.Size(); rank++ {
			if counts[rank] = count - start; rank < r.Size()-1 {
				counts[rank] = shared.IntN(min(count-start, 2*count/r.Size()) + 1)
			}
			if rank == r.Rank() {
				result = weft.Span{Index: start, Len: counts[rank]}
			}
			start += counts[rank]
		}
	}
	// dst is in place, overlaps src in part, or is separate.
	whole := newTypedBuffer(r, own.IntN(4) != 0, append(values, 0))
	src, dst := whole.Slice(0, count), whole.Slice(result.Index, result.Index+result.Len)
	switch own.IntN(3) {
	case 0:
		dst = whole.Slice(result.Index+1, result.Index+result.Len+1)
	case 1:
		dst = newTypedBuffer(r, own.IntN(4) != 0, expected).Slice(0, result.Len)
	}
	expected = expected[:result.Len]
	var request weft.Request
	var err error
	switch kind {
	case 0:
		err = weft.ReduceScatterV(ctx, t, expected, values, counts, weft.Sum)
		request = weft.StartReduceScatterVBuffer(t, dst, src, counts, weft.Sum)
	case 1:
		if r.Rank() != root { // Only the root's dst is used.
			dst, expected = dst.Slice(0, own.IntN(2)), nil
		}
		err = weft.Reduce(ctx, t, expected, values, weft.Sum, root)
		request = weft.StartReduceBuffer(t, dst, src, weft.Sum, root)
	case 2:
		err = weft.Scan(ctx, t, expected, values, weft.Sum)
		request = weft.StartScanBuffer(t, dst, src, weft.Sum)
	case 3:
		if err = weft.ExclusiveScan(ctx, t, expected, values, weft.Sum); r.Rank() == 0 {
			expected = nil
		}
		request = weft.StartExclusiveScanBuffer(t, dst, src, weft.Sum)
	case 4:
		expected, dst = append(expected[:0], values...), src
		err = weft.Broadcast(ctx, t, expected, root)
		request = weft.StartBroadcastBuffer(t, dst, root)
	default:
		requireNoError(weft.Allreduce(ctx, t, expected, values, weft.Sum))
		err = weft.AllreduceBuffer(ctx, t, dst, src, weft.Sum)
	}
	requireNoError(err)
	requireValue(request.Wait(ctx))
	requireEqualBytes(readBytes(r, dst.Slice(0, len(expected))), readBytes(r, weft.OnHost(expected)), "call %d of %d elements", kind, count)
}

// One rank cancels, or closes its segment, at a random driver call. The fake driver fails the test if memory is leaked, or is
// freed under a kernel.
func TestPipelinedCallsThatEndAtAnyDriverCall(t *testing.T) {
	for seed := range uint64(*seedCount) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			random := rand.New(rand.NewPCG(seed, 0))
			hosts := [][]int{{0, 0}, {0, 0, 0}, {0, 0, 1, 1}, {0, 1, 1, 1, 2}}[random.IntN(4)]
			newPipelinedJob(t, []string{"shm", "tcp"}[random.IntN(2)], longChunkSize, hosts...).run(len(hosts), func(r rank) {
				shared := rand.New(rand.NewPCG(seed, 1))
				for range 4 {
					team, own := requireValue(r.Duplicate(r.ctx)), r.newDeviceBuffer(chunkCount*longChunkSize)
					ctx, cancel := context.WithCancel(r.ctx)
					failingRank, nth, isStarted, closes := shared.IntN(r.Size()), 1+shared.IntN(8), shared.IntN(2) == 0, shared.IntN(3) == 0
					if r.Rank() == failingRank {
						r.gpu.injectAt(cuStreamSynchronize, nth, func() result {
							if cancel(); closes {
								_ = own.segment.Close(ctx)
							}
							return success
						})
					}
					var err error
					if words := own.asWords(); isStarted {
						_, err = weft.StartAllreduceBuffer(team, words, words, weft.Sum).Wait(ctx)
					} else {
						err = weft.AllreduceBuffer(ctx, team, words, words, weft.Sum)
					}
					r.gpu.hook.Store(nil)
					cancel()
					require(r.ctx.Err() == nil && (err != nil || r.Rank() != failingRank), "the call has ended with %v", err)
					requireNoError(own.segment.Close(r.ctx))
					r.barrier()
					_ = team.Close(r.ctx) // It has been revoked.
				}
			})
		})
	}
}
