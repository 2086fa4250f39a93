package multipath

import "time"

const (
	// Throughput is measured over sampleTicks consecutive ticks of bulk traffic, after warmupTicks with the same members.
	warmupTicks, sampleTicks = 2, 4
	maxBurstGap              = time.Second
	// minTrialRate, in bytes per nanosecond, is below any cap on a flow. Slower traffic gets no trial.
	minTrialRate = 0.002
	// minGain is what twice the connections must gain.
	minGain = 1.2
	// The delay before the next trial grows fourfold with each that changes nothing.
	minTrialDelay, maxTrialDelay = 4 * time.Second, 5 * time.Minute
)

// tuner finds the number of connections for each path. A cap on each flow, or on TLS's core, looks
// like a slow path. So it doubles or halves the number for a trial, and compares the throughput.
type tuner struct {
	connectionCount, maxCount int
	// During a trial, baseCount is the number to return to, and baseRate its throughput. Otherwise baseCount is 0.
	baseCount int
	baseRate  float64
	// triesFewer is the direction of the next trial.
	triesFewer          bool
	trialAt, trialDelay time.Duration

	tickCount, sampleBytes  int
	sampleStart, lastBulkAt time.Duration
}

func newTuner(maxCount int) tuner { return tuner{connectionCount: 1, maxCount: maxCount} }

func (t *tuner) isInTrial() bool { return t.baseCount != 0 }
func (t *tuner) restartSample()  { t.tickCount = 0 }

// addTick counts the bulk bytes of both directions since the last tick.
func (t *tuner) addTick(bulkBytes int, isCongested bool, now time.Duration) {
	// A full socket takes bytes in bursts, so a tick between two of them is no pause of the traffic.
	if bulkBytes == 0 && isCongested && now-t.lastBulkAt < maxBurstGap {
		return
	}
	if bulkBytes == 0 {
		t.restartSample()
		if t.isInTrial() {
			t.abandonTrial(now)
		}
		return
	}
	t.lastBulkAt = now
	t.tickCount++
	t.sampleBytes += bulkBytes
	switch t.tickCount {
	case warmupTicks:
		t.sampleBytes, t.sampleStart = 0, now
	case warmupTicks + sampleTicks:
		t.restartSample()
		t.addSample(float64(t.sampleBytes)/float64(now-t.sampleStart), now)
	}
}

func (t *tuner) addSample(rate float64, now time.Duration) {
	if t.isInTrial() {
		if t.triesFewer && t.baseRate >= minGain*rate || !t.triesFewer && rate < minGain*t.baseRate {
			t.abandonTrial(now)
			return
		}
		t.baseCount = 0
	}
	if now < t.trialAt || rate < minTrialRate {
		return
	}
	next := 2 * t.connectionCount
	if t.triesFewer {
		next = t.connectionCount / 2
	}
	if next < 1 || next > t.maxCount {
		t.postponeTrial(now)
		return
	}
	t.baseCount, t.baseRate, t.connectionCount = t.connectionCount, rate, next
}

func (t *tuner) abandonTrial(now time.Duration) {
	t.connectionCount, t.baseCount = t.baseCount, 0
	t.postponeTrial(now)
}

func (t *tuner) postponeTrial(now time.Duration) {
	t.triesFewer = !t.triesFewer && t.connectionCount > 1
	t.trialDelay = min(max(4*t.trialDelay, minTrialDelay), maxTrialDelay)
	t.trialAt = now + t.trialDelay
}
