package weft_test

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"runtime"
	"slices"
	"testing"
	"time"

	"github.com/anishathalye/porcupine"

	"github.com/weft/weft"
)

// An atomicCall is the input of an operation on one element. Its output is the old value, or nil.
type atomicCall struct {
	op               weft.Op
	operand, compare int
}

// atomicModel is the sequential model of one element. Its values stay below 256.
var atomicModel = porcupine.Model{
	Init: func() any { return 0 },
	Step: func(state, input, output any) (bool, any) {
		old, call := state.(int), input.(atomicCall)
		next := map[weft.Op]int{weft.Sum: old + call.operand, weft.Max: max(old, call.operand), weft.Write: call.operand,
			weft.Read: old}
		next[weft.SwapIfEqual] = old
		if call.compare == old {
			next[weft.SwapIfEqual] = call.operand
		}
		return output == nil || output == old, next[call.op]
	},
}

func TestAtomicModelRejectsALostUpdate(t *testing.T) {
	add := porcupine.Operation{Input: atomicCall{op: weft.Sum, operand: 1}, Output: 0, Call: 0, Return: 10}
	if porcupine.CheckOperations(atomicModel, []porcupine.Operation{add, add}) {
		t.Error("two additions can both fetch 0")
	}
}

func TestContendedAtomicsAreLinearizable(t *testing.T) {
	t.Run("int64", func(t *testing.T) {
		checkLinearizable(t, func(i int) int64 { return int64(i) }, func(x int64) int { return int(x) })
	})
	t.Run("uint8", func(t *testing.T) {
		checkLinearizable(t, func(i int) uint8 { return uint8(i) }, func(x uint8) int { return int(x) })
	})
	t.Run("float32", func(t *testing.T) {
		checkLinearizable(t, func(i int) float32 { return float32(i) }, func(x float32) int { return int(x) })
	})
	// Both halves hold the value, so that a torn write yields a value outside the model.
	t.Run("Uint128", func(t *testing.T) {
		checkLinearizable(t, func(i int) weft.Uint128 { return weft.Uint128{Lo: uint64(i), Hi: uint64(i)} },
			func(x weft.Uint128) int { return int(x.Lo + (x.Lo^x.Hi)<<8) })
	})
}

// checkLinearizable makes the owner, a node-local peer and two TCP peers contend for the same
// elements: one in an array, and one in the owner's own slice.
func checkLinearizable[T weft.Number](t *testing.T, of func(int) T, model func(T) int) {
	const ranks, rounds, perRound = 4, 40, 5
	var histories [2][ranks][]porcupine.Operation
	start := time.Now()
	runRanks(t, ranks, func(r rank) {
		keys := []weft.Key{requireValue(r.Endpoint().Bind(requireValue(weft.SegmentOf(make([]T, 2))), weft.ReadWrite))}
		requireNoError(weft.Broadcast(r.ctx, r.Team, keys, 0))
		remotes := []weft.Remote[T]{requireValue(weft.NewArray[T](r.ctx, r.Team, 2)).At(0), weft.RemoteAt[T](r.Peer(0), keys[0], 0)}
		random := rand.New(rand.NewPCG(1, uint64(r.Rank())))
		for round := range 2 * rounds {
			// The barrier keeps the ranks with mappings from finishing before the others begin.
			r.barrier()
			remote, history := remotes[round%2], &histories[round%2][r.Rank()]
			for i := range perRound {
				call := atomicCall{[]weft.Op{weft.Sum, weft.Sum, weft.Max, weft.Read, weft.SwapIfEqual}[random.IntN(5)],
					1 + random.IntN(5), random.IntN(10)}
				if i == 0 {
					call.op = weft.Write
				}
				o := porcupine.Operation{ClientId: r.Rank(), Input: call, Call: int64(time.Since(start))}
				switch {
				case call.op == weft.SwapIfEqual:
					o.Output = model(requireValue(weft.CompareSwap(r.ctx, remote, 1, of(call.compare), of(call.operand))))
				case call.op == weft.Sum && call.compare < 3:
					requireNoError(weft.Update(r.ctx, remote, 1, call.op, of(call.operand)))
					requireNoError(r.Flush(r.ctx))
				default:
					o.Output = model(requireValue(weft.Fetch(r.ctx, remote, 1, call.op, of(call.operand))))
				}
				o.Return = int64(time.Since(start))
				*history = append(*history, o)
				runtime.Gosched()
			}
		}
		r.barrier()
	}, withMixedTransports())
	for i, history := range histories {
		if !porcupine.CheckOperations(atomicModel, slices.Concat(history[:]...)) {
			t.Errorf("the history of element %d has no sequential order", i)
		}
	}
}

