package match

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
)

// maskFamily generates masks for tags that have a serial number in their low 20 bits, and random bits above.
type maskFamily struct {
	name    string
	newMask func(*rand.Rand) uint64
	// maxGrowth bounds the steps for each match in a queue that is 10 times longer, relative to the shorter one.
	maxGrowth float64
}

const serialMask = 1<<20 - 1

var maskFamilies = []maskFamily{
	{"common-field", func(r *rand.Rand) uint64 { return serialMask | r.Uint64() }, 1.7},
	{"bit-range", func(r *rand.Rand) uint64 { return ^uint64(0) >> r.IntN(16) &^ (1<<r.IntN(8) - 1) }, 1.7},
	{"three-wildcards", func(r *rand.Rand) uint64 { return ^(1<<r.IntN(64) | 1<<r.IntN(63) | 1<<r.IntN(62)) }, 3},
	{"random", func(r *rand.Rand) uint64 { a, b := r.Uint64(), r.Uint64(); return a | b }, 4.5},
}

// newWorkload returns items whose patterns match their own messages, and the same items in a random order.
func newWorkload(family maskFamily, maskCount, itemCount int) (items, shuffled []*item) {
	random := rand.New(rand.NewPCG(1, 2))
	masks := make([]uint64, maskCount)
	for i := range masks {
		masks[i] = family.newMask(random)
	}
	for i := range uint64(itemCount) {
		it, tag, mask := newItem(), random.Uint64()&^serialMask|i, masks[random.IntN(maskCount)]
		it.message.Tag, it.message.Order = tag, i
		it.receive.Pattern = Pattern{0, tag & mask, mask}
		items = append(items, it)
	}
	shuffled = slices.Clone(items)
	random.Shuffle(itemCount, func(i, j int) { shuffled[i], shuffled[j] = shuffled[j], shuffled[i] })
	return items, shuffled
}

// matchPosted posts the receives and then matches the messages. It returns the steps in the tree and the hash lookups.
func matchPosted(tb testing.TB, items, shuffled []*item) (stepCount int) {
	var q Receives[item]
	for _, it := range items {
		q.Add(&it.receive)
	}
	for _, it := range shuffled {
		stepCount += len(q.indexes)
		if q.Take(0, it.message.Tag) != it {
			tb.Fatalf("tag %#x matched another receive", it.message.Tag)
		}
	}
	return stepCount + q.tree.stepCount
}

// matchUnexpected queues the messages and then matches the receives. It returns the steps in the tree,
// and the length of the queue for each index that was built.
func matchUnexpected(tb testing.TB, items, shuffled []*item) (stepCount int) {
	var q Messages[item]
	for _, it := range items {
		q.Add(&it.message)
	}
	for _, it := range shuffled {
		hadIndex, treeSteps := hasIndex(&q, it.receive.shape()), q.tree.stepCount
		if q.Find(it.receive.Pattern) != it {
			tb.Fatalf("pattern %x matched another message", it.receive.Pattern)
		}
		stepCount += q.tree.stepCount - treeSteps
		if !hadIndex && hasIndex(&q, it.receive.shape()) {
			stepCount += q.length
		}
		q.Remove(&it.message)
	}
	return stepCount
}

func hasIndex(q *Messages[item], s shape) bool {
	return slices.ContainsFunc(q.indexes, func(index messageIndex[item]) bool { return index.shape == s })
}

var queueKinds = []struct {
	name  string
	match func(tb testing.TB, items, shuffled []*item) int
}{{"posted", matchPosted}, {"unexpected", matchUnexpected}}

func TestStepsPerMatchWithManyMasks(t *testing.T) {
	const itemCount = 2000
	for _, kind := range queueKinds {
		for _, family := range maskFamilies {
			for _, maskCounts := range [][2]int{{30, 30}, {300, 3000}} {
				items, shuffled := newWorkload(family, maskCounts[0], itemCount)
				short := float64(kind.match(t, items, shuffled)) / itemCount
				items, shuffled = newWorkload(family, maskCounts[1], 10*itemCount)
				long := float64(kind.match(t, items, shuffled)) / (10 * itemCount)
				t.Logf("%s, %s, %v masks: %.0f and %.0f steps for each match", kind.name, family.name, maskCounts, short, long)
				if long > family.maxGrowth*short {
					t.Errorf("the steps grew %.2f times, expected at most %.1f", long/short, family.maxGrowth)
				}
			}
		}
	}
}

// Other shapes have split the tree on bits that this one ignores.
func TestAShapeThatIsSlowInTheTreeGetsAnIndex(t *testing.T) {
	var q Messages[item]
	items, shuffled := newWorkload(maskFamilies[0], 100, 5000)
	for _, it := range items {
		q.Add(&it.message)
	}
	for _, it := range shuffled {
		q.Find(it.receive.Pattern)
	}
	const highMask = ^uint64(serialMask)
	for _, it := range shuffled {
		if q.Find(Pattern{0, it.message.Tag & highMask, highMask}) != it {
			t.Fatalf("tag %#x matched another message", it.message.Tag)
		}
	}
	if !hasIndex(&q, shape{mask: highMask}) || len(q.indexes) > maxIndexes {
		t.Fatalf("mask %#x is not among the %d indexes, or they exceed maxIndexes", highMask, len(q.indexes))
	}
}

func TestEqualEntriesAreNotScannedRepeatedly(t *testing.T) {
	const equalCount, searchCount = 2000, 2000
	var index tree[item]
	for order := range uint64(equalCount) {
		index.add(nil, newExactKey(0, 0), order)
	}
	it := newItem()
	for tag := uint64(1); tag <= searchCount; tag++ {
		entry := index.add(it, newExactKey(0, tag), equalCount+tag)
		if index.find(newExactKey(0, tag)) != it {
			t.Fatalf("tag %d was not found", tag)
		}
		index.remove(entry)
	}
	if limit := 20 * (equalCount + searchCount); index.stepCount > limit {
		t.Fatalf("the searches took %d steps, expected at most %d", index.stepCount, limit)
	}
}

// BenchmarkManyMasks matches in a random order. The larger case has 10 times the entries and the masks.
func BenchmarkManyMasks(b *testing.B) {
	for _, kind := range queueKinds {
		for _, family := range maskFamilies {
			for _, count := range []int{3000, 30000} {
				b.Run(fmt.Sprintf("%s/%s/%d", kind.name, family.name, count), func(b *testing.B) {
					items, shuffled := newWorkload(family, count/10, count)
					for b.Loop() {
						kind.match(b, items, shuffled)
					}
					b.ReportMetric(float64(b.Elapsed().Nanoseconds())/float64(b.N*count), "ns/match")
				})
			}
		}
	}
}
