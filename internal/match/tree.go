package match

import (
	"math/bits"

	"github.com/weft/weft/internal/list"
)

const (
	// leafScanLimit is how many entries of a leaf a search may skip without splitting the leaf.
	leafScanLimit = 16
	keyBitCount   = 128
)

// ternaryKey is a tag and then a source, in which each bit is one, zero or a wildcard.
type ternaryKey struct{ ones, zeros [keyBitCount / 64]uint64 }

func (p Pattern) ternaryKey() ternaryKey {
	k := ternaryKey{ones: [2]uint64{p.Tag}, zeros: [2]uint64{p.Mask &^ p.Tag}}
	if p.From != AnySource {
		k.ones[1], k.zeros[1] = uint64(p.From), ^uint64(p.From)
	}
	return k
}

func newExactKey(from int, tag uint64) ternaryKey { return Pattern{from, tag, ^uint64(0)}.ternaryKey() }

// getConflicts returns the bits of a word that are one in one key and zero in the other.
func (k *ternaryKey) getConflicts(other *ternaryKey, word int) uint64 {
	return k.ones[word]&other.zeros[word] | k.zeros[word]&other.ones[word]
}

func (k *ternaryKey) matches(other *ternaryKey) bool {
	return k.getConflicts(other, 0)|k.getConflicts(other, 1) == 0
}

// generalize makes a wildcard of each bit in which k differs from other.
func (k *ternaryKey) generalize(other *ternaryKey) {
	for word := range k.ones {
		k.ones[word] &= other.ones[word]
		k.zeros[word] &= other.zeros[word]
	}
}

// The values of a bit of a ternaryKey.
const (
	wildcardDigit = iota
	zeroDigit
	oneDigit
	digitCount
)

func (k *ternaryKey) getDigit(bit uint) uint64 {
	return k.zeros[bit/64]>>(bit%64)&1*zeroDigit + k.ones[bit/64]>>(bit%64)&1*oneDigit
}

// tree is a decision tree that finds the earliest entry that matches a key, for any mix of masks, in memory that does not
// depend on their number. A search that skips many entries of a leaf splits it, on a bit that excludes some of them. No bit
// occurs twice on a path, so an entry moves at most keyBitCount times.
//
// A search takes logarithmic time if the bits that all masks compare distinguish the entries. With random masks and
// tags, it takes about the square root of the number of entries. The zero value is empty.
type tree[T any] struct {
	root *treeNode[T]
	// bitWeights is, for each bit, a moving average of how often the searches that split a leaf compared it.
	bitWeights *[keyBitCount]uint16
	// stepCount counts the nodes and entries that searches have examined or moved.
	stepCount int

	freeNodes   list.FreeList[treeNode[T]]
	freeEntries list.FreeList[treeEntry[T]]
}

// treeNode is a leaf if it has entries. Otherwise it has a child for each value of splitBit that occurs below it.
type treeNode[T any] struct {
	// commonKey matches whatever an entry below the node matches. firstOrder is the lowest order of those entries.
	commonKey  ternaryKey
	firstOrder uint64
	entries    list.List[treeEntry[T]]
	children   [digitCount]*treeNode[T]
	splitBit   uint
	parent     *treeNode[T]
}

type treeEntry[T any] struct {
	key   ternaryKey
	order uint64
	node  list.Node[treeEntry[T]]
	leaf  *treeNode[T]
	item  *T
}

// add inserts item, whose order must be higher than those in t.
func (t *tree[T]) add(item *T, key ternaryKey, order uint64) *treeEntry[T] {
	entry := t.freeEntries.Get()
	if entry == nil {
		entry = new(treeEntry[T])
	}
	entry.key, entry.order, entry.item, entry.node.Item = key, order, item, entry
	t.insertBelow(nil, entry)
	return entry
}

// getLink returns the pointer that leads from parent towards key. The parent of the root is nil.
func (t *tree[T]) getLink(parent *treeNode[T], key *ternaryKey) **treeNode[T] {
	if parent == nil {
		return &t.root
	}
	return &parent.children[key.getDigit(parent.splitBit)]
}

func (t *tree[T]) insertBelow(parent *treeNode[T], entry *treeEntry[T]) {
	for {
		link := t.getLink(parent, &entry.key)
		n := *link
		if n == nil {
			n = t.newLeaf(parent, entry)
			*link = n
		} else {
			n.commonKey.generalize(&entry.key)
			if n.entries.Empty() {
				parent = n
				continue
			}
		}
		entry.leaf = n
		n.entries.PushBack(&entry.node)
		return
	}
}

func (t *tree[T]) newLeaf(parent *treeNode[T], first *treeEntry[T]) *treeNode[T] {
	n := t.freeNodes.Get()
	if n == nil {
		n = new(treeNode[T])
	}
	n.commonKey, n.firstOrder, n.parent = first.key, first.order, parent
	return n
}

