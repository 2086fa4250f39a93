package check

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/weft/weft"
)

// forEachLength runs a reduction on this member's input, at several lengths.
func (m member) forEachLength(run func(local []uint64) error) error {
	for _, n := range []int{1, 5, 333, largeCount + 1} {
		if err := run(m.inputValues(m.rank, 0, n)); err != nil {
			return err
		}
	}
	return nil
}

func checkAllreduce(ctx context.Context, m member) error {
	return m.forEachLength(func(local []uint64) error {
		got, expected := newPoisonedBuffer(len(local)), m.sumInputs(m.size, 0, len(local))
		if err := waitAndCompare(ctx, weft.StartAllreduce(m.team, got, local, weft.Sum), got, expected); err != nil {
			return err
		}
		return waitAndCompare(ctx, weft.StartAllreduce(m.team, local, local, weft.Sum), local, expected)
	})
}

func checkReduce(ctx context.Context, m member) error {
	return m.forEachLength(func(local []uint64) error {
		return m.forEachRoot(len(local), func(root int) error {
			var got, expected []uint64
			if m.rank == root {
				got, expected = newPoisonedBuffer(len(local)), m.sumInputs(m.size, 0, len(local))
			}
			return waitAndCompare(ctx, weft.StartReduce(m.team, got, local, weft.Sum, root), got, expected)
		})
	})
}

func checkReduceScatter(ctx context.Context, m member) error {
	return m.forEachDistribution(func(s distribution) error {
		from, to := s.blockRange(m.rank)
		got, local, expected := newPoisonedBuffer(to-from), m.inputValues(m.rank, 0, s.total()), m.sumInputs(m.size, from, to)
		if s.uneven {
			return waitAndCompare(ctx, weft.StartReduceScatterV(m.team, got, local, s.counts, weft.Sum), got, expected)
		}
		return waitAndCompare(ctx, weft.StartReduceScatter(m.team, got, local, weft.Sum), got, expected)
	})
}

func checkScans(ctx context.Context, m member) error {
	return m.forEachLength(func(local []uint64) error {
		n := len(local)
		gotInclusive, gotExclusive, expected := newPoisonedBuffer(n), newPoisonedBuffer(n), m.sumInputs(m.rank, 0, n)
		// Both scans are in progress concurrently.
		inclusive := weft.StartScan(m.team, gotInclusive, local, weft.Sum)
		exclusive := weft.StartExclusiveScan(m.team, gotExclusive, local, weft.Sum)
		expectedExclusive := slices.Clone(expected)
		if m.rank == 0 {
			expectedExclusive = newPoisonedBuffer(n)
		}
		for i, value := range local {
			expected[i] += value
		}
		return errors.Join(waitAndCompare(ctx, inclusive, gotInclusive, expected),
			waitAndCompare(ctx, exclusive, gotExclusive, expectedExclusive))
	})
}

// An affine is the function x → Scale×x + Shift. Composition does not commute.
type affine struct{ Scale, Shift uint64 }

func (f affine) then(g affine) affine { return affine{g.Scale * f.Scale, g.Scale*f.Shift + g.Shift} }

func checkNonCommutative(ctx context.Context, m member) error {
	const n = 100
	var local []affine
	expected := slices.Repeat([]affine{{Scale: 1}}, n)
	for rank := range m.size {
		for i, value := range m.inputValues(rank, 1, n+1) {
			f := affine{value | 1, value >> 7}
			expected[i] = expected[i].then(f)
			if rank == m.rank {
				local = append(local, f)
			}
		}
	}
	return waitAndCompare(ctx, weft.NewOperator("chain", affine.then).StartAllreduce(m.team, local, local), local, expected)
}

// checkReproducibleSum sums floats whose rounding depends on the order of addition. The result's bits
// must not depend on the rank, the vector length or the element index.
func checkReproducibleSum(ctx context.Context, m member) error {
	const n = 7
	termsOf := func(rank int) (terms []float64) {
		for _, value := range m.inputValues(rank, 1, n+1) {
			terms = append(terms, math.Ldexp(float64(int64(value)), int(value%8)-70))
		}
		return terms
	}
	terms, expected := termsOf(m.rank), make([]float64, n)
	for i := range terms {
		if err := weft.WaitAll(ctx, weft.StartAllreduce(m.team, expected[i:i+1], terms[i:i+1], weft.Sum)); err != nil {
			return err
		}
	}
	if err := weft.Broadcast(ctx, m.team, expected, 0); err != nil {
		return err
	}
	residual := slices.Clone(expected)
	for rank := range m.size {
		for i, term := range termsOf(rank) {
			residual[i] -= term
		}
	}
	if i := slices.IndexFunc(residual, func(x float64) bool { return !(math.Abs(x) < 1e-9) }); i >= 0 {
		return fmt.Errorf("element %d is %v, which is %v from the sum", i, expected[i], residual[i])
	}
	for _, repeats := range []int{1, 50, largeCount / n} {
		got := slices.Repeat(terms, repeats)
		request := weft.StartAllreduce(m.team, got, got, weft.Sum)
		if err := waitAndCompare(ctx, request, got, slices.Repeat(expected, repeats)); err != nil {
			return err
		}
	}
	return nil
}

