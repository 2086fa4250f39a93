//go:build !race

// The race detector makes sync.Pool drop buffers.

package weftgrpc_test

import (
	"runtime"
	"runtime/debug"
	"testing"

	pb "google.golang.org/grpc/interop/grpc_testing"
)

// Protobuf allocates the body of each message that it decodes, which is two for each echo.
func TestOnlyProtobufAllocatesForLongMessages(t *testing.T) {
	const size, echoCount = 256 << 10, 100
	ctx, payload := newContext(t), newPayload(size)
	conn := connect(t, newEchoService(), selectTransport("shm"))
	stream := openDuplex(ctx, t, conn)
	defer debug.SetGCPercent(debug.SetGCPercent(-1))
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	for range echoCount / 2 {
		_, err := pb.NewTestServiceClient(conn).UnaryCall(ctx, &unaryRequest{Payload: payload})
		requireNoError(t, err)
		requireNoError(t, stream.Send(&streamRequest{Payload: payload}))
		_, err = stream.Recv()
		requireNoError(t, err)
	}
	runtime.ReadMemStats(&after)
	// Each P can keep buffers that the others cannot take.
	pooledCount := 16 + 2*runtime.GOMAXPROCS(0)
	if bodyCount := int((after.TotalAlloc - before.TotalAlloc) / size); bodyCount > 2*echoCount+pooledCount {
		t.Errorf("%d echoes allocated the size of %d bodies", echoCount, bodyCount)
	}
}
