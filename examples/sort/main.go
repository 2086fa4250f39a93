// Sort runs IS, the integer sort of the NAS Parallel Benchmarks.
//
//	weft run -n 4 ./examples/sort [-class S|W|A|B]
//
// Each rank generates a partition of the keys. In each of ten iterations, the ranks exchange keys so that
// each has one range of values, and compute every key's position in the sorted order. Five positions are
// compared with NAS's published values in each iteration, and the whole order is verified at the end.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/weft/weft"
)

func main() {
	choices := strings.Join(slices.Sorted(maps.Keys(classes)), ", ")
	name := flag.String("class", "W", "size of the problem: one of "+choices)
	flag.Usage = func() {
		fmt.Fprintln(flag.CommandLine.Output(), "Example: weft run -n 4 ./examples/sort -class A")
		flag.PrintDefaults()
	}
	flag.Parse()

	weft.Main(func(ctx context.Context, world *weft.Team) error {
		if flag.NArg() > 0 {
			return fmt.Errorf("unexpected argument %q", flag.Arg(0))
		}
		c, ok := classes[strings.ToUpper(*name)]
		if !ok {
			return fmt.Errorf("-class is %q, but must be one of %s", *name, choices)
		}
		return run(ctx, world, c, os.Stdout)
	})
}

func run(ctx context.Context, world *weft.Team, c class, out io.Writer) error {
	if world.Rank() != 0 {
		out = io.Discard
	}
	fmt.Fprintf(out, "keys %d, of %d bits, ranks %d\n", c.keys, c.keyBits, world.Size())
	local, r := newPartition(c, world.Rank(), world.Size()), &ranking{class: c}
	iterate := func(iteration int) error {
		local.modifyKeys(c, iteration)
		if err := r.rankKeys(ctx, world, local.keys); err != nil {
			return err
		}
		return checkProbes(ctx, world, local, r, iteration)
	}

	// The rules allow one iteration before the clock starts.
	if err := iterate(1); err != nil {
		return err
	}
	start := time.Now()
	r.communicationTime = 0
	for iteration := 1; iteration <= iterations; iteration++ {
		if err := iterate(iteration); err != nil {
			return err
		}
	}
	// Report the least communication time of any rank, since the others also wait for it.
	seconds := []float64{time.Since(start).Seconds(), -r.communicationTime.Seconds()}
	if err := weft.Allreduce(ctx, world, seconds, seconds, weft.Max); err != nil {
		return err
	}
	fmt.Fprintf(out, "%d iterations: %.1f million keys a second\n", iterations, float64(iterations*c.keys)/seconds[0]/1e6)
	fmt.Fprintf(out, "communication took %.3f ms of %.3f ms\n", -seconds[1]*1e3, seconds[0]*1e3)

	if err := checkOrder(ctx, world, local.keys, r.sorted()); err != nil {
		return err
	}
	fmt.Fprintf(out, "all %d published values match, and every key is in order\n", iterations*len(c.probes))
	return nil
}

// checkProbes compares with the published values. One rank has each probe's key and another
// its position; the rest contribute 0, so an allreduce gives both to all ranks.
func checkProbes(ctx context.Context, team *weft.Team, local partition, r *ranking, iteration int) error {
	probes := r.class.probes
	keys, positions := make([]int, len(probes)), make([]int, len(probes))
	for i, p := range probes {
		if local.contains(p.index) {
			keys[i] = int(local.keys[p.index-local.first])
		}
	}
	if err := r.timed(func() error { return weft.Allreduce(ctx, team, keys, keys, weft.Sum) }); err != nil {
		return err
	}
	for i, key := range keys {
		if r.covers(key) {
			positions[i] = int(r.less[key-r.low])
		}
	}
	if err := r.timed(func() error { return weft.Allreduce(ctx, team, positions, positions, weft.Sum) }); err != nil {
		return err
	}
	for i, p := range probes {
		if expected := p.rank + p.drift*(iteration-p.lag); positions[i] != expected {
			return fmt.Errorf("iteration %d: key %d has position %d, but NAS gives %d", iteration, p.index, positions[i], expected)
		}
	}
	return nil
}

// checkOrder checks that the ranks' sorted keys are ascending, and are a permutation of the input.
func checkOrder(ctx context.Context, team *weft.Team, unsorted, sorted []int32) error {
	// A rank may have no keys, so the key before its first is the greatest of all the lower ranks'.
	last, previous := []int32{0}, []int32{0}
	if len(sorted) > 0 {
		last[0] = sorted[len(sorted)-1]
	}
	if err := weft.ExclusiveScan(ctx, team, previous, last, weft.Max); err != nil {
		return err
	}
	failures := []uint64{0, fingerprint(sorted) - fingerprint(unsorted)}
	if !slices.IsSorted(sorted) || len(sorted) > 0 && sorted[0] < previous[0] {
		failures[0] = 1
	}
	switch err := weft.Allreduce(ctx, team, failures, failures, weft.Sum); {
	case err != nil:
		return err
	case failures[0] != 0:
		return fmt.Errorf("the keys are out of order on %d of %d ranks", failures[0], team.Size())
	case failures[1] != 0:
		return errors.New("the sorted keys are not a permutation of the input")
	}
	return nil
}

// fingerprint is an order-independent hash, which can be summed across ranks.
func fingerprint(keys []int32) (sum uint64) {
	for _, key := range keys {
		x := uint64(key+1) * 0x9e3779b97f4a7c15
		sum += x ^ x>>32
	}
	return sum
}
