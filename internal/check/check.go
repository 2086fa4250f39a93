// Package check implements the acceptance programs of "weft check". They use only the public
// API, run on any transport at any rank count, and verify every byte that they transfer.
package check

import (
	"context"
	"errors"
	"fmt"
	"io"
	"runtime"
	"slices"
	"strings"

	"github.com/weft/weft"
)

// ErrFailed is wrapped by the error of a case whose failure has reached every rank.
var ErrFailed = errors.New("check failed")

// A program is a named list of cases.
type program struct {
	name  string
	cases []testCase
}

// A testCase runs on every rank at once and gets one line of the report.
type testCase struct {
	title string
	run   func(ctx context.Context, t *caseRun) error
}

var programs = []program{
	{"am", activeMessageCases},
	{"am-alltoall", alltoallCases},
	{"segment", segmentCases},
	{"atomics", atomicCases},
	{"collectives", collectiveCases},
	{"messages", messageCases},
	{"device", deviceCases},
}

// Names lists the programs in the order that they run.
func Names() []string {
	var names []string
	for _, p := range programs {
		names = append(names, p.name)
	}
	return names
}

// Config selects the programs and their settings. It must be the same on every rank, except
// for Device.Index and Seed, of which only rank 0's is used.
type Config struct {
	Program  string // one of Names, or empty for all of them
	Seed     uint64 // determines all random payloads, sizes and orders
	Alltoall Alltoall
	Segment  Segment
	Atomics  Atomics
	Device   Device
}

func (c Config) includes(program string) bool {
	return c.Program == program || c.Program == "" && (program != "device" || c.Device.Used)
}

// Validate returns an error that names the flag of the first invalid setting.
func (c Config) Validate() error {
	if c.Program != "" && !slices.Contains(Names(), c.Program) {
		return fmt.Errorf("unknown check %q: choose one of %s", c.Program, strings.Join(Names(), ", "))
	}
	if c.Program == "device" && !c.Device.Used {
		return errors.New("the device check needs --device cuda")
	}
	if c.Device.Used && !c.includes("device") && !c.includes("atomics") {
		return fmt.Errorf("--device is a flag of atomics and device, not of %s", c.Program)
	}
	if c.includes("am-alltoall") {
		if err := c.Alltoall.validate(); err != nil {
			return err
		}
	}
	if c.includes("atomics") {
		return c.Atomics.validate()
	}
	return nil
}

// Run runs the selected programs; every rank of world must call it. Rank 0 writes the seed, a line
// for each case and then "passed" to out. The first case to fail on any rank stops all ranks:
// the report then ends with the cause and "failed", and Run returns ErrFailed on every rank.
// Any other error means that the failure could not be propagated.
func Run(ctx context.Context, world *weft.Team, config Config, out io.Writer) error {
	if err := config.Validate(); err != nil {
		return err
	}
	if world.Rank() != 0 {
		out = io.Discard
	}
	if err := runPrograms(ctx, world, config, out); err != nil {
		fmt.Fprintln(out, "failed")
		return err
	}
	fmt.Fprintln(out, "passed")
	return nil
}

func runPrograms(ctx context.Context, world *weft.Team, config Config, out io.Writer) error {
	seed := []uint64{config.Seed}
	if err := weft.Broadcast(ctx, world, seed, 0); err != nil {
		return fmt.Errorf("broadcasting the seed: %w", err)
	}
	config.Seed = seed[0]
	fmt.Fprintf(out, "ranks %d, seed %d", world.Size(), config.Seed)
	if world.Size() == 1 {
		fmt.Fprint(out, " (a single rank tests no transport: use -n 2 or more)")
	}
	fmt.Fprintln(out)

	data := newRandomPattern(config.Seed)
	for _, p := range programs {
		if !config.includes(p.name) {
			continue
		}
		for _, c := range p.cases {
			t := &caseRun{config: config, out: out, pattern: data}
			err := t.run(ctx, world, c)
			fmt.Fprintf(out, "%-12s %-52s %s\n", p.name, c.title, formatResult(t.detail, err))
			if err != nil {
				return fmt.Errorf("%s: %s: %w", p.name, c.title, err)
			}
			// Ranks 0 and 1 transfer the largest sizes. A collection lets the next case reuse their pages.
			if world.Rank() < 2 {
				runtime.GC()
			}
		}
	}
	return nil
}

func formatResult(detail string, err error) string {
	if err != nil {
		return "FAIL  " + err.Error()
	}
	return strings.TrimSpace("ok  " + detail)
}
