package main

import (
	"math"
	"math/rand/v2"
)

// A batch is points on two spirals that are intertwined.
type batch struct {
	// points has x and y for each sample, and labels has 0 or 1 for its spiral.
	points, labels []float32
}

// newBatch generates one rank's shard of a step's samples, which do not depend on the rank count.
func newBatch(step, size, rank, ranks int) batch {
	const turns, noise = 1.5, 0.03
	var b batch
	for sample := size * rank / ranks; sample < size*(rank+1)/ranks; sample++ {
		random := rand.New(rand.NewPCG(uint64(step), uint64(sample)))
		radius, label := 0.2+1.8*random.Float64(), float64(sample%2)
		sin, cos := math.Sincos(math.Pi * (turns*radius + label))
		b.points = append(b.points, float32(radius*cos+noise*random.NormFloat64()), float32(radius*sin+noise*random.NormFloat64()))
		b.labels = append(b.labels, float32(label))
	}
	return b
}

// computeLoss returns the sum of the scores' logistic losses, its derivative at each score, and the correct count.
func (b batch) computeLoss(scores []float32) (loss float64, deltas []float32, correct int) {
	for i, label := range b.labels {
		score := float64(scores[i])
		loss += max(score, 0) - score*float64(label) + math.Log1p(math.Exp(-math.Abs(score)))
		deltas = append(deltas, float32(1/(1+math.Exp(-score)))-label)
		if score > 0 == (label == 1) {
			correct++
		}
	}
	return loss, deltas, correct
}
