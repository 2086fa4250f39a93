//go:build race || !(amd64 || arm64)

package arith

// The race detector does not see accesses from assembly, so race builds also use the scalar loops.
var instructionSets []instructionSet
