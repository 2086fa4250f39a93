package rpc_test

import (
	"context"
	"errors"
	"strings"
	"testing"

	"github.com/weft/weft"
	"github.com/weft/weft/rpc"
	"github.com/weft/weft/wefttest"
)

func TestCallOptionsAndCancel(t *testing.T) {
	getTokens := rpc.NewMethod[string, string]("GetTokens")
	cancelRecv := rpc.NewStreamMethod[string, string]("CancelRecv")
	server := rpc.NewServer()
	server.Register(getTokens, func(ctx context.Context, _ string) (string, error) {
		return strings.Join(rpc.GetCall(ctx).Metadata()["token"], ","), nil
	})
	server.RegisterStream(cancelRecv, func(ctx context.Context, stream *rpc.ServerStream[string, string]) error {
		rpc.GetCall(ctx).Cancel()
		_, err := stream.Recv()
		return rpc.Errorf(rpc.Aborted, "%v %s", rpc.GetCode(err), rpc.GetCall(ctx).Metadata().Get("token"))
	})
	wefttest.Run(t, 1, func(ctx context.Context, world *weft.Team) error {
		group, err := rpc.Join(ctx, world, server, rpc.WithMaxResponseSize(1))
		if err != nil {
			return err
		}
		client := group.Client(0)
		options := rpc.CallOptions{
			Metadata: rpc.Metadata{"token": {"a"}}, MaxResponseSize: 3,
			Prepare: func(*weft.Peer) (rpc.Metadata, error) { return rpc.Metadata{"token": {"b"}}, nil },
		}
		if tokens, err := client.CallWith(ctx, getTokens, "", options); tokens != "b,a" {
			t.Errorf("the handler got the tokens %q, with the error %v", tokens, err)
		}
		options.MaxResponseSize = 2
		if _, err := client.CallWith(ctx, getTokens, "", options); rpc.GetCode(err) != rpc.ResourceExhausted {
			t.Errorf("a response over MaxResponseSize gave %v", err)
		}

		options.Metadata = nil
		stream, err := client.OpenStream(ctx, cancelRecv, options)
		if err != nil {
			return err
		}
		if _, err := stream.Recv(); err.Error() != "rpc: Aborted: Canceled b" {
			t.Errorf("a stream that its handler canceled gave %v", err)
		}

		options.Prepare = func(*weft.Peer) (rpc.Metadata, error) { return nil, rpc.Errorf(rpc.Unauthenticated, "no token") }
		_, err = client.CallWith(ctx, getTokens, "", options)
		if failure, _ := errors.AsType[*rpc.Error](err); failure == nil || failure.Code != rpc.Unauthenticated || !failure.NotRun {
			t.Errorf("a call whose Prepare failed gave %v", err)
		}
		return group.Close(ctx)
	})
}
