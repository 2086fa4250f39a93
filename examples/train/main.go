// Train trains a neural network to classify points on two spirals, with data parallelism.
//
//	weft run -n 4 ./examples/train [-steps 500] [-batch 128] [-width 64]
//	weft run -n 4 --max-restarts 100 ./examples/train -failure-rate 0.002
//
// Every rank has the whole network and a shard of each batch. Backpropagation computes the gradients
// from the last layer to the first, and each layer's allreduce overlaps the computation of the next.
// Ten times during the run, the program compares the summed gradients with a serial run, and
// verifies that all ranks still have bitwise identical weights.
//
// Each rank updates a share of the weights, and alone holds the optimizer's state for it. It keeps a copy of
// that on the next rank. When a rank fails, a new process takes its index and the copy, and all go back to that step.
// The weights end with the same bits as in an undisturbed run, if the same ranks share each host.
package main

import (
	"context"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"flag"
	"fmt"
	"io"
	"math"
	"math/rand/v2"
	"os"
	"slices"
	"syscall"
	"time"

	"github.com/weft/weft"
)

type settings struct {
	steps, batch, width int
	// injectFailure, if not nil, is called before each step.
	injectFailure func(team *weft.Team, step int) error
}

func main() {
	var s settings
	flag.IntVar(&s.steps, "steps", 500, "steps of gradient descent")
	flag.IntVar(&s.batch, "batch", 128, "samples in each step, over all ranks")
	flag.IntVar(&s.width, "width", 64, "neurons in each of the three hidden layers")
	failureRate := flag.Float64("failure-rate", 0, "probability that a rank is killed in each step")
	s.injectFailure = func(*weft.Team, int) error {
		if rand.Float64() < *failureRate {
			return syscall.Kill(os.Getpid(), syscall.SIGKILL)
		}
		return nil
	}
	flag.Usage = func() {
		fmt.Fprintln(flag.CommandLine.Output(), "Example: weft run -n 4 ./examples/train -steps 1000")
		flag.PrintDefaults()
	}
	flag.Parse()

	weft.Main(func(ctx context.Context, world *weft.Team) error {
		if flag.NArg() > 0 {
			return fmt.Errorf("unexpected argument %q", flag.Arg(0))
		}
		return run(ctx, world, s, os.Stdout)
	})
}

// These keep a rank within about a GB.
const maxBatch, maxWidth = 8192, 2048

func (s settings) validate() error {
	switch {
	case s.steps < 1:
		return fmt.Errorf("-steps is %d, but must be at least 1", s.steps)
	case s.batch < 1 || s.batch > maxBatch:
		return fmt.Errorf("-batch is %d, but must be from 1 to %d", s.batch, maxBatch)
	case s.width < 1 || s.width > maxWidth:
		return fmt.Errorf("-width is %d, but must be from 1 to %d", s.width, maxWidth)
	}
	return nil
}

func run(ctx context.Context, world *weft.Team, s settings, out io.Writer) error {
	if err := s.validate(); err != nil {
		return err
	}
	if world.Rank() != 0 {
		out = io.Discard
	}
	if world.Generation() == 0 {
		fmt.Fprintf(out, "width %d, batch %d, steps %d, ranks %d\n", s.width, s.batch, s.steps, world.Size())
	}
	saved := newCheckpoints()
	for team := world; ; {
		err := resume(ctx, team, saved, s, out)
		if _, isPeerError := errors.AsType[*weft.PeerError](err); !isPeerError {
			return err
		}
		next, err := team.Replace(ctx)
		if err != nil {
			return err
		}
		_ = team.Close(ctx) // It fails, but frees the team.
		team = next
	}
}

// shareWeights gives every rank the weights that the others have updated.
func shareWeights(ctx context.Context, team *weft.Team, n network) error {
	for _, l := range n {
		if err := weft.AllgatherV(ctx, team, l.weights, slices.Clone(l.getOwnedWeights()), l.shareSizes); err != nil {
			return err
		}
	}
	return nil
}

