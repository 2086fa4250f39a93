//go:build long

package collective

import "testing"

func TestLongStepsOfThousandsOfRanks(t *testing.T) {
	checkSteps(t, 4096, nil, true)
	checkSteps(t, 2049, nil, false)
	checkSteps(t, 1024, assignHosts(1024, func(rank int) int { return rank / 32 }), false)
}

func TestLongAllreduceOfThousandsOfRanksIsBandwidthOptimal(t *testing.T) {
	checkAllreduceBytes(t, 1024, longCount+1)
	checkAllreduceBytes(t, 4096, 1<<13)
}
