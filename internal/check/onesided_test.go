package check

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/weft/weft"
	"github.com/weft/weft/internal/config"
	"github.com/weft/weft/wefttest"
)

// mixTransports restricts ranks 2 and above to TCP, and lets the first two share memory if they can.
func mixTransports(c *config.Config) { c.Transport = []string{"auto", "tcp"}[min(c.Job.Rank()/2, 1)] }

func TestOneSidedProgramsInAMixedJob(t *testing.T) {
	delivered, echoed := DefaultAtomics(), Alltoall{Iters: 200, Reply: true, MinSize: 30_000, MaxSize: weft.MaxReply}
	delivered.Delivery = true
	configs := []Config{
		{Program: "atomics", Atomics: delivered},
		{Program: "am-alltoall", Alltoall: echoed},
		{Program: "am-alltoall", Alltoall: Alltoall{Iters: 20, MaxSize: 2 << 20}},
	}
	for _, allocator := range []Allocator{CallerAllocator, LibraryAllocator, RandomAllocator} {
		for _, aligned := range []bool{false, true} {
			configs = append(configs, Config{Program: "segment", Seed: 3, Segment: Segment{allocator, aligned}})
		}
	}
	for _, c := range configs {
		t.Run(c.Program, func(t *testing.T) { runJob(t, 5, func(int) Config { return c }, nil, mixTransports) })
	}
}

func TestAtomicsPrintsEveryValidPair(t *testing.T) {
	settings := DefaultAtomics()
	settings.Machine, settings.Iters = true, 1
	classes := map[string]int{}
	for _, line := range runJob(t, 2, func(int) Config { return Config{Program: "atomics", Atomics: settings} }, nil) {
		var r atomicResult
		if json.Unmarshal([]byte(line), &r) == nil && r.Nanoseconds > 0 && r.Limit > 0 {
			classes[r.Class]++
		}
	}
	if got := fmt.Sprint(classes); got != "map[comparing:94 fetching:168 updating:152]" {
		t.Errorf("the pairs are %s", got)
	}
}

func TestAtomicsRunsTheChosenPair(t *testing.T) {
	settings := DefaultAtomics()
	settings.Op, settings.Type, settings.Iters = "read", "long_double", batchSize+1
	got := strings.Join(runJob(t, 1, func(int) Config { return Config{Program: "atomics", Atomics: settings} }, nil), "\n")
	if strings.Count(got, "long_double") != 1 || strings.Count(got, "0 valid pairs, 1 rejected") != 2 {
		t.Errorf("the report is\n%s", got)
	}
}

// Running one operator against the model of another simulates a faulty operator in the library.
func TestAtomicsDetectsAWrongOperator(t *testing.T) {
	wefttest.Run(t, 1, func(ctx context.Context, world *weft.Team) error {
		segment, err := weft.NewSegment(4096)
		if err != nil {
			return err
		}
		return (&caseRun{team: world, out: io.Discard}).withBoundSegment(ctx, segment, func(key weft.Key) error {
			p := atomicTest{Atomics: DefaultAtomics(), partner: world.Peer(0), key: key, random: rand.New(rand.NewPCG(1, 1))}
			for _, model := range operators {
				for _, actual := range operators {
					p.op, p.op.op, p.class = model, actual.op, weft.Fetching
					if actual.op >= weft.SwapIfEqual {
						p.class = weft.Comparing
					}
					if _, _, err := realType[int16](integral|signed).runAtomics(ctx, p); (err == nil) != (model.op == actual.op) {
						t.Errorf("%s against the model of %s: %v", actual.name, model.name, err)
					}
				}
			}
			return nil
		})
	})
}
