package match

import (
	"slices"
	"testing"

	"pgregory.net/rapid"
)

type item struct {
	receive Receive[item]
	message Message[item]
}

func newItem() *item {
	it := new(item)
	it.receive.Init(it)
	it.message.Init(it)
	return it
}

// drawPattern draws from more shapes than maxIndexes. Most compare many bits, so that long queues form and leaves split.
func drawPattern(t *rapid.T) Pattern {
	ignored := rapid.Uint64Range(0, 255)
	mask := ^spreadBits(ignored.Draw(t, "first") & ignored.Draw(t, "second"))
	if rapid.IntRange(0, 19).Draw(t, "isSparse") == 10 {
		mask = ^mask
	}
	from, tag := drawEnvelope(t)
	return Pattern{from - rapid.IntRange(0, 1).Draw(t, "any")*(from-AnySource), tag & mask, mask}
}

// spreadBits moves the high half of a byte to the top of a tag.
func spreadBits(b uint64) uint64 { return b&15 | b>>4<<60 }

func drawEnvelope(t *rapid.T) (int, uint64) {
	const oddMultiplier = 157 // rapid prefers small numbers
	return rapid.IntRange(0, 3).Draw(t, "from"), spreadBits(rapid.Uint64Range(0, 255).Draw(t, "tag") * oddMultiplier % 256)
}

// takeFirst is the model: a linear search.
func takeFirst(items *[]*item, matches func(*item) bool) *item {
	i := slices.IndexFunc(*items, matches)
	if i < 0 {
		return nil
	}
	it := (*items)[i]
	*items = slices.Delete(*items, i, i+1)
	return it
}

func TestReceivesMatchAsALinearSearchDoes(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var q Receives[item]
		var model []*item
		for range 600 {
			switch action := rapid.IntRange(0, 9).Draw(t, "action"); {
			case action < 5:
				it := newItem()
				it.receive.Pattern = drawPattern(t)
				q.Add(&it.receive)
				model = append(model, it)
			case action < 9:
				from, tag := drawEnvelope(t)
				if q.Take(from, tag) != takeFirst(&model, func(it *item) bool { return it.receive.Matches(from, tag) }) {
					t.Fatal("the wrong receive was taken")
				}
			case len(model) > 0:
				canceled := rapid.SampledFrom(model).Draw(t, "canceled")
				q.Remove(&takeFirst(&model, func(it *item) bool { return it == canceled }).receive)
			}
			if q.Empty() != (len(model) == 0) {
				t.Fatalf("Empty is %t with %d receives", q.Empty(), len(model))
			}
			if oldest := q.Oldest(); oldest != nil && oldest != model[0] {
				t.Fatal("Oldest returned a later receive")
			}
		}
		if !slices.Equal(slices.Collect(q.All), model) {
			t.Fatal("All differs from the posted receives")
		}
		for _, it := range model {
			q.Remove(&it.receive)
		}
		if q.tree.root != nil {
			t.Fatal("the tree of an empty queue has nodes")
		}
	})
}

func TestMessagesMatchAsALinearSearchDoes(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var q Messages[item]
		var model, taken []*item
		for order := range uint64(600) {
			switch action := rapid.IntRange(0, 19).Draw(t, "action"); {
			case action < 11:
				it := newItem()
				it.message.From, it.message.Tag = drawEnvelope(t)
				it.message.Order = order
				q.Add(&it.message)
				model = append(model, it)
			case action < 19:
				p := drawPattern(t)
				expected := takeFirst(&model, func(it *item) bool { return p.Matches(it.message.From, it.message.Tag) })
				if q.Find(p) != expected {
					t.Fatal("the wrong message was found")
				}
				if expected != nil {
					q.Remove(&expected.message)
					taken = append(taken, expected)
				}
			case len(taken) > 0:
				q.Restore(&taken[0].message)
				model, taken = append(model, taken[0]), taken[1:]
				slices.SortFunc(model, func(a, b *item) int { return int(a.message.Order) - int(b.message.Order) })
			}
			if len(model) > 0 && q.Oldest() != model[0] {
				t.Fatal("the oldest message is not first")
			}
		}
	})
}

// BenchmarkReverseOrder shows that the time of a match does not grow with the queue.
func BenchmarkReverseOrder(b *testing.B) {
	for name, count := range map[string]int{"100": 100, "100000": 100000} {
		b.Run(name, func(b *testing.B) {
			var q Receives[item]
			items := make([]*item, count)
			for i := range items {
				items[i] = newItem()
				items[i].receive.Pattern = Pattern{0, uint64(i), ^uint64(0)}
			}
			for b.Loop() {
				for _, it := range items {
					q.Add(&it.receive)
				}
				for _, it := range slices.Backward(items) {
					q.Take(0, it.receive.Tag)
				}
			}
			b.ReportMetric(float64(b.Elapsed().Nanoseconds())/float64(b.N*count), "ns/match")
		})
	}
}
