package cuda_test

import (
	"context"
	"errors"
	"fmt"

	"github.com/weft/weft"
	"github.com/weft/weft/cuda"
)

// Each rank sums its gradients with the others', on a GPU if it has one.
func Example() {
	weft.Main(func(ctx context.Context, world *weft.Team) error {
		values := []float32{0.5, 1.5, 2.5}
		host := weft.OnHost(values)

		gradients := host
		if segment, err := world.Endpoint().NewDeviceSegment(0, 4*len(values)); err == nil {
			gradients = weft.OnDevice[float32](segment)
		} else if !errors.Is(err, errors.ErrUnsupported) {
			return err
		}

		// A kernel would write to segment.Address(), and segment.After(stream) would follow.
		if err := weft.CopyBuffer(ctx, gradients, host); err != nil {
			return err
		}
		if err := weft.AllreduceBuffer(ctx, world, gradients, gradients, weft.Sum); err != nil {
			return err
		}
		if err := weft.CopyBuffer(ctx, host, gradients); err != nil {
			return err
		}
		fmt.Println(values)
		return nil
	}, cuda.Memory())
	// Output: [0.5 1.5 2.5]
}
