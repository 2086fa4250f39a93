package check

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"math/rand/v2"
	"slices"
	"strings"
	"time"

	"github.com/weft/weft"
)

var atomicCases = []testCase{
	{"updating atomics", checkAtomicClass(weft.Updating)},
	{"fetching atomics", checkAtomicClass(weft.Fetching)},
	{"comparing atomics", checkAtomicClass(weft.Comparing)},
	{"all of them on caller memory", checkAtomicsOnCallerMemory},
}

// All selects every operator or every type.
const All = "all"

// Atomics holds the settings of the atomics program.
type Atomics struct {
	Op, Type string // a name, or All
	Iters    int    // timed operations for each pair of operator and type
	Verify   bool
	Delivery bool // whether each updating atomic waits until it has taken effect
	Machine  bool // whether each pair's line is JSON
}

// DefaultAtomics returns the settings that atomics has when it is given no flags.
func DefaultAtomics() Atomics {
	return Atomics{Op: All, Type: All, Iters: 20, Verify: true}
}

func (a Atomics) validate() error {
	var ops, types []string
	var required, available traits
	for _, op := range operators {
		ops = append(ops, op.name)
		if op.name == a.Op {
			required = op.requiredTraits
		}
	}
	for _, t := range elementTypes {
		types = append(types, t.name)
		if t.name == a.Type || a.Type == All {
			available |= t.traits
		}
	}
	switch {
	case a.Op != All && !slices.Contains(ops, a.Op):
		return fmt.Errorf("--op is %q, but must be all or one of %s", a.Op, strings.Join(ops, ", "))
	case a.Type != All && !slices.Contains(types, a.Type):
		return fmt.Errorf("--type is %q, but must be all or one of %s", a.Type, strings.Join(types, ", "))
	case available&required != required:
		return fmt.Errorf("--op %s is not defined for --type %s, so no atomic would run", a.Op, a.Type)
	case a.Iters < 1 || a.Iters > maxIters:
		return fmt.Errorf("--iters is %d, but must be from 1 to %d", a.Iters, maxIters)
	}
	return nil
}

// An atomicTest is an operator and class that one rank applies to its partner's segment.
type atomicTest struct {
	Atomics
	class   weft.AtomicClass
	op      operator
	partner *weft.Peer
	key     weft.Key
	random  *rand.Rand
}

// An atomicResult is the report line of a valid pair of operator and type.
type atomicResult struct {
	Class       string  `json:"class"`
	Op          string  `json:"op"`
	Type        string  `json:"type"`
	Limit       int     `json:"max_elements"`
	Iters       int     `json:"iters"`
	Nanoseconds float64 `json:"ns_per_op"`
}

// atomicSegmentSize is that of a batch of the largest elements, with its guards.
const atomicSegmentSize = (batchSize + 2) * 32

func checkAtomicClass(class weft.AtomicClass) func(context.Context, *caseRun) error {
	return func(ctx context.Context, t *caseRun) error {
		run := func(key weft.Key) error { return t.runClasses(ctx, key, class) }
		if t.config.Device.Used {
			return t.withBoundDevice(ctx, atomicSegmentSize, func(_ *weft.DeviceSegment, key weft.Key) error { return run(key) })
		}
		segment, err := weft.NewSegment(atomicSegmentSize)
		if err != nil {
			return err
		}
		return t.withBoundSegment(ctx, segment, run)
	}
}

// checkAtomicsOnCallerMemory uses a slice that peers cannot map, and that starts inside a page. It reports no latencies.
func checkAtomicsOnCallerMemory(ctx context.Context, t *caseRun) error {
	segment, err := weft.SegmentOf(Segment{}.allocateCallerMemory(atomicSegmentSize))
	if err != nil {
		return err
	}
	t.out, t.config.Atomics.Iters = io.Discard, min(t.config.Atomics.Iters, 3)
	return t.withBoundSegment(ctx, segment, func(key weft.Key) error {
		return t.runClasses(ctx, key, weft.Updating, weft.Fetching, weft.Comparing)
	})
}

// runClasses exchanges keys with a partner, and runs the classes on its segment.
func (t *caseRun) runClasses(ctx context.Context, key weft.Key, classes ...weft.AtomicClass) error {
	// With an odd rank count, the last rank is its own partner.
	partner := t.team.Peer(min(t.team.Rank()^1, t.team.Size()-1))
	partnerKey := make([]weft.Key, 1)
	if _, err := weft.SendRecv(ctx, partner, 0, []weft.Key{key}, partner, 0, partnerKey); err != nil {
		return err
	}
	random := rand.New(rand.NewPCG(t.config.Seed, uint64(t.team.Rank())))
	var counts pairCounts
	for _, class := range classes {
		test := atomicTest{Atomics: t.config.Atomics, class: class, partner: partner, key: partnerKey[0], random: random}
		if err := t.runPairs(ctx, test, &counts); err != nil {
			return err
		}
	}
	t.detail = fmt.Sprintf("%d valid pairs, %d rejected", counts.valid, counts.invalid)
	if !t.config.Atomics.Verify {
		t.detail += "; results not verified (--verify=false)"
	}
	return nil
}

type pairCounts struct{ valid, invalid int }

// runPairs runs the selected valid pairs of operator and type, and verifies that the invalid ones are rejected.
func (t *caseRun) runPairs(ctx context.Context, p atomicTest, counts *pairCounts) error {
	for _, p.op = range operators {
		for _, element := range elementTypes {
			if p.Op != All && p.Op != p.op.name || p.Type != All && p.Type != element.name {
				continue
			}
			limit, elapsed, err := element.runAtomics(ctx, p)
			if err == nil && limit > 0 {
				counts.valid++
				latency := float64(elapsed) / float64(p.Iters)
				err = t.printPair(atomicResult{strings.ToLower(p.class.String()), p.op.name, element.name, limit, p.Iters, latency})
			} else {
				counts.invalid++
			}
			if err != nil {
				return fmt.Errorf("%s on %s: %w", p.op.name, element.name, err)
			}
		}
	}
	return nil
}

// printPair prints a result, unless all programs run: the hundreds of lines would dominate the report.
func (t *caseRun) printPair(r atomicResult) (err error) {
	if t.config.Atomics.Machine {
		return json.NewEncoder(t.out).Encode(r)
	}
	if t.config.Program != "" {
		_, err = fmt.Fprintf(t.out, "  %-10s %-9s %-20s %10v\n", r.Class, r.Op, r.Type, time.Duration(r.Nanoseconds))
	}
	return err
}
