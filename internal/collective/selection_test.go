package collective

import (
	"testing"

	"github.com/weft/weft/internal/collective/algorithm"
	"github.com/weft/weft/internal/collective/shmem"
)

// This covers teams that are too large to be run in a test.
func TestFlatReductionsFitAStagingBuffer(t *testing.T) {
	for size := 2; size <= shmem.MaxRanks; size++ {
		stagingSize, c := shmem.StagingSize, new(dispatcher).newCommunicator(algorithm.Comm{Size: size})
		c.traits |= hasWorkspace
		for _, kind := range []Kind{Reduce, Allreduce} {
			if c.selectAlgorithm(kind, stagingSize+1) == sharedFlat {
				t.Fatalf("%v on %d ranks stages more than %d bytes in one round", kind, size, stagingSize)
			}
		}
	}
}
