package check

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/weft/weft"
	"github.com/weft/weft/wefttest"
)

// runJob runs a job whose every rank must get expectedErr from Run, and returns its lines.
func runJob(t *testing.T, ranks int, configOf func(rank int) Config, expectedErr error, opts ...weft.Option) []string {
	t.Helper()
	var out strings.Builder
	wefttest.Run(t, ranks, func(ctx context.Context, world *weft.Team) error {
		if err := Run(ctx, world, configOf(world.Rank()), &out); !errors.Is(err, expectedErr) {
			return newUnexpectedError("Run", err, expectedErr)
		}
		return nil
	}, opts...)
	return strings.Split(strings.TrimSpace(out.String()), "\n")
}

func TestReportHasALinePerCase(t *testing.T) {
	// Only rank 0's seed counts.
	lines := runJob(t, 3, func(rank int) Config {
		return Config{Seed: uint64(7 + rank), Alltoall: DefaultAlltoall(), Atomics: DefaultAtomics()}
	}, nil)
	expected := []string{"ranks 3, seed 7"}
	for _, p := range programs {
		for _, c := range p.cases {
			if (Config{}).includes(p.name) {
				expected = append(expected, c.title)
			}
		}
	}
	if !slices.EqualFunc(lines, append(expected, "passed"), strings.Contains) {
		t.Errorf("the report is\n%s", strings.Join(lines, "\n"))
	}
}

func TestAlltoallSettings(t *testing.T) {
	for name, settings := range map[string]Alltoall{
		"polite replies": {Iters: 50, Order: Polite, Reply: true, MaxSize: weft.MaxReply},
		"hotspot steps":  {Iters: 50, Order: Hotspot, MinSize: 10, MaxSize: 200_000, StepSize: 30_000},
		"one fill value": {Iters: 1, MinSize: 5, MaxSize: 5, PayloadByte: new(byte(0xa5))},
		"progress":       {Iters: 50, MaxSize: 1, Progress: true},
	} {
		t.Run(name, func(t *testing.T) {
			lines := runJob(t, 3, func(int) Config { return Config{Program: "am-alltoall", Alltoall: settings} }, nil)
			expected := len(alltoallCases) + 2
			if settings.Progress {
				expected += 10 * len(alltoallCases)
			}
			if len(lines) != expected {
				t.Errorf("expected %d lines, but the report is\n%s", expected, strings.Join(lines, "\n"))
			}
		})
	}
}

func TestWrongDataFailsTheRun(t *testing.T) {
	lines := runJob(t, 3, func(rank int) Config {
		settings := Alltoall{Iters: 30, MinSize: 1, MaxSize: 100, PayloadByte: new(byte(rank / 2))}
		return Config{Program: "am-alltoall", Alltoall: settings}
	}, ErrFailed)
	if len(lines) != 4 || !strings.Contains(lines[2], "FAIL  rank ") || !strings.Contains(lines[2], "byte 0 of") || lines[3] != "failed" {
		t.Errorf("the report is\n%s", strings.Join(lines, "\n"))
	}
}

// Different seeds on the ranks simulate data corruption in the library.
func TestEveryCaseDetectsWrongData(t *testing.T) {
	for _, p := range programs {
		for _, c := range p.cases {
			// Package cuda has a driver to run the device program on.
			if p.name == "device" || strings.Contains(c.title, "no payload") || p.name == "atomics" ||
				p.name == "collectives" || p.name == "segment" && !strings.HasSuffix(c.title, " data") {
				continue
			}
			t.Run(c.title, func(t *testing.T) {
				wefttest.Run(t, 2, func(ctx context.Context, world *weft.Team) error {
					run := &caseRun{config: Config{Alltoall: DefaultAlltoall()}, out: io.Discard}
					run.pattern = newRandomPattern(uint64(world.Rank()))
					if got := fmt.Sprint(run.run(ctx, world, c)); !strings.Contains(got, ": byte ") {
						return fmt.Errorf("the case returned %s", got)
					}
					return nil
				})
			})
		}
	}
}

func TestFailureReachesBlockedRanks(t *testing.T) {
	blocking := testCase{run: func(ctx context.Context, t *caseRun) error {
		if t.team.Rank() == 2 {
			return errors.New("injected failure")
		}
		_, err := weft.Probe[byte](ctx, t.team.Any(), weft.AnyTag)
		return err
	}}
	wefttest.Run(t, 4, func(ctx context.Context, world *weft.Team) error {
		if got := fmt.Sprint(new(caseRun).run(ctx, world, blocking)); got != "rank 2: injected failure" {
			return fmt.Errorf("the case returned %s", got)
		}
		return nil
	})
}

func TestVerifierRejectsInvalidHeaders(t *testing.T) {
	in := &verifier{run: &caseRun{pattern: newRandomPattern(1)}, countBySender: []int{1}}
	for expected, h := range map[string][]byte{
		"has 15 bytes, expected 16":                   encodeHeader(1, 0)[1:],
		"rank 0 sent sequence number 0":               encodeHeader(0, 0),
		"rank 0 sent sequence number 2":               encodeHeader(2, 0),
		"message 1 from rank 0 has 0 bytes, expected": encodeHeader(1, 9),
	} {
		if err := in.verify(&weft.Message{Header: h}, 0); err == nil || !strings.Contains(err.Error(), expected) {
			t.Errorf("got %v, expected %q", err, expected)
		}
	}
}

