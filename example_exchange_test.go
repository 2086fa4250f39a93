package weft_test

import (
	"context"
	"fmt"
	"sync"

	"github.com/weft/weft"
	"github.com/weft/weft/cartesian"
)

// A halo exchange on a periodic 2-D grid. With one rank, each neighbor is the rank itself.
func ExampleNewExchange() {
	weft.Main(func(ctx context.Context, world *weft.Team) error {
		grid, err := cartesian.New(ctx, world, []int{0, 0}, []bool{true, true})
		if err != nil {
			return err
		}
		shape, cells := []int{4, 4}, []int{
			0, 0, 0, 0,
			0, 1, 2, 0,
			0, 3, 4, 0,
			0, 0, 0, 0,
		}
		var parts []weft.Part
		for dim := range shape {
			for _, direction := range []int{-1, 1} {
				from, to := grid.Shift(dim, direction)
				ghost, edge := weft.Faces(shape, 1, dim, direction)
				parts = append(parts, weft.RecvPart(from, cells, ghost), weft.SendPart(to, cells, edge))
			}
		}
		halo, err := weft.NewExchange(ctx, world, parts...)
		if err != nil {
			return err
		}
		halo.Start()
		if err := halo.Wait(ctx); err != nil {
			return err
		}
		fmt.Println(cells[:4], cells[4:8], cells[8:12], cells[12:])
		return halo.Close()
	})
	// Output: [0 3 4 0] [2 1 2 1] [4 3 4 3] [0 1 2 0]
}

// Each goroutine sends its block of a slice to the next rank as soon as it has computed it.
func ExampleExchange_Ready() {
	weft.Main(func(ctx context.Context, world *weft.Team) error {
		const blocks, blockLen = 3, 2
		next, previous := world.Peer((world.Rank()+1)%world.Size()), world.Peer((world.Rank()+world.Size()-1)%world.Size())
		dst, src := make([]int, blocks*blockLen), make([]int, blocks*blockLen)
		parts := make([]weft.Part, 2*blocks)
		for i := range blocks {
			block := weft.Indexed(blockLen, i*blockLen)
			parts[i], parts[blocks+i] = weft.SendPart(next, src, block), weft.RecvPart(previous, dst, block)
		}
		exchange, err := weft.NewExchange(ctx, world, parts...)
		if err != nil {
			return err
		}
		var workers sync.WaitGroup
		for i := range blocks {
			workers.Go(func() {
				src[i*blockLen], src[i*blockLen+1] = i, i*i
				exchange.Ready(i)
			})
		}
		workers.Wait()
		exchange.Start()
		if err := exchange.Wait(ctx); err != nil {
			return err
		}
		fmt.Println(dst)
		return exchange.Close()
	})
	// Output: [0 0 1 1 2 4]
}
