package weftgrpc_test

import (
	"context"
	"strings"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/encoding"
	pb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/mem"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/wrapperspb"
)

// jsonCodec is an encoding.Codec, and jsonCodecV2 an encoding.CodecV2.
type (
	jsonCodec   struct{ name string }
	jsonCodecV2 struct{ jsonCodec }
)

func init() {
	encoding.RegisterCodec(jsonCodec{"json1"})
	encoding.RegisterCodecV2(jsonCodecV2{jsonCodec{"json2"}})
}

func (c jsonCodec) Name() string                { return c.name }
func (c jsonCodec) String() string              { return c.name }
func (jsonCodec) Marshal(v any) ([]byte, error) { return protojson.Marshal(v.(proto.Message)) }
func (jsonCodec) Unmarshal(data []byte, v any) error {
	return protojson.Unmarshal(data, v.(proto.Message))
}

func (c jsonCodecV2) Marshal(v any) (mem.BufferSlice, error) {
	data, err := c.jsonCodec.Marshal(v)
	return mem.BufferSlice{mem.SliceBuffer(data[:len(data)/2]), mem.SliceBuffer(data[len(data)/2:])}, err
}

func (c jsonCodecV2) Unmarshal(data mem.BufferSlice, v any) error {
	return c.jsonCodec.Unmarshal(data.Materialize(), v)
}

// Some of the pairs of codecs do not match.
func TestCodecSelection(t *testing.T) {
	options := []grpc.CallOption{
		grpc.StaticMethod(), grpc.CallContentSubtype("proto"), grpc.CallContentSubtype("json1"), grpc.CallContentSubtype("JSON2"),
		grpc.CallContentSubtype("absent"), grpc.ForceCodec(jsonCodec{"JSON2"}), grpc.ForceCodec(jsonCodec{"absent"}),
		grpc.ForceCodecV2(jsonCodecV2{jsonCodec{"json1"}}), grpc.CustomCodecCallOption{Codec: jsonCodec{"json1"}},
	}
	for _, serverCodec := range []encoding.CodecV2{nil, jsonCodecV2{}} {
		compareWithGRPC(t, func(r *trial) {
			r.start(setup{service: newEchoService(), serverCodec: serverCodec})
			for i, option := range options {
				response, err := r.client.UnaryCall(r.ctx, &unaryRequest{Payload: newPayload(70000)}, option)
				r.atClient.record(i, response, err)
			}
			stream := openDuplex(r.ctx, r, r.conn, grpc.CallContentSubtype("json1"))
			requireNoError(r, stream.Send(&streamRequest{Payload: newPayload(70000)}))
			r.atClient.record(stream.Recv())
		})
	}
}

// retainingCodec decodes into a *[]byte, without a copy. retainingCodecV2 does the same for a *mem.BufferSlice.
type (
	retainingCodec   struct{ jsonCodec }
	retainingCodecV2 struct{ jsonCodecV2 }
)

func (retainingCodec) Unmarshal(data []byte, v any) error {
	*v.(*[]byte) = data
	return nil
}

func (retainingCodecV2) Unmarshal(data mem.BufferSlice, v any) error {
	data.Ref()
	*v.(*mem.BufferSlice) = data
	return nil
}

func TestCodecMayRetainBytes(t *testing.T) {
	compareWithGRPC(t, func(r *trial) {
		r.start(setup{service: newEchoService(), serverCodec: jsonCodecV2{}})
		retained, referenced := make([][]byte, 8), make([]mem.BufferSlice, 8)
		for i := range retained {
			name, request := pb.TestService_UnaryCall_FullMethodName, &unaryRequest{Payload: newPayload(2000 + i)}
			requireNoError(r, r.conn.Invoke(r.ctx, name, request, &retained[i], grpc.ForceCodec(retainingCodec{})))
			requireNoError(r, r.conn.Invoke(r.ctx, name, request, &referenced[i], grpc.ForceCodecV2(retainingCodecV2{})))
		}
		for i := range retained {
			var first, second unaryResponse
			r.atClient.record(protojson.Unmarshal(retained[i], &first), &first)
			r.atClient.record(protojson.Unmarshal(referenced[i].Materialize(), &second), &second)
			referenced[i].Free()
		}
	})
}

