package weft_test

import (
	"context"
	"errors"
	"fmt"

	"github.com/weft/weft"
)

func ExampleAllgatherV() {
	weft.Main(func(ctx context.Context, world *weft.Team) error {
		local := fmt.Appendf(nil, "[rank %d]", world.Rank())
		counts := make([]int, world.Size())
		if err := weft.Allgather(ctx, world, counts, []int{len(local)}); err != nil {
			return err
		}
		total := 0
		for _, count := range counts {
			total += count
		}
		all := make([]byte, total)
		err := weft.AllgatherV(ctx, world, all, local, counts)
		fmt.Printf("%s\n", all)
		return err
	})
	// Output: [rank 0]
}

func ExampleLocated() {
	weft.Main(func(ctx context.Context, world *weft.Team) error {
		worst := []weft.Located[float64]{{Value: 0.25 / float64(1+world.Rank()), Index: world.Rank()}}
		err := weft.Allreduce(ctx, world, worst, worst, weft.Max)
		fmt.Println("the largest error is", worst[0].Value, "on rank", worst[0].Index)
		return err
	})
	// Output: the largest error is 0.25 on rank 0
}

func ExampleOperator() {
	type interval struct{ Low, High float64 }
	hull := weft.NewOperator("hull", func(a, b interval) interval {
		return interval{min(a.Low, b.Low), max(a.High, b.High)}
	})
	weft.Main(func(ctx context.Context, world *weft.Team) error {
		extent := []interval{{float64(world.Rank()), float64(world.Rank() + 1)}}
		err := hull.Allreduce(ctx, world, extent, extent)
		fmt.Println(extent[0])
		return err
	})
	// Output: {0 1}
}

func ExampleTeam_Split() {
	weft.Main(func(ctx context.Context, world *weft.Team) error {
		const columns = 4
		row, err := world.Split(ctx, world.Rank()/columns, world.Rank()%columns)
		if err != nil {
			return err
		}
		fmt.Printf("rank %d of the %d in its row\n", row.Rank(), row.Size())
		return row.Close(ctx)
	})
	// Output: rank 0 of the 1 in its row
}

func ExampleGroup() {
	weft.Main(func(ctx context.Context, world *weft.Team) error {
		even := world.Range(0, world.Size(), 2)
		team, err := even.Join(ctx)
		if team == nil {
			return err // which is nil on the odd ranks
		}
		fmt.Println("a team of the ranks", even.Ranks())
		return team.Close(ctx)
	})
	// Output: a team of the ranks [0]
}

// Under "weft run --keep-going", this counts the ranks however many fail.
func ExampleTeam_Shrink() {
	weft.Main(func(ctx context.Context, team *weft.Team) error {
		for {
			count := []int{1}
			err := weft.Allreduce(ctx, team, count, count, weft.Sum)
			if _, lost := errors.AsType[*weft.PeerError](err); !lost {
				fmt.Println("ranks left:", count[0])
				return err
			}
			if team, err = team.Shrink(ctx); err != nil {
				return err
			}
		}
	})
	// Output: ranks left: 1
}
