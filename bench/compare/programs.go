package main

import (
	"context"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"
)

// A program is one of the examples, for which bench/c has an MPI version.
type program struct {
	name string
	// args has the command line for each transport, the same for every library.
	args map[string]string
	// expectedOutput are strings that its output must contain.
	expectedOutput []string
}

// The problems are sized so that the slowest peer takes a few seconds, which is as long as a placement lasts.
var programs = []program{
	{
		name:           "heat",
		args:           map[string]string{shm: "-size 256 -steps 2000 -o=", tcp: "-size 256 -steps 2000 -o="},
		expectedOutput: []string{"step   2000, hottest point  240.3 degrees", "every cell matches a serial run"},
	},
	{
		name:           "sort",
		args:           map[string]string{shm: "-class A", tcp: "-class A"},
		expectedOutput: []string{"keys 8388608,", "all 50 published values match, and every key is in order"},
	},
	{
		name:           "gups",
		args:           map[string]string{shm: "-log-size 18", tcp: "-log-size 16"},
		expectedOutput: []string{"words are correct"},
	},
}

func (t task) program() (program, bool) {
	i := slices.IndexFunc(programs, func(p program) bool { return p.name == t.Benchmark })
	if i < 0 {
		return program{}, false
	}
	return programs[i], true
}

func isProgramName(name string) bool {
	_, ok := task{Benchmark: name}.program()
	return ok
}

// The parts of a program's run that get a row each.
const (
	communication = "communication"
	solving       = "solving"       // with that communication
	wholeProgram  = "whole program" // from launch to exit, with the check of the results
)

// run launches the program, whose path ends argv.
func (p program) run(ctx context.Context, transport string, env, argv []string) (timing, error) {
	start := time.Now()
	printed, err := runProcess(ctx, env, append(argv, strings.Fields(p.args[transport])...)...)
	total := time.Since(start)
	if err != nil {
		return timing{}, err
	}
	t, err := p.parse(printed)
	t.Total = float64(total)
	return t, err
}

var programTimes = regexp.MustCompile(`(?m)^communication took (\S+) ms of (\S+) ms$`)

func (p program) parse(printed string) (t timing, err error) {
	for _, text := range p.expectedOutput {
		if !strings.Contains(printed, text) {
			return t, fmt.Errorf("%s did not print %q: %q", p.name, text, printed)
		}
	}
	match := programTimes.FindStringSubmatch(printed)
	if match == nil {
		return t, fmt.Errorf("%s printed no times: %q", p.name, printed)
	}
	if t.Nanoseconds, err = parsePositive(match[1]); err == nil {
		t.Solving, err = parsePositive(match[2])
	}
	return timing{Nanoseconds: t.Nanoseconds * 1e6, Solving: t.Solving * 1e6}, err
}

// newRows returns the row of a benchmark case, or the three of a program.
func newRows(t task, entries []entry) []row {
	p, ok := t.program()
	if !ok {
		return []row{newRow(t, entries)}
	}
	part := func(name string, nanoseconds func(sample) float64) row {
		own := slices.Clone(entries)
		for i, e := range entries {
			own[i].Samples = slices.Clone(e.Samples)
			for j, s := range e.Samples {
				own[i].Samples[j].Nanoseconds = nanoseconds(s)
			}
		}
		t.Args, t.Part = p.args[t.Transport], name
		return newRow(t, own)
	}
	return []row{
		part(communication, func(s sample) float64 { return s.Nanoseconds }),
		part(solving, func(s sample) float64 { return s.Solving }),
		part(wholeProgram, func(s sample) float64 { return s.Total }),
	}
}