func TestInvalidMessages(t *testing.T) {
	compareWithGRPC(t, func(r *trial) {
		service := newEchoService()
		service.unary = func(_ context.Context, request *unaryRequest) (*unaryResponse, error) {
			if request.GetFillUsername() {
				return &unaryResponse{Username: "not UTF-8: \xff"}, nil
			}
			return &unaryResponse{Payload: newPayload(200)}, nil
		}
		r.start(setup{service: service})
		name := pb.TestService_UnaryCall_FullMethodName
		r.atClient.record(r.conn.Invoke(r.ctx, name, "not a message", &unaryResponse{}))
		r.atClient.record(r.conn.Invoke(r.ctx, name, nil, "not a message"))
		r.atClient.record(r.conn.Invoke(r.ctx, name, nil, &wrapperspb.StringValue{}))
		r.atClient.record(r.client.UnaryCall(r.ctx, &unaryRequest{FillUsername: true}))

		stream := openDuplex(r.ctx, r, r.conn)
		r.atClient.record(stream.SendMsg("not a message"))
		recordResponses(r, stream)
	})
}

func TestSizeLimits(t *testing.T) {
	// A body of this size makes a message of exactly limit bytes.
	const limit, bodySize = 100000, 100000 - 8
	for name, s := range map[string]setup{
		"server receives": {maxRecvSize: limit, maxSendSize: 2 * limit},
		"server sends":    {maxRecvSize: 2 * limit, maxSendSize: limit},
		"client receives": {callOptions: []grpc.CallOption{grpc.MaxCallRecvMsgSize(limit)}},
		"client sends":    {callOptions: []grpc.CallOption{grpc.MaxCallSendMsgSize(limit)}},
	} {
		t.Run(name, func(t *testing.T) {
			compareWithGRPC(t, func(r *trial) {
				s.service = newEchoService()
				r.start(s)
				for _, size := range []int{bodySize, bodySize + 1} {
					r.atClient.record(r.client.UnaryCall(r.ctx, &unaryRequest{Payload: newPayload(size)}))
					stream := openDuplex(r.ctx, r, r.conn)
					// Whether the server's error arrives during Send depends on timing.
					r.atClient.record(status.Code(stream.Send(&streamRequest{Payload: newPayload(size)})) == codes.ResourceExhausted)
					r.atClient.record(stream.Recv())
				}
			})
		})
	}
}

func TestDefaultSizeLimits(t *testing.T) {
	compareWithGRPC(t, func(r *trial) {
		r.start(setup{service: &testService{unary: func(_ context.Context, request *unaryRequest) (*unaryResponse, error) {
			return &unaryResponse{Username: strings.Repeat("x", int(request.GetResponseSize()))}, nil
		}}})
		const limit = 4 << 20
		r.atClient.record(r.client.UnaryCall(r.ctx, &unaryRequest{Payload: &pb.Payload{Body: make([]byte, limit)}}))
		r.atClient.record(r.client.UnaryCall(r.ctx, &unaryRequest{ResponseSize: limit}))
		r.atClient.record(r.client.UnaryCall(r.ctx, &unaryRequest{ResponseSize: limit}, grpc.MaxCallRecvMsgSize(2*limit)))
		r.atClient.record(r.client.UnaryCall(r.ctx, &unaryRequest{}, grpc.MaxCallRecvMsgSize(0)))
		r.atClient.record(r.client.UnaryCall(r.ctx, &unaryRequest{ResponseSize: 1}, grpc.MaxCallRecvMsgSize(0)))
	})
}

// The handler ignores the error of a Send, and is blocked in Recv.
func TestFailedSendEndsCall(t *testing.T) {
	compareWithGRPC(t, func(r *trial) {
		r.start(setup{maxRecvSize: 100, maxSendSize: 100, service: &testService{duplex: func(stream duplexStream) error {
			sent := make(chan error)
			go func() { sent <- stream.Send(&streamResponse{Payload: newPayload(100)}) }()
			_, err := stream.Recv()
			<-stream.Context().Done()
			r.atServer.record(<-sent, err)
			return nil
		}}})
		stream, err := r.client.FullDuplexCall(r.ctx)
		requireNoError(r, err)
		recordResponses(r, stream)
	})
}
