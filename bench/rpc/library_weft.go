package main

import (
	"context"
	"fmt"

	"github.com/weft/weft"
	"github.com/weft/weft/bench/internal/sockets"
	"github.com/weft/weft/internal/bench"
	"github.com/weft/weft/rpc"
)

func openEndpoint(config sockets.Config) (*weft.Endpoint, error) {
	options := []weft.Option{weft.WithSecret(config.Secret)}
	if config.Transport != sockets.SHM {
		options = append(options, weft.WithTransport(config.Transport))
	}
	if config.Transport == sockets.TCP {
		options = append(options, weft.WithPlaintext())
	}
	return weft.Open(options...)
}

func serveOnWeft(config sockets.Config, serve func(*weft.Listener) error) (address string, err error) {
	endpoint, err := openEndpoint(config)
	if err != nil {
		return "", err
	}
	listener, err := endpoint.Listen(sockets.LoopbackAddress)
	if err != nil {
		return "", err
	}
	startServing(serve, listener)
	return listener.Addr().String(), nil
}

// dialOnWeft returns a dial function whose clients share an endpoint, as a peer's share the runtime's network poller.
func dialOnWeft(dial func(context.Context, *weft.Endpoint, string) (client, error)) dialFunc {
	return func(ctx context.Context, config sockets.Config, address string, clientCount int) ([]client, error) {
		endpoint, err := openEndpoint(config)
		if err != nil {
			return nil, err
		}
		dialOne := func(context.Context, sockets.Config, string) (client, error) { return dial(ctx, endpoint, address) }
		clients, err := dialEach(dialOne)(ctx, config, address, clientCount)
		if err != nil {
			return nil, err
		}
		return clients, checkConnections(endpoint, config.Transport, clientCount)
	}
}

func checkConnections(endpoint *weft.Endpoint, transport string, expectedCount int) error {
	counts := map[string]int{}
	for _, peer := range endpoint.Stats().Peers {
		counts[peer.Transport]++
	}
	if counts[transport] != expectedCount {
		return fmt.Errorf("the connections by transport are %v, expected %d on %s", counts, expectedCount, transport)
	}
	return nil
}

// A messageFormat is package rpc with messages of type T.
type messageFormat[T any] struct {
	// newWrapper returns a function that makes a message of a request, without a copy.
	newWrapper func() func(request []byte) T
	getBytes   func(T) []byte
	release    func(T)
}

var sliceFormat = messageFormat[[]byte]{
	newWrapper: func() func([]byte) []byte { return func(request []byte) []byte { return request } },
	getBytes:   func(message []byte) []byte { return message },
	release:    func([]byte) {},
}

var bufferFormat = messageFormat[*rpc.Buffer]{
	newWrapper: func() func([]byte) *rpc.Buffer {
		buffer := new(rpc.Buffer)
		return func(request []byte) *rpc.Buffer {
			buffer.Bytes = request
			return buffer
		}
	},
	getBytes: func(message *rpc.Buffer) []byte {
		if message == nil {
			return nil
		}
		return message.Bytes
	},
	release: (*rpc.Buffer).Release,
}

func (messageFormat[T]) newMethods() (rpc.Method[T, T], rpc.StreamMethod[T, T]) {
	return rpc.NewMethod[T, T](unaryMethodName), rpc.NewStreamMethod[T, T](streamMethodName)
}

func (f messageFormat[T]) serve(config sockets.Config, handle handlerFunc) (string, error) {
	unaryMethod, streamMethod := f.newMethods()
	echo := func(_ context.Context, request T) (T, error) { return request, handle(f.getBytes(request)) }
	server := rpc.NewServer()
	server.Register(unaryMethod, echo)
	server.RegisterStream(streamMethod, func(ctx context.Context, s *rpc.ServerStream[T, T]) error {
		return serveStream(ctx, s.Recv, s.Send, echo)
	})
	return serveOnWeft(config, server.Serve)
}

func (f messageFormat[T]) dial(ctx context.Context, endpoint *weft.Endpoint, address string) (client, error) {
	conn, err := rpc.Dial(ctx, endpoint, address)
	unaryMethod, streamMethod := f.newMethods()
	newCaller := func() (bench.EchoFunc, error) {
		wrap := f.newWrapper()
		var response T
		return func(request []byte) (_ []byte, err error) {
			f.release(response)
			response, err = conn.Call(ctx, unaryMethod, wrap(request))
			return f.getBytes(response), err
		}, nil
	}
	openStream := func() (stream, error) {
		s, err := conn.OpenStream(ctx, streamMethod, rpc.CallOptions{})
		wrap := f.newWrapper()
		var response T
		receive := func() (_ []byte, err error) {
			f.release(response)
			response, err = s.Recv()
			return f.getBytes(response), err
		}
		return stream{func(request []byte) error { return s.Send(wrap(request)) }, receive}, err
	}
	return client{newCaller, openStream}, err
}
