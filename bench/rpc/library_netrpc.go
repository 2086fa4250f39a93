package main

import (
	"context"
	"net/rpc"

	"github.com/weft/weft/bench/internal/sockets"
	"github.com/weft/weft/internal/bench"
)

type netRPCService struct{ handle handlerFunc }

// Echo is the method that the client calls.
func (s netRPCService) Echo(request []byte, response *[]byte) error {
	*response = request
	return s.handle(request)
}

func serveNetRPC(config sockets.Config, handle handlerFunc) (string, error) {
	listener, err := config.Listen()
	if err != nil {
		return "", err
	}
	server := rpc.NewServer()
	go server.Accept(listener)
	return listener.Addr().String(), server.RegisterName("Service", netRPCService{handle})
}

func dialNetRPC(_ context.Context, config sockets.Config, address string) (client, error) {
	socket, err := config.Dial(address)
	if err != nil {
		return client{}, err
	}
	conn := rpc.NewClient(socket)
	return client{newCaller: func() (bench.EchoFunc, error) {
		var response []byte // gob reuses its capacity
		return func(request []byte) ([]byte, error) {
			err := conn.Call(unaryMethodName, request, &response)
			return response, err
		}, nil
	}}, nil
}
