package pmix_test

import (
	"context"
	"fmt"

	"github.com/weft/weft"
	"github.com/weft/weft/pmix"
)

// Under "srun --mpi=pmix -n 8" this is one of 8 ranks. With no launcher it is a job of one, and loads no library.
func ExampleBootstrap() {
	weft.Main(func(_ context.Context, world *weft.Team) error {
		fmt.Println("rank", world.Rank(), "of", world.Size())
		return nil
	}, pmix.Bootstrap())
	// Output: rank 0 of 1
}
