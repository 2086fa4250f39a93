package bench

import "testing"

func TestEveryLayoutBenchmarkRuns(t *testing.T) {
	plan, err := Plan(LayoutNames(), []int{24})
	if err != nil {
		t.Fatal(err)
	}
	requireResults(t, 3, plan)
}
