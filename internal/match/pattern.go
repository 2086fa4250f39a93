// Package match implements tag matching: the posted-receive queue and the
// unexpected-message queue. The earliest entry matches.
//
// Most programs receive in about the order in which messages arrive, so both
// queues first scan their few oldest entries, and build hash indexes only
// when that fails. There is one index for each shape of pattern in use: a tag
// mask, with or without a wildcard source. A match then takes amortized constant
// time. Shapes beyond maxIndexes share one decision tree.
package match

import "github.com/weft/weft/internal/list"

// AnySource in Pattern.From matches every sender.
const AnySource = -1

// linearScanLimit is how many entries are compared directly before an index is used.
const linearScanLimit = 8

// maxIndexes bounds the memory of a queued message, and the hash lookups for an arriving one.
const maxIndexes = 8

// Pattern selects messages: those from From whose tag has Tag's bits where Mask has ones.
type Pattern struct {
	From int
	// Tag must be zero where Mask is.
	Tag, Mask uint64
}

// Matches reports whether p selects a message.
func (p Pattern) Matches(from int, tag uint64) bool {
	return tag&p.Mask == p.Tag && (p.From == from || p.From == AnySource)
}

type shape struct {
	mask      uint64
	anySource bool
}

func (p Pattern) shape() shape { return shape{p.Mask, p.From == AnySource} }

// key is what a message and the patterns of one shape that match it have in common.
type key struct {
	from int
	tag  uint64
}

func (p Pattern) key() key { return key{p.From, p.Tag} }

func (s shape) key(from int, tag uint64) key {
	if s.anySource {
		from = AnySource
	}
	return key{from, tag & s.mask}
}

// maxRetainedEntries is the largest index whose memory is kept once it is empty.
const maxRetainedEntries = 4096

// buckets holds a queue for each key that has entries.
type buckets[T any] map[key]list.List[T]

func (b buckets[T]) front(k key) *list.Node[T] {
	bucket := b[k]
	return bucket.Front()
}

func (b buckets[T]) add(k key, n *list.Node[T]) {
	bucket := b[k]
	bucket.PushBack(n)
	b[k] = bucket
}

func (b buckets[T]) remove(k key, n *list.Node[T]) {
	bucket := b[k]
	bucket.Remove(n)
	if bucket.Empty() {
		delete(b, k)
	} else {
		b[k] = bucket
	}
}
