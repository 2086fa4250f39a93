// Package simulator contains only tests. It runs real engines on a simulated network
// and clock, one goroutine at a time, in an order that a seed determines: frames are
// delayed, operations canceled and ranks killed at any point, and the guarantees
// of package weft are checked throughout. Race builds exclude it, since the detector
// does not see the ordering that synctest gives a goroutine blocked on a WaitGroup.
//
//	go test ./internal/simulator -seeds 100000   # many interleavings
//	go test ./internal/simulator -seed 1234 -v   # replay one, step by step
package simulator
