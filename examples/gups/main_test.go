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

func TestGups(t *testing.T) {
	// Blocks that are whole, even, uneven, and fewer than the ranks.
	for _, c := range []struct{ ranks, logSize int }{{1, 10}, {4, 12}, {3, 12}, {7, 3}} {
		for _, transport := range []string{"auto", "tcp"} {
			t.Run(fmt.Sprintf("2^%d words on %d ranks over %s", c.logSize, c.ranks, transport), func(t *testing.T) {
				var out strings.Builder
				wefttest.Run(t, c.ranks, func(ctx context.Context, world *weft.Team) error {
					return run(ctx, world, c.logSize, &out)
				}, weft.WithTransport(transport))
				got := out.String()
				if !strings.Contains(got, "GUP/s") || !strings.Contains(got, fmt.Sprintf("all %d words are correct", 1<<c.logSize)) {
					t.Errorf("the output is\n%s", got)
				}
			})
		}
	}
}

func TestOneWrongWordIsDetected(t *testing.T) {
	wefttest.Run(t, 2, func(ctx context.Context, world *weft.Team) error {
		table, err := newTable(ctx, world, 256)
		if err != nil {
			return err
		}
		if err := table.update(ctx, world); err != nil {
			return err
		}
		table.Local()[5] ^= uint64(world.Rank())
		if got := fmt.Sprint(table.verify(ctx, world)); got != "1 of 256 words are wrong" {
			t.Errorf("verify returned %s", got)
		}
		return nil
	})
}

func TestTheStreamHasTheBenchmarksPeriod(t *testing.T) {
	const period = 1317624576693539401
	if randomAt(period) != 1 || randomAt(64) != 7 {
		t.Errorf("the stream has %#x after one period, and %#x after 64 steps", randomAt(period), randomAt(64))
	}
}

func TestInvalidSizeIsRejected(t *testing.T) {
	if err := run(t.Context(), nil, 41, io.Discard); err == nil || !strings.Contains(err.Error(), "-log-size is 41") {
		t.Errorf("got %v", err)
	}
}
