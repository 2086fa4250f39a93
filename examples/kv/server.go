package main

import (
	"context"
	"fmt"
	"io"
	"sync"
	"time"

	"github.com/weft/weft"
	"github.com/weft/weft/rpc"
)

// maxValueSize is the default limit of a client on a response.
const maxValueSize = 128 << 20

// store maps each name to a []byte, which never changes.
type store struct{ values sync.Map }

// put reads the value from the caller's buffer, straight into the memory that keeps it.
func (s *store) put(ctx context.Context, name string) (struct{}, error) {
	source := rpc.GetCall(ctx).Bulk[byte](0)
	if source.Len() > maxValueSize {
		return struct{}{}, rpc.Errorf(rpc.ResourceExhausted,
			"the value has %d bytes, over the limit of %d", source.Len(), maxValueSize)
	}
	value := make([]byte, source.Len())
	err := source.Get(ctx, value, 0)
	if err == nil {
		s.values.Store(name, value)
	}
	return struct{}{}, err
}

func (s *store) get(_ context.Context, name string) ([]byte, error) {
	value, found := s.values.Load(name)
	if !found {
		return nil, rpc.Errorf(rpc.NotFound, "there is no value %q", name)
	}
	return value.([]byte), nil
}

func (s *store) list(_ context.Context, stream *rpc.ServerStream[struct{}, string]) error {
	for name := range s.values.Range {
		if err := stream.Send(name.(string)); err != nil {
			return err
		}
	}
	return nil
}

// serve returns when ctx has ended, and the calls in progress have too.
func serve(ctx context.Context, endpoint *weft.Endpoint, address string, out io.Writer) error {
	listener, err := endpoint.Listen(address)
	if err != nil {
		return err
	}
	fmt.Fprintln(out, "listening on", listener.Addr())
	s, server := new(store), rpc.NewServer()
	server.Register(putMethod, s.put)
	server.Register(getMethod, s.get)
	server.RegisterStream(listMethod, s.list)
	defer context.AfterFunc(ctx, func() {
		drain, cancel := context.WithTimeout(context.Background(), 10*time.Second)
		defer cancel()
		_ = server.Shutdown(drain) // the calls that remain then get an error
	})()
	return server.Serve(listener)
}
