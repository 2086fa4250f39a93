package cuda

import (
	"context"
	"errors"
	"testing"

	"github.com/weft/weft"
	"github.com/weft/weft/rpc"
)

func TestRPCBulkBuffersOnTheDevice(t *testing.T) {
	const size, offset = 300 << 10, 4096
	exchange := rpc.NewMethod[int, int]("exchange")
	runPairOnEachTransport(t, func(r rank) {
		group := requireValue(rpc.Join(r.ctx, r.Team, nil))
		for _, rights := range []weft.Rights{weft.ReadWrite, weft.ReadWrite | weft.Revocable} {
			original := randomBytes(1, offset+size)
			buffer := r.newDeviceBuffer(offset + size).set(original)
			bulk := rpc.BulkOnDevice(0, buffer.segment.Address()+offset, size, rights)
			requireValue(group.Client(1).CallWith(r.ctx, exchange, 0, rpc.CallOptions{Bulk: []rpc.Bulk{bulk}}))
			requireNoError(weft.Send(r.ctx, r.other, 0, original[offset:]))
			r.barrier()
			requireEqualBytes(buffer.get(), append(original[:offset], randomBytes(2, size)...), "the caller's buffer")
		}
		requireNoError(group.Close(r.ctx))
	}, func(r rank) {
		in, out := r.newDeviceBuffer(size), r.newDeviceBuffer(size).set(randomBytes(2, size))
		server, handles := rpc.NewServer(), make(chan weft.Remote[byte], 1)
		server.Register(exchange, func(ctx context.Context, _ int) (int, error) {
			remote := rpc.GetCall(ctx).Bulk[byte](0)
			handles <- remote
			return 0, errors.Join(remote.GetBuffer(ctx, in.Buffer, 0), remote.PutBuffer(ctx, 0, out.Buffer))
		})
		group := requireValue(rpc.Join(r.ctx, r.Team, server))
		for range 2 {
			expected := make([]byte, size)
			requireValue(weft.Recv(r.ctx, r.other, 0, expected))
			requireEqualBytes(in.get(), expected, "what the handler read")
			requireError((<-handles).PutBuffer(r.ctx, 0, in.Buffer), weft.ErrInvalid, "revoked")
			in.set(make([]byte, size))
			r.barrier()
		}
		requireNoError(group.Close(r.ctx))
	})
}
