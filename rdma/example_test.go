package rdma_test

import (
	"context"
	"fmt"

	"github.com/weft/weft"
	"github.com/weft/weft/rdma"
)

// The option is all that changes. Where there is no NIC, the program runs as it would without.
func ExampleTransport() {
	weft.Main(func(ctx context.Context, world *weft.Team) error {
		// A NIC accesses memory from Make with no copy.
		gradients, err := weft.Make[float32](world.Endpoint(), 1<<16)
		if err != nil {
			return err
		}
		gradients[0] = 1
		err = weft.Allreduce(ctx, world, gradients, gradients, weft.Sum)
		fmt.Println(gradients[0])
		return err
	}, rdma.Transport())
	// Output: 1
}
