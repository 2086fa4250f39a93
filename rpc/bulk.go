package rpc

import (
	"context"
	"errors"

	"github.com/weft/weft"
)

// MaxBulkCount is the limit on the bulk buffers of one call.
const MaxBulkCount = 256

// A Bulk is a buffer of the caller that a handler accesses with one-sided operations; see [ServerCall.Bulk]. Once
// the call has ended at the client, however it ends, no access touches the buffer, and later ones fail. A Bulk can serve many calls.
type Bulk struct {
	// bind returns a key, and a function that revokes it.
	bind func(*weft.Endpoint) (weft.Key, func(), error)
}

// BulkOf returns a slice of elements without pointers as a bulk buffer. The handler has the given rights to it.
func BulkOf[T any](slice []T, rights weft.Rights) Bulk {
	return Bulk{func(e *weft.Endpoint) (weft.Key, func(), error) {
		segment, key, err := bindSlice(e, slice, rights)
		return key, export{segment: segment}.close, err
	}}
}

// BulkOnDevice returns size bytes at an address on the GPU with the given index as a bulk buffer, as
// [weft.Endpoint.DeviceSegmentAt] takes them. Work that writes to them must have completed before the call.
//
// With exactly [weft.ReadWrite], a server on the same host copies between its device and the buffer directly.
// If that server is stopped after it has accessed the buffer, the call cannot end until it continues or exits.
func BulkOnDevice(index int, address uintptr, size int, rights weft.Rights) Bulk {
	return Bulk{func(e *weft.Endpoint) (weft.Key, func(), error) {
		segment, err := e.DeviceSegmentAt(index, address, size)
		if err != nil {
			return weft.Key{}, nil, err
		}
		revoke := func() { _ = segment.Close(context.Background()) } // the key is revoked in any case
		key, err := segment.Bind(rights)
		if err != nil {
			revoke()
		}
		return key, revoke, err
	}}
}

// boundBulk has the function that revokes each bulk buffer of a call.
type boundBulk []func()

// bindBulk returns the binary forms of the buffers' keys. The caller revokes the buffers, even after an error.
func bindBulk(e *weft.Endpoint, buffers []Bulk) (keys string, bound boundBulk, failure *Error) {
	if len(buffers) > MaxBulkCount {
		return "", nil, newError(ResourceExhausted, "the call has %d bulk buffers, over the limit of %d", len(buffers), MaxBulkCount)
	}
	var encoded []byte
	for i, buffer := range buffers {
		if buffer.bind == nil {
			return "", bound, newError(InvalidArgument, "bulk buffer %d is zero", i)
		}
		key, revoke, err := buffer.bind(e)
		if err != nil {
			code := InvalidArgument
			if errors.Is(err, weft.ErrClosed) {
				code = Unavailable
			}
			return "", bound, newError(code, "bulk buffer %d: %w", i, err)
		}
		bound = append(bound, revoke)
		encoded, _ = key.AppendBinary(encoded) // never fails
	}
	return string(encoded), bound, nil
}

func (b boundBulk) revoke() {
	for _, revoke := range b {
		revoke()
	}
}

// BulkCount returns the number of bulk buffers that the caller has attached.
func (c *ServerCall) BulkCount() int { return len(c.bulkKeys) / weft.KeySize }

// Bulk returns the caller's bulk buffer with the given index, as elements of type T. If there is none, its
// length is 0 and every operation on it fails. The handler must complete its operations before it returns.
func (c *ServerCall) Bulk[T any](index int) weft.Remote[T] {
	var key weft.Key
	if index >= 0 && index < c.BulkCount() {
		_ = key.UnmarshalBinary([]byte(c.bulkKeys[index*weft.KeySize:][:weft.KeySize])) // the length is right
	}
	return weft.RemoteAt[T](c.Peer(), key, 0)
}
