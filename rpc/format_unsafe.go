package rpc

import (
	"fmt"
	"unsafe"
)

// encode returns the bytes of message, whose format is f. For a slice or a string they are the message's own memory.
func encode[T any](f *format, message T) (payload, error) {
	address := unsafe.Pointer(&message)
	switch f.kind {
	case valueFormat:
		return clonePayload(unsafe.Slice((*byte)(address), unsafe.Sizeof(message)), true), nil
	case sliceFormat:
		elements := *(*[]byte)(address)
		return payload{bytes: unsafe.Slice(unsafe.SliceData(elements), len(elements)*f.elementSize)}, nil
	case stringFormat:
		text := *(*string)(address)
		return payload{bytes: unsafe.Slice(unsafe.StringData(text), len(text))}, nil
	case bufferFormat:
		if buffer := *(**Buffer)(address); buffer != nil {
			return payload{buffer.Bytes, buffer}, nil
		}
		return payload{}, nil
	default:
		return marshal(f, message)
	}
}

// decode takes over p, which must have been allocated as f.isPooled says. A slice is
// then aligned, since Go aligns an allocation to the highest power of two up to 8 that divides its size.
func decode[T any](f *format, p payload) (message T, err error) {
	address, size := unsafe.Pointer(&message), len(p.bytes)
	switch f.kind {
	case valueFormat:
		if expected := int(unsafe.Sizeof(message)); size == expected {
			copy(unsafe.Slice((*byte)(address), size), p.bytes)
		} else {
			err = fmt.Errorf("it has %d bytes, expected %d", size, expected)
		}
		p.buffer.Release()
	case sliceFormat:
		if count := size / f.elementSize; count*f.elementSize == size {
			*(*[]byte)(address) = p.bytes[:count:count]
		} else {
			err = fmt.Errorf("its %d bytes are not a whole number of %d-byte elements", size, f.elementSize)
		}
	case stringFormat:
		*(*string)(address) = unsafe.String(unsafe.SliceData(p.bytes), size)
	case bufferFormat:
		*(**Buffer)(address) = p.buffer
	default:
		message, err = unmarshal[T](f, p.bytes)
		p.buffer.Release()
	}
	return message, err
}
