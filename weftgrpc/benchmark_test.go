package weftgrpc_test

import (
	"errors"
	"fmt"
	"testing"

	pb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/protobuf/proto"
)

// Both ends are in one process, so a profile has the whole cost of a call. bench/rpc has the comparison with gRPC.
func BenchmarkUnaryCall(b *testing.B) {
	client := pb.NewTestServiceClient(connect(b, newEchoService(), selectTransport("shm")))
	for _, size := range []int{64, 1 << 20} {
		request := &unaryRequest{Payload: newPayload(size)}
		b.Run(fmt.Sprint(size), func(b *testing.B) {
			b.ReportAllocs()
			b.SetParallelism(32)
			b.RunParallel(func(iterations *testing.PB) {
				for iterations.Next() {
					if _, err := client.UnaryCall(b.Context(), request); err != nil {
						b.Error(err)
					}
				}
			})
		})
	}
}

func BenchmarkDuplexRoundTrip(b *testing.B) {
	stream := openDuplex(b.Context(), b, connect(b, newEchoService(), selectTransport("shm")))
	request := &streamRequest{Payload: newPayload(64)}
	b.ReportAllocs()
	for b.Loop() {
		requireNoError(b, stream.Send(request))
		_, err := stream.Recv()
		requireNoError(b, err)
	}
}

// BenchmarkProtobufAlone is the floor of a call: its two messages, encoded and decoded, with no transport.
func BenchmarkProtobufAlone(b *testing.B) {
	for _, size := range []int{64, 1 << 20} {
		b.Run(fmt.Sprint(size), func(b *testing.B) {
			request := &unaryRequest{Payload: newPayload(size)}
			var encoded []byte
			transfer := func(sent, received proto.Message) {
				var err error
				encoded, err = proto.MarshalOptions{}.MarshalAppend(encoded[:0], sent)
				err = errors.Join(err, proto.Unmarshal(encoded, received))
				if err != nil {
					b.Fatal(err)
				}
			}
			for b.Loop() {
				received := &unaryRequest{}
				transfer(request, received)
				transfer(&unaryResponse{Payload: received.GetPayload()}, &unaryResponse{})
			}
		})
	}
}
