package weft_test

import (
	"errors"
	"math"
	"slices"
	"testing"

	"github.com/weft/weft"
)

func TestAllreduceOperators(t *testing.T) {
	type celsius int16
	runOnTransports(t, []int{3}, func(r rank) {
		for op, expected := range []celsius{
			weft.Sum: 7, weft.Prod: -90, weft.Min: -3, weft.Max: 5, weft.And: 5, weft.Or: -3, weft.Xor: -3,
			weft.LogicalAnd: 1, weft.LogicalOr: 1, weft.LogicalXor: 1,
		}[weft.Sum:] {
			op := weft.Op(op) + weft.Sum
			v := []celsius{[]celsius{5, -3, 5}[r.Rank()]}
			if op == weft.Prod && r.Rank() == 0 {
				v[0] = 6
			}
			requireNoError(weft.Allreduce(r.ctx, r.Team, v, v, op))
			require(v[0] == expected, "%v returned %d, expected %d", op, v[0], expected)
		}
	})
}

func TestLogicalResultOfOneRankIsOneOrZero(t *testing.T) {
	runOnTransports(t, []int{1, 2}, func(r rank) {
		v := []int{7, 0}
		requireNoError(weft.Scan(r.ctx, r.Team, v, v, weft.LogicalAnd))
		require(slices.Equal(v, []int{1, 0}), "got %v", v)
	})
}

func TestCanReduce(t *testing.T) {
	if !weft.CanReduce[uint8](weft.Xor) || weft.CanReduce[float32](weft.Xor) || weft.CanReduce[complex64](weft.Min) ||
		weft.CanReduce[int](weft.Write) {
		t.Error("CanReduce is wrong about an operator")
	}
}

func TestOperatorOnLargeElements(t *testing.T) {
	type word struct {
		size    int
		letters [70_000]byte
	}
	join := weft.NewOperator("join", func(left, right word) word {
		left.size += copy(left.letters[left.size:], right.letters[:right.size])
		return left
	})
	runColdAndWarm(t, 3, func(r rank) {
		words := make([]word, 2)
		words[1].size, words[1].letters[0] = 1, 'a'+byte(r.Rank())
		requireNoError(join.Allreduce(r.ctx, r.Team, words, words))
		require(string(words[1].letters[:words[1].size]) == "abc", "got %q", words[1].letters[:4])
	})
}

// checkReduction reduces values[i] from rank i of two, in a short vector and a long one.
func checkReduction[T weft.Number](r rank, op weft.Op, expected T, values ...T) {
	for _, n := range []int{1, 2001} {
		vector := make([]T, n)
		for i := range vector {
			vector[i] = values[r.Rank()]
		}
		requireNoError(weft.Allreduce(r.ctx, r.Team, vector, vector, op))
		for i, got := range vector {
			require(got == expected, "%v of %v is %v at index %d", op, values, got, i)
		}
	}
}

func TestAllreduceOfWideAndComplexNumbers(t *testing.T) {
	runColdAndWarm(t, 2, func(r rank) {
		checkReduction(r, weft.Min, weft.Int128Of(-1), weft.Int128Of(1), weft.Int128Of(-1))
		checkReduction(r, weft.Max, weft.Uint128{Hi: 1 << 63}, weft.Uint128Of(1), weft.Uint128{Hi: 1 << 63})
		checkReduction(r, weft.Sum, weft.Uint128{Hi: 1}, weft.Uint128Of(1), weft.Uint128Of(math.MaxUint64))
		checkReduction(r, weft.Sum, weft.Float80{Significand: 1<<63 | 1, SignExponent: 16383}, weft.Float80Of(1),
			weft.Float80Of(0x1p-63))
		checkReduction[complex64](r, weft.Prod, -5+10i, 1+2i, 3+4i)
		checkReduction[complex128](r, weft.Sum, 4+6i, 1+2i, 3+4i)
		checkReduction(r, weft.Prod, weft.Complex80Of(-5+10i), weft.Complex80Of(1+2i), weft.Complex80Of(3+4i))
		requireError(weft.Allreduce[complex64](r.ctx, r.Team, nil, nil, weft.Min), errors.ErrUnsupported, "Min on complex64")
		requireError(weft.Allreduce[int](r.ctx, r.Team, nil, nil, weft.SwapMasked), errors.ErrUnsupported, "SwapMasked")
	})
}

func TestAllreduceOfHalfPrecisionFloats(t *testing.T) {
	runColdAndWarm(t, 2, func(r rank) {
		checkReduction(r, weft.Sum, weft.Float16Of(2052), weft.Float16Of(2050), weft.Float16Of(1))
		checkReduction(r, weft.Max, weft.Float16Of(0.5), weft.Float16Of(-3), weft.Float16Of(0.5))
		checkReduction(r, weft.Sum, weft.BFloat16Of(260), weft.BFloat16Of(258), weft.BFloat16Of(1))
		checkReduction(r, weft.Prod, weft.BFloat16Of(-0x1p100), weft.BFloat16Of(-0x1p50), weft.BFloat16Of(0x1p50))
		checkReduction[uint16](r, weft.Sum, 0x7800, 0x3c00, 0x3c00)
		requireError(weft.Allreduce[weft.Float16](r.ctx, r.Team, nil, nil, weft.Xor), errors.ErrUnsupported, "Xor on Float16")
	})
}

func checkMinMaxLocation[T int32 | int64 | int | uint32 | uint64 | uint | float32 | float64, L weft.Number](r rank, low, high T) {
	at := func(value T, index int) L { return any(weft.Located[T]{Value: value, Index: index}).(L) }
	checkReduction(r, weft.Min, at(low, 9), at(high, 1), at(low, 9))
	checkReduction(r, weft.Max, at(high, 9), at(low, 1), at(high, 9))
	checkReduction(r, weft.Max, at(high, -1<<40), at(high, 1), at(high, -1<<40))
	requireError(weft.Allreduce[L](r.ctx, r.Team, nil, nil, weft.Sum), errors.ErrUnsupported, "Sum on Located[")
}

func TestAllreduceWithLocation(t *testing.T) {
	runColdAndWarm(t, 2, func(r rank) {
		checkMinMaxLocation[int32, weft.Located[int32]](r, -1, 1)
		checkMinMaxLocation[int64, weft.Located[int64]](r, -1<<40, 0)
		checkMinMaxLocation[int, weft.Located[int]](r, -1<<40, 0)
		checkMinMaxLocation[uint32, weft.Located[uint32]](r, 1, 1<<31)
		checkMinMaxLocation[uint64, weft.Located[uint64]](r, 1, 1<<63)
		checkMinMaxLocation[uint, weft.Located[uint]](r, 1, 1<<63)
		checkMinMaxLocation[float32, weft.Located[float32]](r, -2, -1)
		checkMinMaxLocation[float64, weft.Located[float64]](r, -2, -1)
	})
}

func TestNaNPropagatesFromEveryRank(t *testing.T) {
	runOnTransports(t, []int{4}, func(r rank) {
		for failedRank := range r.Size() {
			values := []float64{float64(r.Rank())}
			if r.Rank() == failedRank {
				values[0] = math.NaN()
			}
			located := []weft.Located[float64]{{Value: values[0], Index: r.Rank()}}
			requireNoError(weft.Allreduce(r.ctx, r.Team, values, values, weft.Max))
			requireNoError(weft.Allreduce(r.ctx, r.Team, located, located, weft.Min))
			require(math.IsNaN(values[0]) && located[0].Index == failedRank,
				"a NaN on rank %d returned %v and %v", failedRank, values, located)
		}
	})
}
