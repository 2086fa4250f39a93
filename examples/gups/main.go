// Gups is the RandomAccess benchmark of HPC Challenge: it measures how many
// billion random words of a table a job can update in a second.
//
//	weft run -n 4 ./examples/gups [-log-size 22]
//
// The table is distributed over the ranks. Each rank takes its part of one stream of
// random numbers, and XORs each number into the word that its low bits select, on
// whichever rank that is. At the end every rank verifies its own words without weft.
package main

import (
	"context"
	"flag"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/weft/weft"
)

const (
	// The benchmark's rules fix the updates per word, and how many a rank may have outstanding.
	updatesPerWord = 4
	lookAhead      = 1024

	maxLogSize = 40
)

func main() {
	logSize := flag.Int("log-size", 22, "the table has 2 to this power 8-byte words")
	flag.Usage = func() {
		fmt.Fprintln(flag.CommandLine.Output(), "Example: weft run -n 4 ./examples/gups -log-size 24")
		flag.PrintDefaults()
	}
	flag.Parse()

	weft.Main(func(ctx context.Context, world *weft.Team) error {
		if flag.NArg() > 0 {
			return fmt.Errorf("unexpected argument %q", flag.Arg(0))
		}
		return run(ctx, world, *logSize, os.Stdout)
	})
}

// A table has size words. Each rank holds block of them, except the last ranks, which hold the remainder.
type table struct {
	*weft.Array[uint64]
	size, block int
	first       int // the index of this rank's first word
}

// newTable returns a table in which each word holds its own index.
func newTable(ctx context.Context, world *weft.Team, size int) (table, error) {
	t := table{size: size, block: (size + world.Size() - 1) / world.Size()}
	t.first = min(world.Rank()*t.block, size)
	var err error
	if t.Array, err = weft.NewArray[uint64](ctx, world, min(t.block, size-t.first)); err != nil {
		return t, err
	}
	for i := range t.Local() {
		t.Local()[i] = uint64(t.first + i)
	}
	return t, world.Barrier(ctx)
}

// update issues this rank's updates, and returns when those of all ranks have taken effect.
func (t table) update(ctx context.Context, world *weft.Team) error {
	random := randomAt(updatesPerWord * t.first)
	for remaining := updatesPerWord * len(t.Local()); remaining > 0; remaining -= lookAhead {
		for range min(remaining, lookAhead) {
			random = nextRandom(random)
			index := int(random) & (t.size - 1)
			if err := weft.Update(ctx, t.At(index/t.block), index%t.block, weft.Xor, random); err != nil {
				return err
			}
		}
		if err := world.Flush(ctx); err != nil {
			return err
		}
	}
	return world.Barrier(ctx)
}

// countWrong undoes the updates of this rank's words, by replaying the whole
// stream, and counts the words that then differ from their index.
func (t table) countWrong() (wrong int) {
	local, random := t.Local(), uint64(1)
	for range updatesPerWord * t.size {
		random = nextRandom(random)
		if i := int(random)&(t.size-1) - t.first; i >= 0 && i < len(local) {
			local[i] ^= random
		}
	}
	for i, word := range local {
		if word != uint64(t.first+i) {
			wrong++
		}
	}
	return wrong
}

// verify allows no wrong word, where the rules allow 1%: weft's updates are atomic.
func (t table) verify(ctx context.Context, world *weft.Team) error {
	wrong := []int{t.countWrong()}
	if err := weft.Allreduce(ctx, world, wrong, wrong, weft.Sum); err != nil {
		return err
	}
	if wrong[0] > 0 {
		return fmt.Errorf("%d of %d words are wrong", wrong[0], t.size)
	}
	return nil
}

func run(ctx context.Context, world *weft.Team, logSize int, out io.Writer) error {
	if logSize < 0 || logSize > maxLogSize {
		return fmt.Errorf("-log-size is %d, but must be from 0 to %d", logSize, maxLogSize)
	}
	if world.Rank() != 0 {
		out = io.Discard
	}
	t, err := newTable(ctx, world, 1<<logSize)
	if err != nil {
		return err
	}
	updates := updatesPerWord * t.size
	fmt.Fprintf(out, "table 2^%d words, updates %d, ranks %d\n", logSize, updates, world.Size())

	start := time.Now()
	if err := t.update(ctx, world); err != nil {
		return err
	}
	seconds := time.Since(start).Seconds()
	fmt.Fprintf(out, "%.4f GUP/s\n", float64(updates)/seconds/1e9)
	// Nearly all the work is in the calls, which are too short to time one by one.
	fmt.Fprintf(out, "communication took %.3f ms of %.3[1]f ms\n", seconds*1e3)

	if err := t.verify(ctx, world); err != nil {
		return err
	}
	fmt.Fprintf(out, "all %d words are correct\n", t.size)
	return t.Close(ctx)
}
