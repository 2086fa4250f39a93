package ofi_test

import (
	"context"
	"fmt"

	"github.com/weft/weft"
	"github.com/weft/weft/ofi"
)

func ExampleTransport() {
	weft.Main(func(ctx context.Context, world *weft.Team) error {
		err := world.Barrier(ctx)
		next := world.Peer((world.Rank() + 1) % world.Size())
		fmt.Println("the next rank is reached by", next.Stats().Transport)
		return err
	}, ofi.Transport())
}
