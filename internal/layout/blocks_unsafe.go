package layout

import "unsafe"

// blockLimit returns the number of indexes for which run bytes at index*unit fit in memory of length bytes.
func blockLimit(length, unit, run int) uint {
	if run > length {
		return 0
	}
	return uint((length-run)/unit) + 1
}

// moveBlocks moves run bytes at each index*unit between memory and packed. At
// an index out of range it returns false, having moved only some.
func moveBlocks(dir direction, packed, memory []byte, indexes []int, unit, run int) bool {
	limit := blockLimit(len(memory), unit, run)
	p, m := basePointer(packed[:len(indexes)*run]), basePointer(memory)
	switch run {
	case 1:
		return moveWords[[1]byte](dir, p, m, indexes, unit, limit)
	case 2:
		return moveWords[[2]byte](dir, p, m, indexes, unit, limit)
	case 4:
		return moveWords[[4]byte](dir, p, m, indexes, unit, limit)
	case 8:
		return moveWords[[8]byte](dir, p, m, indexes, unit, limit)
	case 16:
		return moveWords[[16]byte](dir, p, m, indexes, unit, limit)
	}
	for i, index := range indexes {
		if uint(index) >= limit {
			return false
		}
		moveRun(dir, packed[i*run:], memory[index*unit:][:run])
	}
	return true
}

func moveWords[W word](dir direction, packed, memory unsafe.Pointer, indexes []int, unit int, limit uint) bool {
	words := unsafe.Slice((*W)(packed), len(indexes))
	var done int
	if dir == pack {
		done = packUnrolled(words, memory, indexes, unit, limit)
	} else {
		done = unpackUnrolled(words, memory, indexes, unit, limit)
	}
	for i := done; i < len(indexes); i++ {
		index := indexes[i]
		if uint(index) >= limit {
			return false
		}
		if w := (*W)(unsafe.Add(memory, index*unit)); dir == pack {
			words[i] = *w
		} else {
			*w = words[i]
		}
	}
	return true
}

// packUnrolled moves four words at a time while their indexes are in range, and returns how many it moved.
func packUnrolled[W word](words []W, memory unsafe.Pointer, indexes []int, unit int, limit uint) (i int) {
	first, packed := unsafe.Pointer(unsafe.SliceData(indexes)), unsafe.Pointer(unsafe.SliceData(words))
	for end := len(indexes) - 3; i < end; i += 4 {
		four := (*[4]int)(unsafe.Add(first, uintptr(i)*unsafe.Sizeof(i)))
		a, b, c, d := four[0], four[1], four[2], four[3]
		if uint(a) >= limit || uint(b) >= limit || uint(c) >= limit || uint(d) >= limit {
			break
		}
		w := (*[4]W)(unsafe.Add(packed, uintptr(i)*unsafe.Sizeof(words[0])))
		w[0] = *(*W)(unsafe.Add(memory, a*unit))
		w[1] = *(*W)(unsafe.Add(memory, b*unit))
		w[2] = *(*W)(unsafe.Add(memory, c*unit))
		w[3] = *(*W)(unsafe.Add(memory, d*unit))
	}
	return i
}

// unpackUnrolled is the inverse of packUnrolled. It is separate so that neither loop tests the direction.
func unpackUnrolled[W word](words []W, memory unsafe.Pointer, indexes []int, unit int, limit uint) (i int) {
	first, packed := unsafe.Pointer(unsafe.SliceData(indexes)), unsafe.Pointer(unsafe.SliceData(words))
	for end := len(indexes) - 3; i < end; i += 4 {
		four := (*[4]int)(unsafe.Add(first, uintptr(i)*unsafe.Sizeof(i)))
		a, b, c, d := four[0], four[1], four[2], four[3]
		if uint(a) >= limit || uint(b) >= limit || uint(c) >= limit || uint(d) >= limit {
			break
		}
		w := (*[4]W)(unsafe.Add(packed, uintptr(i)*unsafe.Sizeof(words[0])))
		*(*W)(unsafe.Add(memory, a*unit)) = w[0]
		*(*W)(unsafe.Add(memory, b*unit)) = w[1]
		*(*W)(unsafe.Add(memory, c*unit)) = w[2]
		*(*W)(unsafe.Add(memory, d*unit)) = w[3]
	}
	return i
}
