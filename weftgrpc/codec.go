package weftgrpc

import (
	"fmt"
	"reflect"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/encoding"
	grpcproto "google.golang.org/grpc/encoding/proto"
	"google.golang.org/grpc/mem"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/protoadapt"

	"github.com/weft/weft/rpc"
)

// defaultMaxRecvSize is gRPC's default limit on a received message, in bytes.
const defaultMaxRecvSize = 4 << 20

// A codec converts between messages and buffers.
type codec interface {
	marshal(message any) (*rpc.Buffer, error)
	// unmarshal takes over buffer.
	unmarshal(buffer *rpc.Buffer, message any) error
}

// findCodec returns the codec that is registered with gRPC under name, or nil.
func findCodec(name string) codec {
	if c := encoding.GetCodec(name); c != nil {
		return codecV1{c}
	}
	c := encoding.GetCodecV2(name)
	if c == nil {
		return nil
	}
	if t := reflect.TypeOf(c); t.Kind() == reflect.Pointer && t.Elem().PkgPath() == "google.golang.org/grpc/encoding/proto" {
		return protoCodec{}
	}
	return codecV2{c}
}

// findDefaultCodec returns the codec for protobuf, which a program can have replaced.
func findDefaultCodec() codec { return findCodec(grpcproto.Name) }

func encodeMessage(c codec, message any, maxSize int) (*rpc.Buffer, error) {
	if message == nil {
		return rpc.NewBuffer(0), nil
	}
	buffer, err := c.marshal(message)
	if err != nil {
		return nil, status.Errorf(codes.Internal, "grpc: error while marshaling: %v", err)
	}
	if size := len(buffer.Bytes); size > maxSize {
		buffer.Release()
		return nil, status.Errorf(codes.ResourceExhausted, "trying to send message larger than max (%d vs. %d)", size, maxSize)
	}
	return buffer, nil
}

// decodeMessage takes over buffer.
func decodeMessage(c codec, buffer *rpc.Buffer, message any, maxSize int) error {
	if size := len(buffer.Bytes); size > maxSize {
		buffer.Release()
		return status.Errorf(codes.ResourceExhausted, "grpc: received message larger than max (%d vs. %d)", size, maxSize)
	}
	if err := c.unmarshal(buffer, message); err != nil {
		return status.Errorf(codes.Internal, "grpc: failed to unmarshal the received message: %v", err)
	}
	return nil
}

// protoCodec has the results of gRPC's own codec, but marshals directly into the buffer that is sent.
type protoCodec struct{}

func asProto(message any) (proto.Message, error) {
	switch m := message.(type) {
	case proto.Message:
		return m, nil
	case protoadapt.MessageV1:
		return protoadapt.MessageV2Of(m), nil
	}
	return nil, fmt.Errorf("the message has the type %T, expected a proto.Message", message)
}

func (protoCodec) marshal(message any) (*rpc.Buffer, error) {
	m, err := asProto(message)
	if err != nil {
		return nil, err
	}
	buffer := rpc.NewBuffer(proto.Size(m))
	buffer.Bytes, err = proto.MarshalOptions{UseCachedSize: true}.MarshalAppend(buffer.Bytes[:0], m)
	if err != nil {
		buffer.Release()
		return nil, err
	}
	return buffer, nil
}

func (protoCodec) unmarshal(buffer *rpc.Buffer, message any) error {
	defer buffer.Release()
	m, err := asProto(message)
	if err != nil {
		return err
	}
	return proto.Unmarshal(buffer.Bytes, m)
}

// codecV1 adapts an encoding.Codec or a grpc.Codec.
type codecV1 struct {
	base interface {
		Marshal(v any) ([]byte, error)
		Unmarshal(data []byte, v any) error
	}
}

func (c codecV1) marshal(message any) (*rpc.Buffer, error) {
	data, err := c.base.Marshal(message)
	return &rpc.Buffer{Bytes: data}, err
}

// unmarshal does not release buffer, because such a codec may retain the bytes.
func (c codecV1) unmarshal(buffer *rpc.Buffer, message any) error {
	return c.base.Unmarshal(slices.Clip(buffer.Bytes), message)
}

type codecV2 struct{ base encoding.CodecV2 }

func (c codecV2) marshal(message any) (*rpc.Buffer, error) {
	data, err := c.base.Marshal(message)
	if err != nil {
		return nil, err
	}
	defer data.Free()
	buffer := rpc.NewBuffer(data.Len())
	data.CopyTo(buffer.Bytes)
	return buffer, nil
}

func (c codecV2) unmarshal(buffer *rpc.Buffer, message any) error {
	data := mem.BufferSlice{mem.NewBuffer(new(slices.Clip(buffer.Bytes)), bufferReleaser{buffer})}
	defer data.Free()
	return c.base.Unmarshal(data, message)
}

// bufferReleaser is a mem.BufferPool that releases its buffer when a codec has freed the last reference to the bytes.
type bufferReleaser struct{ buffer *rpc.Buffer }

func (bufferReleaser) Get(size int) *[]byte { return new(make([]byte, size)) }

func (r bufferReleaser) Put(*[]byte) { r.buffer.Release() }
