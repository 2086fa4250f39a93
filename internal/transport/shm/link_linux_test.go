package shm

import (
	"fmt"
	"testing"

	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/internal/transport/transporttest"
)

func TestConformance(t *testing.T) {
	for _, rankCount := range []int{2, maxSharingRanks} {
		t.Run(fmt.Sprint(rankCount, "Ranks"), func(t *testing.T) {
			transporttest.Run(t, func() transport.Transport { return newTransport(t, rankCount, defaultExpansionLimit) })
		})
	}
}
