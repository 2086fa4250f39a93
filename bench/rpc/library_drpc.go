package main

import (
	"context"
	"net"
	"sync"

	"storj.io/drpc"
	"storj.io/drpc/drpcconn"
	"storj.io/drpc/drpcmanager"
	"storj.io/drpc/drpcserver"
	"storj.io/drpc/drpcstream"
	"storj.io/drpc/drpcwire"

	"github.com/weft/weft/bench/internal/sockets"
	"github.com/weft/weft/internal/bench"
)

var drpcOptions = drpcmanager.Options{
	Reader: drpcwire.ReaderOptions{MaximumBufferSize: maxMessageSize},
	Stream: drpcstream.Options{SplitSize: 256 << 10},
}

// bytesEncoding sends a *[]byte as it is, and receives into its capacity.
type bytesEncoding struct{}

func (bytesEncoding) Marshal(message drpc.Message) ([]byte, error) { return *message.(*[]byte), nil }

func (bytesEncoding) Unmarshal(data []byte, message drpc.Message) error {
	destination := message.(*[]byte)
	*destination = append((*destination)[:0], data...)
	return nil
}

var drpcPayloads = sync.Pool{New: func() any { return new([]byte) }}

type drpcService struct{ handle handlerFunc }

// HandleRPC serves both methods.
func (s drpcService) HandleRPC(call drpc.Stream, method string) error {
	payload := drpcPayloads.Get().(*[]byte)
	defer drpcPayloads.Put(payload)
	for {
		if err := call.MsgRecv(payload, bytesEncoding{}); err != nil {
			return err
		}
		if err := s.handle(*payload); err != nil {
			return err
		}
		if err := call.MsgSend(payload, bytesEncoding{}); err != nil || method == unaryMethodName {
			return err
		}
	}
}

func serveDRPC(config sockets.Config, handle handlerFunc) (string, error) {
	listener, err := config.Listen()
	if err != nil {
		return "", err
	}
	server := drpcserver.NewWithOptions(drpcService{handle}, drpcserver.Options{Manager: drpcOptions})
	startServing(func(l net.Listener) error { return server.Serve(context.Background(), l) }, listener)
	return listener.Addr().String(), nil
}

// dialDRPC gives each caller a connection, since one carries a single call at a time.
func dialDRPC(ctx context.Context, config sockets.Config, address string) (client, error) {
	dial := func() (drpc.Conn, error) {
		socket, err := config.Dial(address)
		if err != nil {
			return nil, err
		}
		return drpcconn.NewWithOptions(socket, drpcconn.Options{Manager: drpcOptions}), nil
	}
	newCaller := func() (bench.EchoFunc, error) {
		conn, err := dial()
		var response []byte
		return func(request []byte) ([]byte, error) {
			err := conn.Invoke(ctx, unaryMethodName, bytesEncoding{}, &request, &response)
			return response, err
		}, err
	}
	openStream := func() (stream, error) {
		conn, err := dial()
		if err != nil {
			return stream{}, err
		}
		call, err := conn.NewStream(ctx, streamMethodName, bytesEncoding{})
		var response []byte
		receive := func() ([]byte, error) {
			err := call.MsgRecv(&response, bytesEncoding{})
			return response, err
		}
		return stream{func(request []byte) error { return call.MsgSend(&request, bytesEncoding{}) }, receive}, err
	}
	return client{newCaller, openStream}, nil
}