// referenceOperators models the reduction operators on small integers, which every type represents exactly.
var referenceOperators = map[weft.Op]func(x, y int) int{
	weft.Sum:        func(x, y int) int { return x + y },
	weft.Prod:       func(x, y int) int { return x * y },
	weft.Min:        func(x, y int) int { return min(x, y) },
	weft.Max:        func(x, y int) int { return max(x, y) },
	weft.And:        func(x, y int) int { return x & y },
	weft.Or:         func(x, y int) int { return x | y },
	weft.Xor:        func(x, y int) int { return x ^ y },
	weft.LogicalAnd: func(x, y int) int { return min(x, y, 1) },
	weft.LogicalOr:  func(x, y int) int { return min(x|y, 1) },
	weft.LogicalXor: func(x, y int) int { return min(x, 1) ^ min(y, 1) },
}

// A reducibleType runs a reduction on one type, and reports whether the type supports the operator.
type reducibleType func(ctx context.Context, m member, op weft.Op, terms, results []int) (fits bool, err error)

var reducibleTypes = []reducibleType{
	newBuiltinType[int8](), newBuiltinType[int16](), newBuiltinType[int32](), newBuiltinType[int64](),
	newBuiltinType[uint8](), newBuiltinType[uint16](), newBuiltinType[uint32](), newBuiltinType[uint64](),
	newBuiltinType[float32](), newBuiltinType[float64](),
	newReducibleType(func(x int) weft.Int128 { return weft.Int128Of(int64(x)) }),
	newReducibleType(func(x int) weft.Uint128 { return weft.Uint128Of(uint64(x)) }),
	newReducibleType(func(x int) weft.Float16 { return weft.Float16Of(float32(x)) }),
	newReducibleType(func(x int) weft.BFloat16 { return weft.BFloat16Of(float32(x)) }),
	newReducibleType(func(x int) weft.Float80 { return weft.Float80Of(float64(x)) }),
	newReducibleType(func(x int) complex64 { return complex(float32(x), 0) }),
	newReducibleType(func(x int) complex128 { return complex(float64(x), 0) }),
	newReducibleType(func(x int) weft.Complex80 { return weft.Complex80Of(complex(float64(x), 0)) }),
	newReducibleType(newLocated[int32]), newReducibleType(newLocated[int64]),
	newReducibleType(newLocated[uint32]), newReducibleType(newLocated[uint64]),
	newReducibleType(newLocated[float32]), newReducibleType(newLocated[float64]),
}

// validReductions counts the pairs: ten integer types, five real, three complex and six with a location.
const validReductions = 10*10 + 5*7 + 3*5 + 6*2

func newBuiltinType[T int8 | int16 | int32 | int64 | uint8 | uint16 | uint32 | uint64 | float32 | float64]() reducibleType {
	return newReducibleType(func(x int) T { return T(x) })
}

func newLocated[T int32 | int64 | uint32 | uint64 | float32 | float64](x int) weft.Located[T] {
	return weft.Located[T]{Value: T(x), Index: -x}
}

func newReducibleType[T weft.Number](of func(int) T) reducibleType {
	return func(ctx context.Context, m member, op weft.Op, terms, results []int) (bool, error) {
		var local, expected []T
		supported := weft.CanReduce[T](op)
		for i := range terms {
			local = append(local, of(terms[i]))
			expected = append(expected, of(results[i]))
		}
		err := waitAndCompare(ctx, weft.StartAllreduce(m.team, local, local, op), local, expected)
		switch {
		case !supported && errors.Is(err, errors.ErrUnsupported):
			return false, nil
		case !supported:
			return false, newUnexpectedError(fmt.Sprintf("%v on %T", op, of(0)), err, errors.ErrUnsupported)
		case err != nil:
			return true, fmt.Errorf("%v on %T: %w", op, of(0), err)
		}
		return true, nil
	}
}

// smallTerms returns this member's input and the expected result. Only the first, middle and last
// members contribute values above 1, so that the result overflows no type.
func (m member) smallTerms(op weft.Op, combine func(x, y int) int) (local, results []int) {
	const n = 67
	for rank := range m.size {
		terms := make([]int, n)
		if rank == 0 || rank == m.size/2 || rank == m.size-1 {
			for i, value := range m.inputValues(rank, 1, n+1) {
				terms[i] = int(value % 5)
			}
		} else if op != weft.Sum {
			terms = slices.Repeat([]int{1}, n)
		}
		if rank == m.rank {
			local = slices.Clone(terms)
		}
		for i, term := range terms {
			if rank > 0 {
				terms[i] = combine(results[i], term)
			} else if op >= weft.LogicalAnd {
				terms[i] = min(term, 1)
			}
		}
		results = terms
	}
	return local, results
}

func checkAllReductions(ctx context.Context, t *caseRun) error {
	return t.inGroup(ctx, 0, t.team.Size(), 1, func(ctx context.Context, m member) error {
		valid := 0
		for op := weft.Sum; op <= weft.SwapIfEqual; op++ {
			var terms, results []int
			if combine := referenceOperators[op]; combine != nil {
				terms, results = m.smallTerms(op, combine)
			}
			for _, try := range reducibleTypes {
				if supported, err := try(ctx, m, op, terms, results); err != nil {
					return err
				} else if supported {
					valid++
				}
			}
		}
		if valid != validReductions {
			return fmt.Errorf("CanReduce allows %d pairs, expected %d", valid, validReductions)
		}
		t.detail = fmt.Sprintf("%d pairs", valid)
		return nil
	})
}
