package cuda

import (
	"slices"
	"strings"
	"testing"

	"github.com/weft/weft/internal/bench"
	"github.com/weft/weft/internal/check"
	"github.com/weft/weft/internal/config"
)

func (j *job) runCheck(ranks int, program string) (report string, err error) {
	var out strings.Builder
	j.options = append(j.options, func(c *config.Config) { c.DeviceChunkSize = longChunkSize })
	j.run(ranks, func(r rank) {
		config := check.Config{Program: program, Seed: 1, Atomics: check.DefaultAtomics(),
			Device: check.Device{Used: true, Kind: r.gpu.newOpener(), Index: r.Rank() % j.gpus, ChunkSize: longChunkSize}}
		config.Atomics.Iters = 2
		if outcome := check.Run(r.ctx, r.Team, config, &out); r.Rank() == 0 {
			err = outcome
		}
	})
	return out.String(), err
}

func TestChecksPass(t *testing.T) {
	skipIfShort(t)
	for program, expected := range map[string]string{"device": "113 pairs", "atomics": "comparing atomics"} {
		t.Run(program, func(t *testing.T) {
			runOnEachTransport(t, func(t *testing.T, j *job) {
				if report, err := j.runCheck(2, program); err != nil || !strings.Contains(report, expected) ||
					j.getUsage().downloaded == 0 || program == "device" && strings.Contains(report, "staged") != (j.transport == "tcp") {
					t.Errorf("%v, with %+v\n%s", err, j.getUsage(), report)
				}
			})
		})
	}
}

func TestCheckDetectsWrongKernel(t *testing.T) {
	skipIfShort(t)
	j := newSharedMemoryJob(t)
	j.rewrite = strings.NewReplacer("min.s32", "min.u32")
	if report, err := j.runCheck(2, "device"); err == nil || !strings.Contains(report, "Min on int8: element") {
		t.Errorf("%v\n%s", err, report)
	}
}

func TestEveryBenchmarkRuns(t *testing.T) {
	runOnEachTransport(t, func(t *testing.T, j *job) {
		var timed []string
		j.run(3, func(r rank) {
			plan := requireValue(bench.PlanOnDevices(nil, []int{8, 9 << 10}))
			requireNoError(bench.Device{Kind: r.gpu.newOpener(), BlockCount: 2}.Run(r.ctx, r.Team, plan, 0, func(result bench.Result) error {
				if result.Nanoseconds > 0 {
					timed = append(timed, result.Benchmark)
				}
				return nil
			}))
		})
		if u := j.getUsage(); !slices.Equal(slices.Compact(timed), bench.DeviceNames()) || u.launched == 0 ||
			(u.opened > 0) != (j.transport == "shm") {
			t.Errorf("timed %v, with %+v", timed, u)
		}
	})
}
