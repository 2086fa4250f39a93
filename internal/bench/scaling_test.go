package bench

import (
	"slices"
	"strings"
	"testing"
)

// The cases verify their own data. A third rank is idle in some, and a peer in the others.
func TestEveryScalingBenchmarkRuns(t *testing.T) {
	plan, err := Plan([]string{Scaling}, []int{1 << 10})
	if err == nil {
		plan, err = WithGoroutines(plan, []int{2})
	}
	if err != nil {
		t.Fatal(err)
	}
	requireResults(t, 3, plan)
}

func TestWithGoroutines(t *testing.T) {
	cases := []Case{{Benchmark: "a", Goroutines: 1}, {Benchmark: "a", Goroutines: 64}, {Benchmark: "b"}}
	expected := []Case{{Benchmark: "a", Goroutines: 3}, {Benchmark: "a", Goroutines: 5}, {Benchmark: "b"}}
	if got, err := WithGoroutines(cases, []int{3, 5}); err != nil || !slices.Equal(got, expected) {
		t.Errorf("got %v, %v; expected %v", got, err, expected)
	}
	if _, err := WithGoroutines(cases, []int{3, 0}); err == nil || !strings.Contains(err.Error(), "goroutine count 0") {
		t.Errorf("got %v for a count of 0", err)
	}
}

func TestTimeEchoRejectsAWrongResponse(t *testing.T) {
	for expected, corrupt := range map[string]func([]byte) []byte{
		"has 64 bytes, expected 128": func(response []byte) []byte { return response[:64] },
		"at offset 64": func(response []byte) []byte {
			response[64]++
			return response
		},
	} {
		_, err := TimeEcho(Case{Benchmark: "service", Bytes: 128, Goroutines: 1}, 0, func() EchoFunc {
			return func(request []byte) ([]byte, error) { return corrupt(slices.Clone(request)), nil }
		})
		if err == nil || !strings.Contains(err.Error(), expected) {
			t.Errorf("got %v, expected %q", err, expected)
		}
	}
}
