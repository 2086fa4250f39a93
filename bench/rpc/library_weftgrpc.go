package main

import (
	"context"

	"google.golang.org/grpc"
	pb "google.golang.org/grpc/interop/grpc_testing"

	"github.com/weft/weft"
	"github.com/weft/weft/bench/internal/sockets"
	"github.com/weft/weft/weftgrpc"
)

func serveWeftGRPC(config sockets.Config, handle handlerFunc) (string, error) {
	server := weftgrpc.NewServer(weftgrpc.MaxRecvMsgSize(maxMessageSize))
	pb.RegisterBenchmarkServiceServer(server, grpcService{handle: handle})
	return serveOnWeft(config, server.Serve)
}

func dialWeftGRPC(ctx context.Context, endpoint *weft.Endpoint, address string) (client, error) {
	conn, err := weftgrpc.NewClient(endpoint, address, weftgrpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(maxMessageSize)))
	if err != nil {
		return client{}, err
	}
	// The first call connects, which checkConnections needs.
	_, err = pb.NewBenchmarkServiceClient(conn).UnaryCall(ctx, &pb.SimpleRequest{Payload: &pb.Payload{Body: make([]byte, minCaseSize)}})
	return newStubClient(ctx, conn), err
}