func (t *tree[T]) remove(entry *treeEntry[T]) {
	n := entry.leaf
	n.entries.Remove(&entry.node)
	for n != nil && n.firstOrder == entry.order {
		parent := n.parent
		if !n.updateFirstOrder() {
			*t.getLink(parent, &entry.key), n.parent = nil, nil
			t.freeNodes.Put(n, maxRetainedEntries)
		}
		n = parent
	}
	entry.leaf, entry.item = nil, nil
	t.freeEntries.Put(entry, maxRetainedEntries)
}

// updateFirstOrder follows the removal of the earliest entry below n, and reports whether any is left.
func (n *treeNode[T]) updateFirstOrder() bool {
	const noOrder = ^uint64(0)
	n.firstOrder = noOrder
	if first := n.entries.Front(); first != nil {
		n.firstOrder = first.Item.order
	}
	for _, child := range n.children {
		if child != nil {
			n.firstOrder = min(n.firstOrder, child.firstOrder)
		}
	}
	return n.firstOrder != noOrder
}

// find returns the item of the earliest entry that matches key, or nil.
func (t *tree[T]) find(key ternaryKey) *T {
	if entry := t.search(t.root, &key, nil); entry != nil {
		return entry.item
	}
	return nil
}

// search returns the earliest entry below n that matches key, or best if that is earlier. n and best may be nil.
func (t *tree[T]) search(n *treeNode[T], key *ternaryKey, best *treeEntry[T]) *treeEntry[T] {
	if n == nil {
		return best
	}
	t.stepCount++
	if best != nil && best.order < n.firstOrder || !n.commonKey.matches(key) {
		return best
	}
	if !n.entries.Empty() {
		return t.searchLeaf(n, key, best)
	}
	// An early match excludes the most nodes.
	children := n.children
	for digit, child := range children {
		if child != nil && child.firstOrder == n.firstOrder {
			children[0], children[digit] = child, children[0]
		}
	}
	for _, child := range children {
		best = t.search(child, key, best)
	}
	return best
}

func (t *tree[T]) searchLeaf(leaf *treeNode[T], key *ternaryKey, best *treeEntry[T]) *treeEntry[T] {
	skippedCount := 0
	for n := leaf.entries.Front(); n != nil && (best == nil || n.Item.order < best.order); n = n.Next() {
		if n.Item.key.matches(key) {
			best = n.Item
			break
		}
		skippedCount++
	}
	t.stepCount += skippedCount
	if skippedCount > leafScanLimit {
		t.split(leaf, key)
	}
	return best
}

// split moves the entries of a leaf, the first of which do not match key, to new children.
func (t *tree[T]) split(leaf *treeNode[T], key *ternaryKey) {
	t.updateBitWeights(key)
	leaf.splitBit = t.selectSplitBit(leaf, key)
	for entry := range leaf.entries.All {
		leaf.entries.RemoveFront()
		t.insertBelow(leaf, entry)
		t.stepCount++
	}
}

func (t *tree[T]) updateBitWeights(key *ternaryKey) {
	const decayDivisor, increment = 16, 256
	if t.bitWeights == nil {
		t.bitWeights = new([keyBitCount]uint16)
	}
	for bit := range uint(keyBitCount) {
		t.bitWeights[bit] -= t.bitWeights[bit] / decayDivisor
		if key.getDigit(bit) != wildcardDigit {
			t.bitWeights[bit] += increment
		}
	}
}

// selectSplitBit takes the first entries of leaf as a sample. Of the bits in which they conflict with key, it returns the
// one that separates the most pairs of them, for the most searches.
func (t *tree[T]) selectSplitBit(leaf *treeNode[T], key *ternaryKey) (bestBit uint) {
	var sample [leafScanLimit]*ternaryKey
	n := leaf.entries.Front()
	for i := range sample {
		sample[i], n = &n.Item.key, n.Next()
	}
	bestScore := 0
	for word := range key.ones {
		var candidates uint64
		for _, k := range sample {
			candidates |= k.getConflicts(key, word)
		}
		for ; candidates != 0; candidates &= candidates - 1 {
			bit := uint(64*word + bits.TrailingZeros64(candidates))
			var counts [digitCount]int
			for _, k := range sample {
				counts[k.getDigit(bit)]++
			}
			// Every search visits the wildcard child, so a pair with a wildcard counts half.
			zeros, ones := counts[zeroDigit], counts[oneDigit]
			score := (1 + 2*zeros*ones + counts[wildcardDigit]*(zeros+ones)) * int(t.bitWeights[bit])
			if score > bestScore {
				bestBit, bestScore = bit, score
			}
		}
	}
	return bestBit
}

// appendItems appends the items below n, which may be nil, in no particular order.
func (n *treeNode[T]) appendItems(items []*T) []*T {
	if n == nil {
		return items
	}
	for entry := range n.entries.All {
		items = append(items, entry.item)
	}
	for _, child := range n.children {
		items = child.appendItems(items)
	}
	return items
}
