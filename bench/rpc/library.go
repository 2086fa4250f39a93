package main

import (
	"context"
	"fmt"
	"slices"

	"github.com/weft/weft/bench/internal/sockets"
	"github.com/weft/weft/internal/bench"
)

// maxMessageSize is the default limit of package rpc. The peers' limits are raised to it.
const maxMessageSize = 128 << 20

const (
	unaryMethodName  = "Service.Echo"
	streamMethodName = "Service.EchoStream"
)

// A library is one contender. Its servers and clients last until the process exits.
type library struct {
	name string
	// isPeer is set if it does not run on weft.
	isPeer     bool
	hasStreams bool
	// serve starts a server that runs handle for each request, and returns its address.
	serve func(config sockets.Config, handle handlerFunc) (address string, err error)
	dial  dialFunc
}

// A dialFunc returns clientCount clients, which share no connection.
type dialFunc func(ctx context.Context, config sockets.Config, address string, clientCount int) ([]client, error)

// A handlerFunc turns a request into its response, in place. It may block.
type handlerFunc func(payload []byte) error

// A client is one connection, unless the library needs one for each concurrent call.
type client struct {
	// newCaller returns the unary method, for one goroutine.
	newCaller func() (bench.EchoFunc, error)
	// openStream calls the streaming method, which sends a response for each request.
	openStream func() (stream, error)
}

// A stream is the client's end of a streaming call. One goroutine may send while another receives.
type stream struct {
	send func(request []byte) error
	// receive returns the next response, which is valid until the next call.
	receive func() ([]byte, error)
}

// The libraries that the speedups name.
const (
	sliceName    = "rpc"
	bufferName   = "rpc-buffer"
	grpcName     = "grpc"
	weftgrpcName = "weftgrpc"
)

var libraries = []library{
	{name: sliceName, hasStreams: true, serve: sliceFormat.serve, dial: dialOnWeft(sliceFormat.dial)},
	{name: bufferName, hasStreams: true, serve: bufferFormat.serve, dial: dialOnWeft(bufferFormat.dial)},
	{name: weftgrpcName, hasStreams: true, serve: serveWeftGRPC, dial: dialOnWeft(dialWeftGRPC)},
	{name: "netrpc", isPeer: true, serve: serveNetRPC, dial: dialEach(dialNetRPC)},
	{name: grpcName, isPeer: true, hasStreams: true, serve: serveGRPC, dial: dialEach(dialGRPC)},
	{name: "drpc", isPeer: true, hasStreams: true, serve: serveDRPC, dial: dialEach(dialDRPC)},
}

func (l library) supportsPattern(p pattern) bool { return l.hasStreams || p != streamPattern }

func listLibraryNames() []string {
	var names []string
	for _, l := range libraries {
		names = append(names, l.name)
	}
	return names
}

func findLibrary(name string) (library, error) {
	index := slices.Index(listLibraryNames(), name)
	if index < 0 {
		return library{}, fmt.Errorf("unknown library %q: expected one of %q", name, listLibraryNames())
	}
	return libraries[index], nil
}

// dialEach returns the dial function of a library whose clients share nothing.
func dialEach(dial func(context.Context, sockets.Config, string) (client, error)) dialFunc {
	return func(ctx context.Context, config sockets.Config, address string, clientCount int) ([]client, error) {
		clients := make([]client, clientCount)
		for i := range clients {
			var err error
			clients[i], err = dial(ctx, config, address)
			if err != nil {
				return nil, fmt.Errorf("dialing client %d of %d: %w", i+1, clientCount, err)
			}
		}
		return clients, nil
	}
}

// startServing runs serve, which returns only if the server has failed.
func startServing[Listener any](serve func(Listener) error, listener Listener) {
	go func() { panic(fmt.Sprint("the server has stopped: ", serve(listener))) }()
}

// serveStream sends the result of echo for each request of a stream, until an error.
func serveStream[Req, Resp any](ctx context.Context, receive func() (Req, error), send func(Resp) error,
	echo func(context.Context, Req) (Resp, error)) error {
	for {
		request, err := receive()
		if err != nil {
			return err
		}
		response, err := echo(ctx, request)
		if err != nil {
			return err
		}
		if err := send(response); err != nil {
			return err
		}
	}
}
