package weftgrpc

import (
	"sync"

	"github.com/weft/weft/rpc"
)

// A method has two forms, because gRPC lets a client call any method with Invoke or with NewStream.
type method struct {
	unary  rpc.Method[*rpc.Buffer, *rpc.Buffer]
	stream rpc.StreamMethod[*rpc.Buffer, *rpc.Buffer]
}

func newMethod(name string) *method {
	return &method{
		rpc.NewMethod[*rpc.Buffer, *rpc.Buffer](name),
		rpc.NewStreamMethod[*rpc.Buffer, *rpc.Buffer](name + " (stream)"),
	}
}

// methodCache has a *method for each name that a client has called.
type methodCache struct{ byName sync.Map }

func (c *methodCache) getMethod(name string) *method {
	m, found := c.byName.Load(name)
	if !found {
		m, _ = c.byName.LoadOrStore(name, newMethod(name))
	}
	return m.(*method)
}
