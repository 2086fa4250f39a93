// Package weftgrpc runs generated gRPC stubs and servers on package [rpc], in place of HTTP/2.
//
// [NewClient] replaces [grpc.NewClient], and [NewServer] replaces [grpc.NewServer]. Both ends must use this package.
// Its options have the names and the defaults of gRPC's. Authentication and encryption are those of the [weft.Endpoint].
// The manual's page docs/grpc.md lists the differences from gRPC.
package weftgrpc
