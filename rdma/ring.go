package rdma

const ringSize = 256 << 10

// ring allocates ranges of registered memory, which are freed in order. bytes extends
// beyond ringSize by the longest range, so that no range wraps.
type ring struct {
	bytes []byte
	// head and tail only grow. The bytes between them are allocated.
	head, tail uint64
}

func (r *ring) fits(size int) bool { return r.head+uint64(size)-r.tail <= ringSize }

// freeSpace returns the memory that starts at head.
func (r *ring) freeSpace() []byte { return r.bytes[r.head%ringSize:] }

// allocate allocates the first size bytes of freeSpace, and returns the value of tail that frees them.
func (r *ring) allocate(size int) uint64 {
	const cacheLine = 64
	r.head = min((r.head+uint64(size)+cacheLine-1)&^(cacheLine-1), r.head-r.head%ringSize+ringSize)
	return r.head
}
