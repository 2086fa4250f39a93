package main

// A class is one size of the benchmark, with the results that NAS publishes for it.
type class struct {
	keys, keyBits int
	probes        [5]probe
}

// A probe says how many keys are less than the one at index: in iteration i,
// that is rank + drift × (i - lag).
type probe struct{ index, rank, drift, lag int }

var classes = map[string]class{
	"S": {1 << 16, 11, [...]probe{
		{48427, 0, +1, 0}, {17148, 18, +1, 0}, {23627, 346, +1, 0}, {62548, 64917, -1, 0}, {4431, 65463, -1, 0}}},
	"W": {1 << 20, 16, [...]probe{
		{357773, 1249, +1, 2}, {934767, 11698, +1, 2}, {875723, 1039987, -1, 0}, {898999, 1043896, -1, 0}, {404505, 1048018, -1, 0}}},
	"A": {1 << 23, 19, [...]probe{
		{2112377, 104, +1, 1}, {662041, 17523, +1, 1}, {5336171, 123928, +1, 1}, {3642833, 8288932, -1, 1}, {4250760, 8388264, -1, 1}}},
	"B": {1 << 25, 21, [...]probe{
		{41869, 33422937, -1, 0}, {812306, 10244, +1, 0}, {5102857, 59149, +1, 0}, {18232239, 33135281, -1, 0}, {26860214, 99, +1, 0}}},
}

const iterations = 10

// The benchmark's random numbers are seed × multiplierⁿ, modulo 2⁴⁶.
const (
	seed       = 314159265
	multiplier = 1220703125
	randomBits = 46
)

// A partition is one rank's part of the unsorted keys: those from index first on.
type partition struct {
	first int
	keys  []int32
}

// newPartition generates the keys. Each is the mean of four random numbers, so mid-range values are the most frequent.
func newPartition(c class, rank, ranks int) partition {
	first, end := c.keys*rank/ranks, c.keys*(rank+1)/ranks
	// Repeated squaring skips the numbers of the lower ranks.
	x := uint64(seed)
	for skip, factor := 4*first, uint64(multiplier); skip > 0; skip, factor = skip/2, factor*factor {
		if skip%2 == 1 {
			x *= factor
		}
	}
	keys := make([]int32, end-first)
	for i := range keys {
		var sum uint64
		for range 4 {
			x = x * multiplier % (1 << randomBits)
			sum += x
		}
		keys[i] = int32(sum >> (randomBits + 2 - c.keyBits))
	}
	return partition{first, keys}
}

func (s partition) contains(index int) bool { return index >= s.first && index < s.first+len(s.keys) }

// modifyKeys changes two keys, so that no iteration can reuse the previous result.
func (s partition) modifyKeys(c class, iteration int) {
	for index, key := range map[int]int{iteration: iteration, iteration + iterations: 1<<c.keyBits - iteration} {
		if s.contains(index) {
			s.keys[index-s.first] = int32(key)
		}
	}
}
