package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/weft/weft"
	"github.com/weft/weft/wefttest"
)

// train returns the final accuracy on held-out samples, in percent.
func train(t *testing.T, ranks int, s settings, opts ...weft.Option) (correct float64) {
	var out strings.Builder
	wefttest.Run(t, ranks, func(ctx context.Context, world *weft.Team) error { return run(ctx, world, s, &out) }, opts...)
	report := out.String()
	_, err := fmt.Sscanf(report[strings.LastIndex(report, "step "):], "step %d: loss %f, %f%% correct", new(int), new(float64), &correct)
	if err != nil || !strings.Contains(report, "match a serial run") {
		t.Fatalf("%v in the output\n%s", err, report)
	}
	return correct
}

func TestTrainingLearnsTheSpirals(t *testing.T) {
	if correct := train(t, 3, settings{steps: 400, batch: 64, width: 24}); correct < 95 {
		t.Errorf("%.1f%% are correct", correct)
	}
}

// The last has ranks with no samples.
func TestAccuracyIsIndependentOfRankCount(t *testing.T) {
	s := settings{steps: 5, batch: 6, width: 16}
	serial := train(t, 1, s)
	for _, ranks := range []int{2, 4, 7} {
		if correct := train(t, ranks, s, weft.WithTransport("tcp")); math.Abs(correct-serial) > 0.5 {
			t.Errorf("%d ranks get %.1f%% correct, and one gets %.1f%%", ranks, correct, serial)
		}
	}
}

func TestFailuresDoNotChangeTheWeights(t *testing.T) {
	// In each generation, some ranks fail in one step. The neighbors 1 and 2 lose a state, and force a restart from step 0.
	failures := []struct {
		step  int
		ranks []int
	}{{30, []int{0}}, {41, []int{1, 3}}, {65, []int{1, 2}}, {25, []int{3}}}
	errInjected := errors.New("injected failure")
	getReport := func(failureCount int) string {
		s := settings{steps: 70, batch: 16, width: 8}
		s.injectFailure = func(team *weft.Team, step int) error {
			if g := team.Generation(); g >= failureCount || step != failures[g].step || !slices.Contains(failures[g].ranks, team.Rank()) {
				return nil
			}
			canceled, cancel := context.WithCancel(t.Context())
			cancel()
			_ = team.Endpoint().Close(canceled)
			return errInjected
		}
		report, err := os.Create(filepath.Join(t.TempDir(), "report"))
		if err != nil {
			t.Fatal(err)
		}
		defer report.Close() //nolint:errcheck // it is read first
		wefttest.Run(t, 4, func(ctx context.Context, world *weft.Team) error {
			if err := run(ctx, world, s, report); !errors.Is(err, errInjected) {
				return err
			}
			return nil
		})
		text, _ := os.ReadFile(report.Name())
		return string(text)
	}
	digest := regexp.MustCompile(`digest \w+`).FindString(getReport(0))
	actual := getReport(len(failures))
	for _, expected := range []string{digest + "\n", "generation 1 resumes after 20 steps", "generation 4 resumes after 20 steps"} {
		if digest == "" || !strings.Contains(actual, expected) {
			t.Errorf("the output lacks %q:\n%s", expected, actual)
		}
	}
}

func TestGradientMatchesFiniteDifferences(t *testing.T) {
	n, b := newNetwork(8), newBatch(1, 4, 0, 1)
	loss, deltas, _ := b.computeLoss(n.forward(b.points))
	for _, l := range slices.Backward(n) {
		deltas = l.backward(deltas)
	}
	const epsilon = 1e-3
	for i, l := range n {
		for j, weight := range l.weights {
			l.weights[j] += epsilon
			perturbed, _, _ := b.computeLoss(n.forward(b.points))
			l.weights[j] = weight
			if expected := (perturbed - loss) / epsilon; math.Abs(expected-float64(l.gradient[j])) > 0.02 {
				t.Errorf("layer %d, weight %d has the gradient %g, expected %g", i, j, l.gradient[j], expected)
			}
		}
	}
}

func TestFaultsAreDetected(t *testing.T) {
	wefttest.Run(t, 2, func(ctx context.Context, world *weft.Team) error {
		n := newNetwork(8)
		// Both ranks take the same half of the batch.
		if err := weft.WaitAll(ctx, startGradients(world, n, newBatch(1, 64, 0, 2))...); err != nil {
			return err
		}
		if got := fmt.Sprint(compareWithSerial(n, newBatch(1, 64, 0, 1))); !strings.Contains(got, "in a serial run") {
			t.Errorf("a wrong gradient gave %s", got)
		}
		last := &n[len(n)-1].weights[0]
		*last = math.Float32frombits(math.Float32bits(*last) + uint32(world.Rank()))
		if err := compareWeights(ctx, world, n); (err != nil) != (world.Rank() == 1) {
			t.Errorf("a wrong last bit gave %v on rank %d", err, world.Rank())
		}
		return nil
	})
}

func TestInvalidSettingsAreRejected(t *testing.T) {
	for expected, s := range map[string]settings{
		"-steps is 0":    {steps: 0, batch: 1, width: 1},
		"-batch is -1":   {steps: 1, batch: -1, width: 1},
		"-width is 9999": {steps: 1, batch: 1, width: 9999},
	} {
		if err := run(t.Context(), nil, s, io.Discard); err == nil || !strings.Contains(err.Error(), expected) {
			t.Errorf("got %v, expected %q", err, expected)
		}
	}
}
