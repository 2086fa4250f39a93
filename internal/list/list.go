// Package list is an intrusive doubly linked list: nodes are embedded in their
// items, so that queueing allocates nothing.
package list

// Node links an item into at most one list at a time.
type Node[T any] struct {
	next, prev *Node[T]
	// Item is the value that holds the node. Its owner sets it once.
	Item *T
}

// Next returns the node after n, or nil.
func (n *Node[T]) Next() *Node[T] { return n.next }

// Prev returns the node before n, or nil.
func (n *Node[T]) Prev() *Node[T] { return n.prev }

// List is a queue of nodes. The zero value is empty, and a list may be moved.
type List[T any] struct{ front, back *Node[T] }

// Empty reports whether l has no node.
func (l *List[T]) Empty() bool { return l.front == nil }

// Front returns the first node, or nil.
func (l *List[T]) Front() *Node[T] { return l.front }

// Back returns the last node, or nil.
func (l *List[T]) Back() *Node[T] { return l.back }

// PushBack adds n, which must be in no list, at the end.
func (l *List[T]) PushBack(n *Node[T]) {
	n.next, n.prev = nil, l.back
	if l.back == nil {
		l.front = n
	} else {
		l.back.next = n
	}
	l.back = n
}

// InsertBefore adds n in front of mark, or at the end if mark is nil.
func (l *List[T]) InsertBefore(n, mark *Node[T]) {
	if mark == nil {
		l.PushBack(n)
		return
	}
	n.next, n.prev = mark, mark.prev
	if mark.prev == nil {
		l.front = n
	} else {
		mark.prev.next = n
	}
	mark.prev = n
}

// RemoveFront removes the first node, which must exist.
func (l *List[T]) RemoveFront() {
	removed := l.front
	l.front, removed.next = removed.next, nil
	if l.front == nil {
		l.back = nil
	} else {
		l.front.prev = nil
	}
}

// Remove removes n, which must be in l.
func (l *List[T]) Remove(n *Node[T]) {
	if n.prev == nil {
		l.front = n.next
	} else {
		n.prev.next = n.next
	}
	if n.next == nil {
		l.back = n.prev
	} else {
		n.next.prev = n.prev
	}
	// A stale link would keep a chain of removed items reachable.
	n.next, n.prev = nil, nil
}

// All ranges over the items from front to back. The loop may remove the current item, and no other.
func (l *List[T]) All(yield func(*T) bool) {
	for n := l.front; n != nil; {
		item := n.Item
		n = n.next
		if !yield(item) {
			return
		}
	}
}
