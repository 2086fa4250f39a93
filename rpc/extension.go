package rpc

import (
	"encoding/binary"
	"errors"
	"fmt"
	"slices"

	"github.com/weft/weft"
)

// Metadata is text or binary values by key, which travel beside a call's messages. Keys are compared exactly.
type Metadata map[string][]string

// MaxMetadataSize is the limit on a call's metadata, and on each of its header
// and its trailer, in bytes. Each key and each value counts 8 bytes more than its length.
const MaxMetadataSize = 32 << 10

// Get returns the first value of key, or "".
func (m Metadata) Get(key string) string {
	if values := m[key]; len(values) > 0 {
		return values[0]
	}
	return ""
}

// merge returns m, which may be nil, with the values of other appended. It shares no slice with other.
func (m Metadata) merge(other Metadata) Metadata {
	if m == nil {
		m = make(Metadata, len(other))
	}
	for key, values := range other {
		m[key] = slices.Concat(m[key], values)
	}
	return m
}

func (m Metadata) checkSize(what string) *Error {
	const overhead = 8
	size := 0
	for key, values := range m {
		size += len(key) + overhead
		for _, value := range values {
			size += len(value) + overhead
		}
	}
	if size > MaxMetadataSize {
		return newSizeError(what, size, MaxMetadataSize, "MaxMetadataSize")
	}
	return nil
}

// An extension is a sequence of counts, each 4 bytes, and of strings, each a count and that many bytes.
// Metadata is a count of keys, and for each its string, a count of values and their strings.
// An empty extension stands for one in which all is empty.
type extension struct {
	// metadata is that of an open frame, or else the header.
	metadata, trailer Metadata
	// keys is the binary forms of the keys of bulk buffers.
	keys             string
	message, details string
}

func (x *extension) encode() []byte {
	if len(x.metadata)+len(x.trailer)+len(x.keys)+len(x.message)+len(x.details) == 0 {
		return nil
	}
	b := appendMetadata(appendMetadata(nil, x.metadata), x.trailer)
	return appendString(appendString(appendString(b, x.keys), x.message), x.details)
}

func appendCount(b []byte, count int) []byte {
	return binary.LittleEndian.AppendUint32(b, uint32(count))
}

func appendString(b []byte, s string) []byte { return append(appendCount(b, len(s)), s...) }

func appendMetadata(b []byte, m Metadata) []byte {
	b = appendCount(b, len(m))
	for key, values := range m {
		b = appendCount(appendString(b, key), len(values))
		for _, value := range values {
			b = appendString(b, value)
		}
	}
	return b
}

// parse sets x from its encoding, to which its strings then refer.
func (x *extension) parse(encoded string) error {
	if encoded == "" {
		return nil
	}
	r := extensionReader{rest: encoded}
	x.metadata, x.trailer = r.readMetadata(), r.readMetadata()
	x.keys, x.message, x.details = r.readString(), r.readString(), r.readString()
	switch {
	case r.isTruncated:
		return errors.New("a frame's extension is truncated")
	case r.rest != "":
		return fmt.Errorf("a frame's extension has %d bytes after its last field", len(r.rest))
	case len(x.keys)%weft.KeySize != 0:
		return fmt.Errorf("a frame's bulk keys have %d bytes, which is not a multiple of %d", len(x.keys), weft.KeySize)
	}
	return nil
}

type extensionReader struct {
	rest        string
	isTruncated bool
}

const countSize = 4

// readCount reads the number of items of at least itemSize bytes that follow, or returns 0 if they cannot fit.
func (r *extensionReader) readCount(itemSize int) int {
	if len(r.rest) >= countSize {
		count := int(binary.LittleEndian.Uint32([]byte(r.rest[:countSize])))
		r.rest = r.rest[countSize:]
		if count*itemSize <= len(r.rest) {
			return count
		}
	}
	r.rest, r.isTruncated = "", true
	return 0
}

func (r *extensionReader) readString() string {
	length := r.readCount(1)
	s := r.rest[:length]
	r.rest = r.rest[length:]
	return s
}

func (r *extensionReader) readMetadata() Metadata {
	keyCount := r.readCount(2 * countSize)
	if keyCount == 0 {
		return nil
	}
	m := make(Metadata, keyCount)
	for range keyCount {
		key := r.readString()
		values := make([]string, r.readCount(countSize))
		for i := range values {
			values[i] = r.readString()
		}
		m[key] = values
	}
	return m
}
