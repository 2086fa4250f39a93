package weft_test

import (
	"cmp"
	"context"
	"fmt"

	"github.com/weft/weft"
)

func ExampleArray() {
	weft.Main(func(ctx context.Context, world *weft.Team) error {
		array, err := weft.NewArray[int](ctx, world, 4)
		if err != nil {
			return err
		}
		next := array.At((world.Rank() + 1) % world.Size())
		if err := next.Put(ctx, 1, []int{7, 8}); err != nil {
			return err
		}
		// After the barrier, every rank's put has completed.
		if err := world.Barrier(ctx); err != nil {
			return err
		}
		fmt.Println(array.Local())
		return array.Close(ctx)
	})
	// Output: [0 7 8 0]
}

func ExampleFetch() {
	weft.Main(func(ctx context.Context, world *weft.Team) error {
		counter, err := weft.NewArray[int64](ctx, world, 1)
		if err != nil {
			return err
		}
		// Every rank gets a different ticket; rank 0 makes no matching call.
		ticket, err := weft.Fetch(ctx, counter.At(0), 0, weft.Sum, 1)
		if err != nil {
			return err
		}
		fmt.Println("ticket", ticket)
		return counter.Close(ctx)
	})
	// Output: ticket 0
}

func ExampleWatch() {
	weft.Main(func(ctx context.Context, world *weft.Team) error {
		data, dataErr := weft.NewArray[byte](ctx, world, 5)
		flags, flagsErr := weft.NewArray[uint64](ctx, world, 1)
		if err := cmp.Or(dataErr, flagsErr); err != nil {
			return err
		}
		next := (world.Rank() + 1) % world.Size()
		ready := weft.Signal{Words: flags.At(next), Op: weft.Write, Operand: 1}
		if err := data.At(next).PutSignal(ctx, 0, []byte("hello"), ready); err != nil {
			return err
		}
		if _, err := weft.Watch(ctx, flags.At(world.Rank()), 0, func(flag uint64) bool { return flag == 1 }); err != nil {
			return err
		}
		fmt.Printf("%s\n", data.Local())
		return nil
	})
	// Output: hello
}

func ExampleStrided() {
	weft.Main(func(ctx context.Context, world *weft.Team) error {
		const rows, columns = 3, 4
		matrix, err := weft.NewArray[int](ctx, world, rows*columns)
		if err != nil {
			return err
		}
		column := weft.Strided(1, weft.Dim{Count: rows, Stride: columns})
		err = matrix.At(world.Rank()).PutLayout(ctx, column, []int{1, 2, 3}, weft.Layout{})
		fmt.Println(matrix.Local())
		return err
	})
	// Output: [0 1 0 0 0 2 0 0 0 3 0 0]
}

// Each rank lets the next one read a slice that it already has.
func ExampleSegment() {
	weft.Main(func(ctx context.Context, world *weft.Team) error {
		segment, err := weft.SegmentOf([]int32{2, 3, 5, 7})
		if err != nil {
			return err
		}
		key, err := world.Endpoint().Bind(segment, weft.Readable)
		if err != nil {
			return err
		}
		if err := world.Publish(ctx, key); err != nil {
			return err
		}
		owner := world.Peer((world.Rank() + world.Size() - 1) % world.Size())
		prime, err := weft.RemoteAt[int32](owner, owner.Keys()[0], 0).GetValue(ctx, 3)
		fmt.Println(prime)
		// Close does not wait for other ranks, so the barrier lets the readers finish.
		return cmp.Or(err, world.Barrier(ctx), segment.Close())
	})
	// Output: 7
}
