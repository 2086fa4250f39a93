package main

import (
	"context"
	"fmt"
	"io"
	"strings"
	"testing"

	"github.com/weft/weft"
	"github.com/weft/weft/wefttest"
)

func requireVerified(t *testing.T, name string, ranks int, opts ...weft.Option) {
	t.Run(fmt.Sprintf("class %s on %d ranks", name, ranks), func(t *testing.T) {
		var out strings.Builder
		wefttest.Run(t, ranks, func(ctx context.Context, world *weft.Team) error { return run(ctx, world, classes[name], &out) }, opts...)
		if !strings.Contains(out.String(), "all 50 published values match") {
			t.Errorf("the output is\n%s", &out)
		}
	})
}

func TestPublishedValues(t *testing.T) {
	for _, ranks := range []int{1, 2, 7} {
		requireVerified(t, "S", ranks)
	}
	requireVerified(t, "S", 4, weft.WithTransport("tcp"))
	requireVerified(t, "W", 3)
}

func TestWrongPositionIsDetected(t *testing.T) {
	c := classes["S"]
	c.probes[3].rank++
	wefttest.Run(t, 2, func(ctx context.Context, world *weft.Team) error {
		got := fmt.Sprint(run(ctx, world, c, io.Discard))
		if !strings.Contains(got, "key 62548 has position 64916, but NAS gives 64917") {
			return fmt.Errorf("run returned %s", got)
		}
		return nil
	})
}

func TestWrongOrderIsDetected(t *testing.T) {
	unsorted := [][]int32{{4, 1}, {3}, {2}}
	for _, c := range []struct {
		sorted   [][]int32
		expected string
	}{
		{[][]int32{{1, 2}, {}, {3, 4}}, "<nil>"},
		{[][]int32{{1, 2}, {}, {4, 3}}, "out of order"},
		{[][]int32{{1, 3}, {}, {2, 4}}, "out of order"},
		{[][]int32{{1, 1}, {}, {4, 4}}, "not a permutation of the input"},
		{[][]int32{{0, 1, 2}, {}, {3, 4}}, "not a permutation of the input"},
	} {
		wefttest.Run(t, 3, func(ctx context.Context, world *weft.Team) error {
			got := fmt.Sprint(checkOrder(ctx, world, unsorted[world.Rank()], c.sorted[world.Rank()]))
			if !strings.Contains(got, c.expected) {
				return fmt.Errorf("%v gave %s, expected %q", c.sorted, got, c.expected)
			}
			return nil
		})
	}
}
