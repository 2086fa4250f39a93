package check

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/weft/weft"
)

const (
	// batchSize is the maximum number of elements that are initialized and verified together.
	batchSize = 256
	// arraySize is odd, so that the narrow types end in the middle of a word.
	arraySize = 37
)

// A batch applies one atomic to each of a range of elements in the partner's segment. The guard
// elements on both sides of the range must not change.
type batch[T weft.Number] struct {
	atomicTest
	number numberType[T]
	remote weft.Remote[T]
	// targets includes the two guard elements.
	targets, operands, compares, old []T
}

// runAtomics runs an operator on an array and then, timed, on single elements. If AtomicLimit
// reports the operator as unsupported for T, every call must reject it.
func (n numberType[T]) runAtomics(ctx context.Context, p atomicTest) (limit int, elapsed time.Duration, err error) {
	limit = weft.AtomicLimit[T](p.class, p.op.op)
	b := &batch[T]{atomicTest: p, number: n, remote: weft.RemoteAt[T](p.partner, p.key, 0)}
	switch supported := p.op.supports(p.class, n.traits); {
	case supported && limit < arraySize || !supported && limit != 0:
		return 0, 0, fmt.Errorf("AtomicLimit is %d, but the model says supported=%t", limit, supported)
	case !supported:
		return 0, 0, b.verifyRejected(ctx)
	}
	_, err = b.run(ctx, arraySize, b.applyToArray)
	for remaining := p.Iters; remaining > 0 && err == nil; remaining -= batchSize {
		var duration time.Duration
		duration, err = b.run(ctx, min(remaining, batchSize), b.applyToElements)
		elapsed += duration
	}
	return limit, elapsed, err
}

func (b *batch[T]) randomize(count int) {
	values := func(count int) []T {
		drawn := make([]T, count)
		for i := range drawn {
			drawn[i] = b.number.fromModel(b.number.randomValue(b.random))
		}
		return drawn
	}
	b.targets, b.operands, b.compares, b.old = values(count+2), values(count), values(count), values(count)
	for i := 0; i < count; i += 3 {
		b.compares[i] = b.targets[1+i]
	}
}

// run initializes count elements, then times and verifies calls.
func (b *batch[T]) run(ctx context.Context, count int, calls func(context.Context) error) (time.Duration, error) {
	b.randomize(count)
	if err := b.remote.Put(ctx, 0, b.targets); err != nil {
		return 0, err
	}
	start := time.Now()
	if err := calls(ctx); err != nil {
		return 0, err
	}
	if err := b.partner.Flush(ctx); err != nil {
		return 0, err
	}
	elapsed := time.Since(start)
	if !b.Verify {
		return elapsed, nil
	}
	return elapsed, b.verify(ctx)
}

func (b *batch[T]) applyToArray(ctx context.Context) error {
	switch {
	case b.class == weft.Comparing:
		return weft.CompareAll(ctx, b.remote, 1, b.op.op, b.compares, b.operands, b.old)
	case b.class == weft.Fetching:
		return weft.FetchAll(ctx, b.remote, 1, b.op.op, b.operands, b.old)
	case b.Delivery:
		return weft.WaitAll(ctx, weft.StartUpdateAll(b.remote, 1, b.op.op, b.operands))
	}
	return weft.UpdateAll(ctx, b.remote, 1, b.op.op, b.operands)
}

func (b *batch[T]) applyToElements(ctx context.Context) (err error) {
	for i := 0; i < len(b.operands) && err == nil; i++ {
		switch {
		case b.class == weft.Comparing:
			b.old[i], err = weft.Compare(ctx, b.remote, 1+i, b.op.op, b.compares[i], b.operands[i])
		case b.class == weft.Fetching:
			b.old[i], err = weft.Fetch(ctx, b.remote, 1+i, b.op.op, b.operands[i])
		case b.Delivery:
			_, err = weft.StartUpdateAll(b.remote, 1+i, b.op.op, b.operands[i:i+1]).Wait(ctx)
		default:
			err = weft.Update(ctx, b.remote, 1+i, b.op.op, b.operands[i])
		}
	}
	return err
}

func (b *batch[T]) verify(ctx context.Context) error {
	after, value := make([]T, len(b.targets)), b.number.toModel
	if err := b.remote.Get(ctx, after, 0); err != nil {
		return err
	}
	if last := len(after) - 1; after[0] != b.targets[0] || after[last] != b.targets[last] {
		return errors.New("a guard element next to the targets changed")
	}
	for i, operand := range b.operands {
		before, got := b.targets[1+i], after[1+i]
		if expected := b.op.apply(value(before), value(operand), value(b.compares[i])); value(got) != expected {
			return fmt.Errorf("target %v, operand %v and compare operand %v produced %v, expected %v",
				before, operand, b.compares[i], got, b.number.fromModel(expected))
		}
		if b.class != weft.Updating && value(b.old[i]) != value(before) {
			return fmt.Errorf("the old value is %v, expected %v", b.old[i], before)
		}
	}
	return nil
}

func (b *batch[T]) verifyRejected(ctx context.Context) error {
	b.randomize(1)
	for _, err := range []error{b.applyToArray(ctx), b.applyToElements(ctx)} {
		if !errors.Is(err, errors.ErrUnsupported) {
			return newUnexpectedError("an invalid pair", err, errors.ErrUnsupported)
		}
	}
	return nil
}