// resume trains from the latest checkpoint, or from the start.
func resume(ctx context.Context, team *weft.Team, saved checkpoints, s settings, out io.Writer) error {
	n := newNetwork(s.width)
	for _, l := range n {
		l.divideWeights(team.Rank(), team.Size())
	}
	completed, state, err := saved.restore(ctx, team)
	if err != nil {
		return err
	}
	if completed > 0 {
		n.setState(state)
	}
	if team.Generation() > 0 {
		fmt.Fprintf(out, "generation %d resumes after %d steps\n", team.Generation(), completed)
	}
	// CPUs round differently, so even the same seed is not enough to start with the same weights.
	if err := shareWeights(ctx, team, n); err != nil {
		return err
	}
	var computing, waiting time.Duration
	for step := completed + 1; step <= s.steps; step++ {
		if (step-1)%checkpointInterval == 0 {
			err = saved.save(ctx, team, step-1, n.copyState())
		}
		if err == nil && s.injectFailure != nil {
			err = s.injectFailure(team, step)
		}
		if err != nil {
			return err
		}
		start := time.Now()
		sums := startGradients(team, n, newBatch(step, s.batch, team.Rank(), team.Size()))
		computed := time.Now()
		if err := weft.WaitAll(ctx, sums...); err != nil {
			return err
		}
		computing += computed.Sub(start)
		waiting += time.Since(computed)

		if step*10/s.steps > (step-1)*10/s.steps {
			if err := verifyAndEvaluate(ctx, team, n, s, step, out); err != nil {
				return fmt.Errorf("step %d: %w", step, err)
			}
		}
		for _, l := range n {
			l.applyGradient(s.learningRate(step))
		}
		if err := shareWeights(ctx, team, n); err != nil {
			return err
		}
	}
	digest := sha256.New()
	for _, l := range n {
		_ = binary.Write(digest, binary.LittleEndian, l.weights) // a hash never fails
	}
	fmt.Fprintf(out, "the weights have the digest %.8x\n", digest.Sum(nil))
	fmt.Fprintf(out, "rank 0 computed gradients for %.2f s, and then waited %.2f s for their sums\n",
		computing.Seconds(), waiting.Seconds())
	fmt.Fprintln(out, "the gradients match a serial run, and every rank has the same weights")
	return nil
}

// learningRate decays linearly to zero, and is scaled down for larger batches and wider layers.
func (s settings) learningRate(step int) float32 {
	return 2 / float32(max(s.batch, 32)*max(s.width, 32)) * (1 - float32(step-1)/float32(s.steps))
}

// startGradients computes this rank's gradients, and starts each layer's allreduce as soon as it is ready.
func startGradients(team *weft.Team, n network, b batch) (sums []weft.Request) {
	_, deltas, _ := b.computeLoss(n.forward(b.points))
	for _, l := range slices.Backward(n) {
		deltas = l.backward(deltas)
		sums = append(sums, weft.StartAllreduce(team, l.gradient, l.gradient, weft.Sum))
	}
	return sums
}

// verifyAndEvaluate verifies the current step, and reports the loss and accuracy on held-out samples.
func verifyAndEvaluate(ctx context.Context, team *weft.Team, n network, s settings, step int, out io.Writer) error {
	if err := compareWeights(ctx, team, n); err != nil {
		return err
	}
	if team.Rank() == 0 {
		if err := compareWithSerial(n, newBatch(step, s.batch, 0, 1)); err != nil {
			return err
		}
	}
	const samples = 1000
	heldOut := newBatch(0, samples, team.Rank(), team.Size())
	loss, _, correct := heldOut.computeLoss(n.forward(heldOut.points))
	totals := []float64{loss, float64(correct)}
	if err := weft.Reduce(ctx, team, totals, totals, weft.Sum, 0); err != nil {
		return err
	}
	fmt.Fprintf(out, "step %6d: loss %.4f, %5.1f%% correct\n", step, totals[0]/samples, 100*totals[1]/samples)
	return nil
}

// compareWeights requires bitwise equality, since an allreduce gives every rank the same bits.
func compareWeights(ctx context.Context, team *weft.Team, n network) error {
	for _, l := range n {
		first := slices.Clone(l.weights)
		if err := weft.Broadcast(ctx, team, first, 0); err != nil {
			return err
		}
		if !slices.EqualFunc(first, l.weights, func(a, b float32) bool { return math.Float32bits(a) == math.Float32bits(b) }) {
			return errors.New("this rank's weights differ from those of rank 0")
		}
	}
	return nil
}

// compareWithSerial allows for rounding, since a serial run sums the samples in another order.
func compareWithSerial(n network, whole batch) error {
	_, deltas, _ := whole.computeLoss(n.forward(whole.points))
	var scale float64
	for _, delta := range deltas {
		scale += math.Abs(float64(delta))
	}
	for i, l := range slices.Backward(n) {
		serial := *l
		serial.gradient = make([]float32, len(l.gradient))
		deltas = serial.backward(deltas)
		for j, expected := range serial.gradient {
			agree := math.Abs(float64(l.gradient[j]-expected)) <= 1e-4*scale // false for NaN
			if !agree {
				return fmt.Errorf("layer %d, weight %d has the gradient %g, but %g in a serial run", i, j, l.gradient[j], expected)
			}
		}
	}
	return nil
}
