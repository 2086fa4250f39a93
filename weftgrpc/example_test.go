package weftgrpc_test

import (
	"context"
	"fmt"
	"log"

	"google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"

	"github.com/weft/weft"
	"github.com/weft/weft/weftgrpc"
)

// gRPC's health service and its generated stub, with both ends in one process.
func Example() {
	ctx := context.Background()
	secret, address := []byte("use 16 or more random bytes"), "127.0.0.1:0"
	endpoint, err := weft.Open(weft.WithSecret(secret))
	if err != nil {
		log.Fatal(err)
	}
	defer endpoint.Close(ctx) //nolint:errcheck // nothing is in flight

	listener, err := endpoint.Listen(address)
	if err != nil {
		log.Fatal(err)
	}
	server := weftgrpc.NewServer()
	healthpb.RegisterHealthServer(server, health.NewServer())
	go server.Serve(listener) //nolint:errcheck // the call below would fail
	defer server.GracefulStop()

	address = listener.Addr().String()
	conn, err := weftgrpc.NewClient(endpoint, address)
	if err != nil {
		log.Fatal(err)
	}
	defer conn.Close() //nolint:errcheck // only a second Close fails

	client := healthpb.NewHealthClient(conn)
	response, err := client.Check(ctx, &healthpb.HealthCheckRequest{})
	fmt.Println(response.GetStatus(), err)
	_, err = client.Check(ctx, &healthpb.HealthCheckRequest{Service: "absent"})
	fmt.Println(err)
	// Output:
	// SERVING <nil>
	// rpc error: code = NotFound desc = unknown service
}
