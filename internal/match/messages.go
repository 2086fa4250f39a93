package match

import "github.com/weft/weft/internal/list"

// A shape that has no index replaces the least recently used one only after the tree has taken evictionSteps steps
// for each queued message. So the shapes that are slow in the tree get an index, and rebuilding costs less than the searches.
const evictionSteps = 64

// minEvictionLength makes evictions, which allocate, rare in a short queue.
const minEvictionLength = 1024

// Message is the part of a T that is queued in Messages.
type Message[T any] struct {
	From int
	Tag  uint64
	// Order increases with the time of arrival.
	Order uint64

	node  list.Node[Message[T]]
	owner *T
	// entries[i] links the message into index i, while its Item is set.
	entries []*list.Node[Message[T]]
	// treeEntry is set while the message is in the tree.
	treeEntry *treeEntry[Message[T]]
}

// Init binds m to the value that holds it.
func (m *Message[T]) Init(owner *T) { m.node.Item, m.owner = m, owner }

// Messages is the unexpected-message queue. The zero value is empty.
type Messages[T any] struct {
	all     list.List[Message[T]]
	indexes []messageIndex[T]
	lookups uint64

	// tree serves the shapes that have no index. It has the messages up to lastInTree, or none if that is nil.
	tree       tree[Message[T]]
	lastInTree *list.Node[Message[T]]
	// lastEvictionStep is tree.stepCount at the latest eviction.
	lastEvictionStep int

	length, peakLength int
}

type messageIndex[T any] struct {
	shape   shape
	buckets buckets[Message[T]]
	// next is the first message that is not in the index, or nil.
	next     *list.Node[Message[T]]
	lastUsed uint64
}

// Empty reports whether q has no message.
func (q *Messages[T]) Empty() bool { return q.all.Empty() }

// Oldest returns the owner of the earliest message, or nil.
func (q *Messages[T]) Oldest() *T {
	if q.all.Empty() {
		return nil
	}
	return q.all.Front().Item.owner
}

// Add queues m, which arrived after all the others.
func (q *Messages[T]) Add(m *Message[T]) {
	q.all.PushBack(&m.node)
	q.countAdded()
	for i := range q.indexes {
		if q.indexes[i].next == nil {
			q.indexes[i].next = &m.node
		}
	}
}

// Restore queues m at the position given by its Order, in linear time.
func (q *Messages[T]) Restore(m *Message[T]) {
	later := q.all.Front()
	for later != nil && later.Item.Order < m.Order {
		later = later.Next()
	}
	for q.lastInTree != nil && q.lastInTree.Item.Order > m.Order {
		q.removeFromTree(q.lastInTree.Item)
	}
	q.all.InsertBefore(&m.node, later)
	q.countAdded()
	for i := range q.indexes {
		q.resetIndex(i, q.indexes[i].shape)
	}
}

// Find returns the owner of the earliest message that matches p, or nil.
func (q *Messages[T]) Find(p Pattern) *T {
	n := q.all.Front()
	for range linearScanLimit {
		if n == nil {
			return nil
		}
		if p.Matches(n.Item.From, n.Item.Tag) {
			return n.Item.owner
		}
		n = n.Next()
	}
	i := q.findIndex(p.shape())
	if i < 0 {
		return q.findInTree(p)
	}
	index := &q.indexes[i]
	if n := index.buckets.front(p.key()); n != nil {
		return n.Item.owner
	}
	for ; index.next != nil; index.next = index.next.Next() {
		m := index.next.Item
		if p.Matches(m.From, m.Tag) {
			return m.owner
		}
		index.buckets.add(index.shape.key(m.From, m.Tag), m.getEntry(i))
	}
	return nil
}

// findInTree adds the messages that it skips to the tree, so that none is scanned repeatedly.
func (q *Messages[T]) findInTree(p Pattern) *T {
	if m := q.tree.find(p.ternaryKey()); m != nil {
		return m.owner
	}
	n := q.all.Front()
	if q.lastInTree != nil {
		n = q.lastInTree.Next()
	}
	for ; n != nil; n = n.Next() {
		m := n.Item
		if p.Matches(m.From, m.Tag) {
			return m.owner
		}
		m.treeEntry, q.lastInTree = q.tree.add(m, newExactKey(m.From, m.Tag), m.Order), n
	}
	return nil
}

func (q *Messages[T]) removeFromTree(m *Message[T]) {
	q.tree.remove(m.treeEntry)
	m.treeEntry = nil
	if q.lastInTree == &m.node {
		q.lastInTree = m.node.Prev()
	}
}

// Remove removes m, which must be in q.
func (q *Messages[T]) Remove(m *Message[T]) {
	for i := range q.indexes {
		index := &q.indexes[i]
		if index.next == &m.node {
			index.next = m.node.Next()
		} else if i < len(m.entries) && m.entries[i].Item != nil {
			index.buckets.remove(index.shape.key(m.From, m.Tag), m.entries[i])
			m.entries[i].Item = nil
		}
	}
	if m.treeEntry != nil {
		q.removeFromTree(m)
	}
	q.all.Remove(&m.node)
	q.length--
	if q.length == 0 && q.peakLength > maxRetainedEntries {
		// A map keeps the memory of its largest size.
		*q = Messages[T]{}
	}
}

func (q *Messages[T]) countAdded() {
	q.length++
	q.peakLength = max(q.peakLength, q.length)
}

func (m *Message[T]) getEntry(index int) *list.Node[Message[T]] {
	for len(m.entries) <= index {
		m.entries = append(m.entries, new(list.Node[Message[T]]))
	}
	m.entries[index].Item = m
	return m.entries[index]
}

// findIndex returns the index for s, creating it if necessary, or -1 if s must use the tree.
func (q *Messages[T]) findIndex(s shape) int {
	q.lookups++
	leastRecent := 0
	for i := range q.indexes {
		if q.indexes[i].shape == s {
			q.indexes[i].lastUsed = q.lookups
			return i
		}
		if q.indexes[i].lastUsed < q.indexes[leastRecent].lastUsed {
			leastRecent = i
		}
	}
	switch {
	case len(q.indexes) < maxIndexes:
		leastRecent = len(q.indexes)
		q.indexes = append(q.indexes, messageIndex[T]{})
	case q.tree.stepCount-q.lastEvictionStep > evictionSteps*max(q.length, minEvictionLength):
		q.lastEvictionStep = q.tree.stepCount
	default:
		return -1
	}
	q.resetIndex(leastRecent, s)
	return leastRecent
}

func (q *Messages[T]) resetIndex(i int, s shape) {
	for _, bucket := range q.indexes[i].buckets {
		for n := bucket.Front(); n != nil; n = n.Next() {
			n.Item = nil
		}
	}
	q.indexes[i] = messageIndex[T]{s, buckets[Message[T]]{}, q.all.Front(), q.lookups}
}
