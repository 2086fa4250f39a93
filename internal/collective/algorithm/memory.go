package algorithm

import (
	"github.com/weft/weft/internal/arith"
	"github.com/weft/weft/internal/memory"
)

// An algorithm only slices its buffers, and passes them to Network or to the methods of State. So they can stand for
// memory that the CPU cannot access, which a Memory then copies and combines.

// Memory operates on the buffers of a call that may involve device memory.
type Memory interface {
	// Copy takes slices of one length, which are the same or do not overlap.
	Copy(dst, src []byte) error
	Combine(f arith.Function, dst, left, right []byte) error
	// ReceiveAndCombine is Network.Receive to remote and then Combine, except that it need not write remote.
	ReceiveAndCombine(from int, dst, local, remote []byte, isRemoteLeft bool) error
	// GetScratch returns nil if host memory is to be used.
	GetScratch(size int) []byte
	ReleaseScratch(scratch []byte)
}

// Scratch is temporary memory of a call.
type Scratch struct {
	Bytes []byte
	// It belongs to buffer, or else to memory.
	buffer *memory.Buffer
	memory Memory
}

// GetScratch returns size bytes, where the call's buffers are.
func (s *State) GetScratch(size int) Scratch {
	if s.Memory != nil {
		if bytes := s.Memory.GetScratch(size); bytes != nil {
			return Scratch{Bytes: bytes, memory: s.Memory}
		}
	}
	buffer := s.Buffers.Get(size)
	return Scratch{Bytes: buffer.Bytes, buffer: buffer}
}

// Release returns the memory.
func (s Scratch) Release() {
	if s.buffer != nil {
		s.buffer.Release()
	} else {
		s.memory.ReleaseScratch(s.Bytes)
	}
}

// Copy is the built-in copy, for slices that are the same or do not overlap.
func (s *State) Copy(dst, src []byte) int {
	size := min(len(dst), len(src))
	if s.Memory == nil {
		CopyIfDistinct(dst[:size], src[:size])
	} else if s.Err == nil && size > 0 {
		s.Err = s.Memory.Copy(dst[:size], src[:size])
	}
	return size
}
