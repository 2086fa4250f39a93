package rpc

import (
	"cmp"
	"fmt"
	"hash/crc32"
	"reflect"
)

// MaxNameLength is the limit on a method's name, in bytes.
const MaxNameLength = 224

// A Method is the name and the types of a unary procedure: one request, and one response.
type Method[Req, Resp any] struct{ definition *definition }

// A StreamMethod is the name and the types of a procedure in which each side sends any number of messages.
type StreamMethod[Req, Resp any] struct{ definition *definition }

// definition is a method without its types.
type definition struct {
	name              string
	isStream          bool
	request, response format
	// signature is a checksum of the formats, by which the server detects a client with another definition.
	signature uint32
	// err is set if the definition is invalid.
	err *Error
}

// A MethodOption configures a method.
type MethodOption func(*methodConfig)

type methodConfig struct{ codec Codec }

// WithCodec sets the codec for those of a method's two types that cannot travel as their bytes.
func WithCodec(codec Codec) MethodOption { return func(c *methodConfig) { c.codec = codec } }

// NewMethod defines a unary method. Types without pointers, slices of them, strings and [*Buffer] travel as their bytes,
// so both ends need the same layout; a difference fails the call. Any other type needs [WithCodec].
//
// If the definition is invalid, every call fails with InvalidArgument, and [Server.Register] panics.
func NewMethod[Req, Resp any](name string, opts ...MethodOption) Method[Req, Resp] {
	return Method[Req, Resp]{define(name, false, reflect.TypeFor[Req](), reflect.TypeFor[Resp](), opts)}
}

// NewStreamMethod defines a streaming method, under the rules of [NewMethod].
func NewStreamMethod[Req, Resp any](name string, opts ...MethodOption) StreamMethod[Req, Resp] {
	return StreamMethod[Req, Resp]{define(name, true, reflect.TypeFor[Req](), reflect.TypeFor[Resp](), opts)}
}

// Name returns the method's name.
func (m Method[Req, Resp]) Name() string { return m.definition.orInvalid().name }

// Name returns the method's name.
func (m StreamMethod[Req, Resp]) Name() string { return m.definition.orInvalid().name }

var zeroDefinition = &definition{err: newError(InvalidArgument, "the method is zero; define it with NewMethod or NewStreamMethod")}

func (d *definition) orInvalid() *definition { return cmp.Or(d, zeroDefinition) }

func define(name string, isStream bool, request, response reflect.Type, opts []MethodOption) *definition {
	var config methodConfig
	for _, apply := range opts {
		apply(&config)
	}
	d := &definition{name: name, isStream: isStream}
	var requestErr, responseErr error
	d.request, requestErr = selectFormat(request, config.codec)
	d.response, responseErr = selectFormat(response, config.codec)
	err := cmp.Or(requestErr, responseErr)
	if name == "" || len(name) > MaxNameLength {
		err = fmt.Errorf("its name has %d bytes, expected 1 to %d", len(name), MaxNameLength)
	}
	if err != nil {
		d.err = newError(InvalidArgument, "method %q: %w", name, err)
	}
	d.signature = crc32.ChecksumIEEE([]byte(d.describe()))
	return d
}

// describe returns what both ends must agree on.
func (d *definition) describe() string {
	kind := "unary"
	if d.isStream {
		kind = "streaming"
	}
	return kind + ", from " + d.request.description + " to " + d.response.description
}
