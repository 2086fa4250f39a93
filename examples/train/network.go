package main

import (
	"math"
	"math/rand/v2"
)

// A layer is fully connected. Every layer but the last is followed by a ReLU.
type layer struct {
	inputs, outputs int
	// weights has a row for each output: a weight for each input, and then a bias. gradient matches it.
	weights, gradient []float32
	// This rank updates only the weights from firstOwned on, one for each element of velocity.
	firstOwned int
	velocity   []float32
	shareSizes []int // by rank
	// in keeps the inputs of the latest batch, a row for each sample.
	in []float32
}

// A network gives a point a score, which is positive if it assigns the point to the second spiral.
type network []*layer

func newNetwork(width int) network {
	random := rand.New(rand.NewPCG(1, 1))
	var n network
	sizes := []int{2, width, width, width, 1}
	for i, inputs := range sizes[:len(sizes)-1] {
		count := (inputs + 1) * sizes[i+1]
		l := &layer{inputs: inputs, outputs: sizes[i+1], gradient: make([]float32, count)}
		for range count {
			l.weights = append(l.weights, float32(random.NormFloat64()*math.Sqrt(2/float64(inputs+1))))
		}
		n = append(n, l)
	}
	return n
}

// forward returns the score of each point.
func (n network) forward(points []float32) []float32 {
	values := points
	for i, l := range n {
		l.in, values = values, l.apply(values)
		if i < len(n)-1 {
			for j, value := range values {
				values[j] = max(value, 0)
			}
		}
	}
	return values
}

func (l *layer) row(of []float32, output int) []float32 { return of[output*(l.inputs+1):][:l.inputs+1] }

func (l *layer) apply(in []float32) []float32 {
	samples := len(in) / l.inputs
	out := make([]float32, 0, samples*l.outputs)
	for sample := range samples {
		x := in[sample*l.inputs:][:l.inputs]
		for output := range l.outputs {
			weights := l.row(l.weights, output)
			sum := weights[l.inputs]
			for i, value := range x {
				sum += weights[i] * value
			}
			out = append(out, sum)
		}
	}
	return out
}

// backward sets the gradient from deltas, the derivative of the loss at each output, and returns
// the deltas of the previous layer.
func (l *layer) backward(deltas []float32) []float32 {
	clear(l.gradient)
	before := make([]float32, len(l.in))
	for j, delta := range deltas {
		if delta == 0 {
			continue
		}
		sample, output := j/l.outputs, j%l.outputs
		x, back := l.in[sample*l.inputs:][:l.inputs], before[sample*l.inputs:][:l.inputs]
		weights, gradient := l.row(l.weights, output), l.row(l.gradient, output)
		for i, value := range x {
			gradient[i] += delta * value
			back[i] += delta * weights[i]
		}
		gradient[l.inputs] += delta
	}
	for i, value := range l.in {
		if value == 0 {
			before[i] = 0
		}
	}
	return before
}

// divideWeights gives one of rankCount ranks its share of the weights.
func (l *layer) divideWeights(rank, rankCount int) {
	getFirst := func(rank int) int { return len(l.weights) * rank / rankCount }
	for other := range rankCount {
		l.shareSizes = append(l.shareSizes, getFirst(other+1)-getFirst(other))
	}
	l.firstOwned, l.velocity = getFirst(rank), make([]float32, l.shareSizes[rank])
}

func (l *layer) getOwnedWeights() []float32 { return l.weights[l.firstOwned:][:len(l.velocity)] }

// applyGradient takes one step of gradient descent, with momentum, for this rank's share of the weights.
func (l *layer) applyGradient(rate float32) {
	const momentum = 0.9
	for i := range l.velocity {
		l.velocity[i] = momentum*l.velocity[i] - rate*l.gradient[l.firstOwned+i]
		l.weights[l.firstOwned+i] += l.velocity[i]
	}
}

// copyState returns this rank's share of the weights and its velocities. A first element keeps it from being empty.
func (n network) copyState() []float32 {
	state := []float32{0}
	for _, l := range n {
		state = append(append(state, l.getOwnedWeights()...), l.velocity...)
	}
	return state
}

func (n network) setState(state []float32) {
	state = state[1:]
	for _, l := range n {
		state = state[copy(l.getOwnedWeights(), state):]
		state = state[copy(l.velocity, state):]
	}
}
