package bench

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/weft/weft"
	"github.com/weft/weft/internal/raw"
	"github.com/weft/weft/wefttest"
)

func TestEveryBenchmarkRuns(t *testing.T) {
	// The larger size is past inPlaceBytes, and a third rank is idle in the two-rank benchmarks.
	plan, err := Plan(slices.Concat(GridNames(), HaloNames(), []string{Calls}), []int{8, 8 << 10})
	if err != nil {
		t.Fatal(err)
	}
	plan = slices.DeleteFunc(plan, func(c Case) bool { return c.Benchmark == Startup || c.Goroutines > 100 })
	for _, ranks := range []int{2, 3} {
		t.Run(fmt.Sprint(ranks, " ranks"), func(t *testing.T) { requireResults(t, ranks, plan) })
	}
}

// requireResults runs the cases of plan, and checks that each has a result.
func requireResults(t *testing.T, ranks int, plan []Case) {
	var results []Result
	wefttest.Run(t, ranks, func(ctx context.Context, world *weft.Team) error {
		return Run(ctx, world, plan, 0, func(r Result) error {
			results = append(results, r)
			return nil
		})
	})
	if len(results) != len(plan) {
		t.Fatalf("got %d results for %d cases", len(results), len(plan))
	}
	for i, expected := range plan {
		expected.Ranks = ranks
		if got := results[i]; got.Case != expected || got.Nanoseconds <= 0 || got.Allocs == nil {
			t.Errorf("got %+v for %v", got, expected)
		}
	}
}

// A run's buffers are only as long as its cases need.
func TestEveryBenchmarkRunsAtTheMinimumSize(t *testing.T) {
	plan, err := Plan(append(GridNames(), Calls), []int{8})
	if err != nil {
		t.Fatal(err)
	}
	plan = slices.DeleteFunc(plan, func(c Case) bool { return c.Benchmark == Startup || c.Goroutines > 1 })
	wefttest.Run(t, 2, func(ctx context.Context, world *weft.Team) error {
		for i := range plan {
			if err := Run(ctx, world, plan[i:i+1], 0, func(Result) error { return nil }); err != nil {
				return err
			}
		}
		return nil
	})
}

func TestRunNeedsTwoRanks(t *testing.T) {
	wefttest.Run(t, 1, func(ctx context.Context, world *weft.Team) error {
		if err := Run(ctx, world, nil, 0, nil); err == nil || !strings.Contains(err.Error(), "at least 2 ranks") {
			t.Errorf("got %v", err)
		}
		return nil
	})
}

func TestPlan(t *testing.T) {
	got, err := Plan([]string{"barrier", "stream", "pingpong"}, []int{8, maxBytes})
	expected := []Case{
		{Benchmark: "pingpong", Bytes: 8}, {Benchmark: "pingpong", Bytes: maxBytes},
		{Benchmark: "stream", Bytes: 8}, {Benchmark: "barrier"},
	}
	if err != nil || !slices.Equal(got, expected) {
		t.Errorf("got %v, %v; expected %v", got, err, expected)
	}
}

func TestPlanNamesBadInput(t *testing.T) {
	for _, test := range []struct {
		name     string
		size     int
		expected string
	}{
		{"ping", 8, `unknown benchmark case "ping": the cases are pingpong, stream`},
		{"pingpong", 0, "invalid size 0"},
		{"pingpong", -8, "invalid size -8"},
		{"pingpong", 12, "invalid size 12: expected a multiple of 8 bytes from 8 to 16777216"},
		{"pingpong", maxBytes + 8, "invalid size 16777224"},
		{"stream", maxBytes, "stream takes sizes of at most 1048576 bytes"},
	} {
		if _, err := Plan([]string{test.name}, []int{test.size}); err == nil || !strings.Contains(err.Error(), test.expected) {
			t.Errorf("%s, %d: got %v, expected %q", test.name, test.size, err, test.expected)
		}
	}
}

func TestPayloadTouchesOneWordOfEachLine(t *testing.T) {
	buf := newBuffer(2*lineWords + 1)
	if address := raw.Address(raw.Bytes(buf)); address%pageBytes != 0 {
		t.Errorf("the buffer starts at %#x", address)
	}
	expected := slices.Clone(buf)
	expected[0], expected[lineWords], expected[2*lineWords] = 0, 8, 16
	produce(buf)
	if sum := consume(buf); !slices.Equal(buf, expected) || sum != 8+16 {
		t.Errorf("got %v with sum %d, expected %v", buf, sum, expected)
	}
}

func TestPrinter(t *testing.T) {
	result := Result{Benchmark: "goroutines", Ranks: 2, Bytes: 64 << 10, Goroutines: 10, Nanoseconds: 999.7, Allocs: new(0.0)}
	printed := func(asJSON bool) string {
		var out strings.Builder
		p := Printer{Output: &out, JSON: asJSON}
		if err := p.PrintHeading(); err != nil {
			t.Fatal(err)
		}
		if err := p.Print(result); err != nil {
			t.Fatal(err)
		}
		return out.String()
	}
	const expected = "case ranks size time/op allocs/op goroutines 10 2 64 KiB 1 µs 0.00"
	if got := strings.Join(strings.Fields(printed(false)), " "); got != expected {
		t.Errorf("got %q, expected %q", got, expected)
	}
	var decoded Result
	if err := json.Unmarshal([]byte(printed(true)), &decoded); err != nil || decoded.Case != result.Case || decoded.Allocs == nil {
		t.Errorf("got %+v, %v", decoded, err)
	}
}
