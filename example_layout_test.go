package weft_test

import (
	"context"
	"fmt"

	"github.com/weft/weft"
)

func ExampleStartSendLayout() {
	weft.Main(func(ctx context.Context, world *weft.Team) error {
		self, shape, matrix := world.Peer(world.Rank()), []int{3, 3}, []int{1, 2, 3, 4, 5, 6, 7, 8, 9}
		firstColumn, lastColumn := weft.Subarray(shape, []int{0, 0}, []int{3, 1}), weft.Subarray(shape, []int{0, 2}, []int{3, 1})
		receive := weft.StartRecvLayout(self, 1, matrix, firstColumn)
		err := weft.WaitAll(ctx, weft.StartSendLayout(self, 1, matrix, lastColumn), receive)
		fmt.Println(matrix)
		return err
	})
	// Output: [3 2 3 6 5 6 9 8 9]
}

// This is MPI_Gatherv: each block has a count and a displacement.
func ExampleGatherLayout() {
	weft.Main(func(ctx context.Context, world *weft.Team) error {
		const count, pitch = 2, 4
		all, blocks := make([]int, pitch*world.Size()), make([]weft.Layout, world.Size())
		for rank := range blocks {
			blocks[rank] = weft.Vector(weft.Span{Index: rank*pitch + 1, Len: count})
		}
		err := weft.GatherLayout(ctx, world, all, blocks, []int{7, 8}, weft.Layout{}, 0)
		fmt.Println(all)
		return err
	})
	// Output: [0 7 8 0]
}

func ExampleAlltoallSparse() {
	weft.Main(func(ctx context.Context, world *weft.Team) error {
		outgoing := map[int][]int{}
		for _, key := range []int{12, 5, 40} {
			owner := key % world.Size()
			outgoing[owner] = append(outgoing[owner], key)
		}
		var incoming weft.Blocks[int]
		err := weft.AlltoallSparse(ctx, world, &incoming, outgoing)
		fmt.Println(incoming.Data, "from ranks", incoming.Ranks)
		return err
	})
	// Output: [12 5 40] from ranks [0]
}