func TestWrongStatusIsDetected(t *testing.T) {
	expected := expectedMessage{messageID{from: 1, size: 3}, 2}
	for _, got := range []weft.Status{{From: 0, Tag: 2, Len: 3}, {From: 1, Tag: 0, Len: 3}, {From: 1, Tag: 2, Len: 0}} {
		if expected.verifyStatus(got) == nil {
			t.Errorf("%+v verified", got)
		}
	}
}

func TestValidateNamesTheSetting(t *testing.T) {
	for expected, config := range map[string]Config{
		`unknown check "ma"`:  {Program: "ma", Alltoall: DefaultAlltoall()},
		`--op is "add"`:       {Program: "atomics", Atomics: Atomics{Op: "add"}},
		`--type is "int"`:     {Program: "atomics", Atomics: Atomics{Op: All, Type: "int"}},
		"--iters is -1":       {Program: "atomics", Atomics: Atomics{Op: All, Type: All, Iters: -1}},
		"needs --device":      {Program: "device"},
		"not of am":           {Program: "am", Device: Device{Used: true}},
		"--iters is 0":        {},
		"--max-size is -1":    {Alltoall: Alltoall{Iters: 1, MaxSize: -1}},
		"--min-size is 2":     {Alltoall: Alltoall{Iters: 1, MinSize: 2, MaxSize: 1}},
		"--step-size is -1":   {Alltoall: Alltoall{Iters: 1, MaxSize: 1, StepSize: -1}},
		"--max-size is 0":     {Alltoall: Alltoall{Iters: 1}},
		"bxor is not defined": {Program: "atomics", Atomics: Atomics{Op: "bxor", Type: "float", Iters: 1}},
		"min is not defined":  {Program: "atomics", Atomics: Atomics{Op: "min", Type: "float_complex", Iters: 1}},
		"--reply can echo":    {Alltoall: Alltoall{Iters: 1, MaxSize: weft.MaxReply + 1, Reply: true}},
	} {
		if err := config.Validate(); err == nil || !strings.Contains(err.Error(), expected) {
			t.Errorf("got %v, expected %q", err, expected)
		}
	}
}

func TestSizesStepAndWrap(t *testing.T) {
	settings := Alltoall{MinSize: 10, MaxSize: 35, StepSize: 10}
	for i, expected := range []int{10, 20, 30, 10, 20} {
		if got := settings.payloadSize(i, nil); got != expected {
			t.Errorf("size %d is %d, expected %d", i, got, expected)
		}
	}
}

func TestStepAboveTheMaximumDrawsRandomSizes(t *testing.T) {
	for _, settings := range []Alltoall{{MaxSize: 65536, StepSize: 100_000}, {MinSize: 500, MaxSize: 1000, StepSize: 501}} {
		random, sizes := rand.New(rand.NewPCG(1, 1)), make([]int, 100)
		for i := range sizes {
			sizes[i] = settings.payloadSize(i, random)
		}
		slices.Sort(sizes)
		if sizes[0] < settings.MinSize || sizes[99] > settings.MaxSize || len(slices.Compact(slices.Clone(sizes))) < 50 {
			t.Errorf("%+v gave the sizes %v", settings, sizes)
		}
	}
}

// The ranks use different fill values, so a run can pass only if they exchange no payload.
func TestEverySizeSettingTransfersAPayload(t *testing.T) {
	for _, settings := range []Alltoall{
		{Iters: 30, MaxSize: 65536, StepSize: 100_000},
		{Iters: 1, MaxSize: 1},
		{Iters: 1, MaxSize: 1, StepSize: 1},
	} {
		for seed := range uint64(8) {
			runJob(t, 2, func(rank int) Config {
				config := Config{Program: "am-alltoall", Seed: seed, Alltoall: settings}
				config.Alltoall.PayloadByte = new(byte(rank))
				return config
			}, ErrFailed)
		}
	}
}

func TestUnwrittenSegmentDiffersFromAZeroPayload(t *testing.T) {
	wefttest.Run(t, 1, func(ctx context.Context, world *weft.Team) error {
		run := &caseRun{team: world, config: Config{Alltoall: Alltoall{MaxSize: 1, PayloadByte: new(byte(0))}}}
		l, err := run.newSegmentExchange(ctx)
		if err == nil && slices.Contains(l.array.Local(), 0) {
			t.Error("the segment holds the payload's value before any message arrives")
		}
		return err
	})
}

func TestReportStatesWhatWasNotTested(t *testing.T) {
	config := Config{Program: "atomics", Atomics: Atomics{Op: "sum", Type: "int8", Iters: 1}}
	got := strings.Join(runJob(t, 1, func(int) Config { return config }, nil), "\n")
	if !strings.Contains(got, "tests no transport") || !strings.Contains(got, "results not verified") {
		t.Errorf("the report is\n%s", got)
	}
}

func TestTargetOrders(t *testing.T) {
	if got := Polite.orderTargets(2, 4, nil); !slices.Equal(got, []int{2, 3, 0, 1}) {
		t.Errorf("polite: %v", got)
	}
	if got := Hotspot.orderTargets(2, 4, nil); !slices.Equal(got, []int{0, 1, 2, 3}) {
		t.Errorf("hotspot: %v", got)
	}
	random := rand.New(rand.NewPCG(1, 1))
	if first, second := Random.orderTargets(2, 20, random), Random.orderTargets(2, 20, random); slices.Equal(first, second) {
		t.Errorf("random: two rounds are both %v", first)
	}
}