func checkAtomicSums[T int8 | uint16 | int32 | uint | float32 | float64](r rank) {
	const rounds = 20
	a := requireValue(weft.NewArray[T](r.ctx, r.Team, 3))
	for range rounds {
		requireNoError(weft.Update(r.ctx, a.At(0), 0, weft.Sum, 1))
		requireValue(weft.Fetch(r.ctx, a.At(0), 1, weft.Sum, 1))
		for seen, swapped := T(0), false; !swapped; {
			old := requireValue(weft.CompareSwap(r.ctx, a.At(0), 2, seen, seen+1))
			seen, swapped = old, old == seen
		}
	}
	requireNoError(r.Flush(r.ctx))
	r.barrier()
	for i := range 3 {
		got := requireValue(weft.Fetch(r.ctx, a.At(0), i, weft.Read, 0))
		require(got == T(rounds*r.Size()), "counter %d of type %T is %v", i, got, got)
	}
	requireNoError(a.Close(r.ctx))
}

func TestAtomicsFromAllRanks(t *testing.T) {
	body := func(r rank) {
		checkAtomicSums[int8](r)
		checkAtomicSums[uint16](r)
		checkAtomicSums[int32](r)
		checkAtomicSums[uint](r)
		checkAtomicSums[float32](r)
		checkAtomicSums[float64](r)
	}
	runOnTransports(t, []int{1, 4}, body)
	t.Run("mixed", func(t *testing.T) { runRanks(t, 4, body, withMixedTransports()) })
}

func TestAtomicsOnArrays(t *testing.T) {
	const n = 3000
	runOnSegmentKinds(t, []int{1, 2}, n+1, func(r rank, _ []weft.Int128, _, next weft.Remote[weft.Int128]) {
		checkVectorAtomics(r, next, n, weft.Int128Of)
	})
	runOnSegmentKinds(t, []int{1, 2}, n+1, func(r rank, _ []int16, _, next weft.Remote[int16]) {
		checkVectorAtomics(r, next, n, func(i int64) int16 { return int16(i) })
	})
}

func checkVectorAtomics[T weft.Number](r rank, remote weft.Remote[T], n int, of func(int64) T) {
	multiples := func(factor int64) (values []T) {
		for i := range int64(n) {
			values = append(values, of(factor*i))
		}
		return values
	}
	requireNoError(weft.UpdateAll(r.ctx, remote, 1, weft.Sum, multiples(1)))
	requireValue(weft.StartUpdateAll(remote, 1, weft.Sum, multiples(2)).Wait(r.ctx))
	requireNoError(r.Fence(r.ctx))
	old := multiples(1)
	requireNoError(weft.FetchAll(r.ctx, remote, 1, weft.Sum, old, old))
	require(slices.Equal(old, multiples(3)), "FetchAll returned %v", old[:5])
	requireNoError(weft.CompareAll(r.ctx, remote, 1, weft.SwapIfLess, multiples(3), multiples(5), old))
	require(slices.Equal(old, multiples(4)), "CompareAll returned %v", old[:5])
	requireValue(weft.StartFetchAll(remote, 1, weft.Read, nil, old).Wait(r.ctx))
	require(slices.Equal(old, multiples(5)) && requireValue(weft.CompareSwap(r.ctx, remote, 0, of(0), of(1))) == of(0),
		"read %v", old[:5])
	requireError(weft.FetchAll(r.ctx, remote, 1, weft.Sum, old, old[1:]), weft.ErrInvalid)
	requireError(weft.UpdateAll(r.ctx, remote, 2, weft.Sum, old), weft.ErrInvalid)
}

func TestMisalignedAndUnsupportedAtomicsChangeNothing(t *testing.T) {
	runOnSegmentKinds(t, []int{2}, 64, func(r rank, local []byte, _, _ weft.Remote[byte]) {
		segment := requireValue(weft.SegmentOf(local))
		key := r.exchangeKey(requireValue(r.Endpoint().Bind(segment, weft.ReadWrite)))
		words, rejected := 0, 0
		for offset := range 8 {
			word := weft.RemoteAt[float64](r.next, key, offset)
			if _, err := weft.Fetch(r.ctx, word, 0, weft.Read, 0); err != nil {
				requireError(err, weft.ErrInvalid, "aligned")
				requireError(weft.UpdateAll(r.ctx, word, 0, weft.Write, []float64{1}), weft.ErrInvalid, "aligned")
				rejected++
				continue
			}
			words++
			for _, op := range []weft.Op{0, weft.Xor, weft.Read, weft.SwapIfEqual, 255} {
				requireError(weft.Update(r.ctx, word, 0, op, 1), errors.ErrUnsupported)
			}
			requireError(dropValue(weft.Compare(r.ctx, word, 0, weft.Write, 0, 1)), errors.ErrUnsupported)
		}
		requireNoError(r.Flush(r.ctx))
		r.barrier()
		require(words == 1 && rejected == 7 && bytes.Equal(local, make([]byte, 64)),
			"%d offsets passed, and memory is %v", words, local)
	})
}
