package match

import (
	"cmp"
	"slices"

	"github.com/weft/weft/internal/list"
)

// Receive is the part of a T that is queued in Receives.
type Receive[T any] struct {
	Pattern
	node  list.Node[Receive[T]]
	owner *T
	// order is zero until the receive is indexed, and then increases with the time of posting.
	order uint64
	// treeEntry is set if it is indexed in the tree.
	treeEntry *treeEntry[Receive[T]]
}

// Init binds r to the value that holds it.
func (r *Receive[T]) Init(owner *T) { r.node.Item, r.owner = r, owner }

// Receives is the posted-receive queue. The zero value is empty.
type Receives[T any] struct {
	recent list.List[Receive[T]]
	// Every indexed receive is older than every recent one.
	indexedCount int
	lastOrder    uint64
	indexes      []receiveIndex[T]
	// spare is the last index that emptied, kept so that steady use allocates nothing.
	spare buckets[Receive[T]]
	// tree has the receives for whose shape no index was available.
	tree tree[Receive[T]]
}

type receiveIndex[T any] struct {
	shape   shape
	buckets buckets[Receive[T]]
	// createdAt is the value of Receives.lastOrder when the index was made.
	createdAt uint64
}

// Empty reports whether q has no receive.
func (q *Receives[T]) Empty() bool { return q.recent.Empty() && q.indexedCount == 0 }

// Add posts r, whose pattern is set.
func (q *Receives[T]) Add(r *Receive[T]) { q.recent.PushBack(&r.node) }

// Oldest returns the owner of the earliest receive if no receive is indexed, and otherwise nil.
func (q *Receives[T]) Oldest() *T {
	if n := q.recent.Front(); n != nil && q.indexedCount == 0 {
		return n.Item.owner
	}
	return nil
}

// RemoveOldest removes the receive that Oldest has just returned.
func (q *Receives[T]) RemoveOldest() { q.recent.RemoveFront() }

// All ranges over the owners of the receives, earliest first. The loop must not change q.
func (q *Receives[T]) All(yield func(*T) bool) {
	indexed := q.tree.root.appendItems(nil)
	for _, index := range q.indexes {
		for _, bucket := range index.buckets {
			indexed = slices.AppendSeq(indexed, bucket.All)
		}
	}
	slices.SortFunc(indexed, func(a, b *Receive[T]) int { return cmp.Compare(a.order, b.order) })
	for _, r := range slices.AppendSeq(indexed, q.recent.All) {
		if !yield(r.owner) {
			return
		}
	}
}

// Take removes the earliest receive that matches a message, and returns its owner or nil.
func (q *Receives[T]) Take(from int, tag uint64) *T {
	r := q.findIndexed(from, tag)
	if r == nil {
		r = q.findRecent(from, tag)
	}
	if r == nil {
		return nil
	}
	q.Remove(r)
	return r.owner
}

// Remove removes r, which must be in q.
func (q *Receives[T]) Remove(r *Receive[T]) {
	if r.order == 0 {
		q.recent.Remove(&r.node)
		return
	}
	r.order = 0
	q.indexedCount--
	if r.treeEntry != nil {
		q.tree.remove(r.treeEntry)
		r.treeEntry = nil
		return
	}
	i := q.findIndex(r.shape())
	index := q.indexes[i].buckets
	index.remove(r.key(), &r.node)
	if len(index) == 0 {
		// A map keeps the memory of its largest size.
		if q.lastOrder-q.indexes[i].createdAt <= maxRetainedEntries {
			q.spare = index
		}
		q.indexes = slices.Delete(q.indexes, i, i+1)
	}
}

func (q *Receives[T]) findIndexed(from int, tag uint64) (earliest *Receive[T]) {
	if q.tree.root != nil {
		earliest = q.tree.find(newExactKey(from, tag))
	}
	for _, index := range q.indexes {
		n := index.buckets.front(index.shape.key(from, tag))
		if n != nil && (earliest == nil || n.Item.order < earliest.order) {
			earliest = n.Item
		}
	}
	return earliest
}

// findRecent indexes all but a few of the receives that it skips, so that none is scanned repeatedly.
func (q *Receives[T]) findRecent(from int, tag uint64) *Receive[T] {
	skippedCount := 0
	for n := q.recent.Front(); n != nil; n = n.Next() {
		if n.Item.Matches(from, tag) {
			return n.Item
		}
		skippedCount++
		if skippedCount > linearScanLimit {
			q.addToIndex(q.recent.Front().Item)
		}
	}
	return nil
}

func (q *Receives[T]) addToIndex(r *Receive[T]) {
	q.recent.Remove(&r.node)
	q.indexedCount++
	q.lastOrder++
	r.order = q.lastOrder
	i := q.findIndex(r.shape())
	if i < 0 && len(q.indexes) == maxIndexes {
		r.treeEntry = q.tree.add(r, r.ternaryKey(), r.order)
		return
	}
	if i < 0 {
		if q.spare == nil {
			q.spare = buckets[Receive[T]]{}
		}
		i = len(q.indexes)
		q.indexes = append(q.indexes, receiveIndex[T]{r.shape(), q.spare, q.lastOrder})
		q.spare = nil
	}
	q.indexes[i].buckets.add(r.key(), &r.node)
}

func (q *Receives[T]) findIndex(s shape) int {
	return slices.IndexFunc(q.indexes, func(index receiveIndex[T]) bool { return index.shape == s })
}
