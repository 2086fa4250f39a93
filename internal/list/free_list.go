package list

// FreeList keeps a bounded number of objects for reuse. The zero value is empty.
type FreeList[T any] struct{ items []*T }

// Get returns an object that Put has kept, or nil.
func (l *FreeList[T]) Get() *T {
	last := len(l.items) - 1
	if last < 0 {
		return nil
	}
	item := l.items[last]
	l.items[last] = nil
	l.items = l.items[:last]
	return item
}

// Put keeps item and reports true, unless l has maxLength objects already.
func (l *FreeList[T]) Put(item *T, maxLength int) bool {
	if len(l.items) >= maxLength {
		return false
	}
	l.items = append(l.items, item)
	return true
}
