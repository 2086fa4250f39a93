package weftgrpc

import (
	"context"
	"fmt"
	"maps"
	"reflect"
	"sync"

	"google.golang.org/grpc"

	"github.com/weft/weft"
	"github.com/weft/weft/rpc"
)

// A Server serves gRPC services. Pass it to a generated function such as RegisterGreeterServer.
type Server struct {
	config serverConfig
	server *rpc.Server

	mu        sync.Mutex
	services  map[string]grpc.ServiceInfo
	isStopped bool
}

var _ grpc.ServiceRegistrar = (*Server)(nil)

// NewServer returns a server with no services.
func NewServer(opts ...ServerOption) *Server {
	config := loadServerConfig(opts)
	return &Server{config: config, server: rpc.NewServer(config.rpcOptions...), services: map[string]grpc.ServiceInfo{}}
}

// RegisterService adds a service, even while the server is serving. It panics if the
// service is already registered, or if implementation does not have its methods.
func (s *Server) RegisterService(desc *grpc.ServiceDesc, implementation any) {
	if implementation != nil {
		if expected := reflect.TypeOf(desc.HandlerType).Elem(); !reflect.TypeOf(implementation).Implements(expected) {
			panic(fmt.Sprintf("weftgrpc: the type %T does not implement %v", implementation, expected))
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if _, found := s.services[desc.ServiceName]; found {
		panic(fmt.Sprintf("weftgrpc: service %q is already registered", desc.ServiceName))
	}
	info := grpc.ServiceInfo{Metadata: desc.Metadata}
	addMethod := func(method grpc.MethodInfo, handle func(*serverCall) error) {
		info.Methods = append(info.Methods, method)
		h := &handler{method, "/" + desc.ServiceName + "/" + method.Name, &s.config, handle}
		forms := newMethod(h.fullName)
		s.server.Register(forms.unary, h.serveUnary)
		s.server.RegisterStream(forms.stream, h.serveStream)
	}
	for _, m := range desc.Methods {
		addMethod(grpc.MethodInfo{Name: m.MethodName}, func(call *serverCall) error {
			return call.runUnaryHandler(implementation, m.Handler)
		})
	}
	for _, m := range desc.Streams {
		method := grpc.MethodInfo{Name: m.StreamName, IsClientStream: m.ClientStreams, IsServerStream: m.ServerStreams}
		addMethod(method, func(call *serverCall) error { return call.runStreamHandler(implementation, m.Handler) })
	}
	s.services[desc.ServiceName] = info
}

// GetServiceInfo returns the registered services by name, as gRPC's reflection service needs them.
func (s *Server) GetServiceInfo() map[string]grpc.ServiceInfo {
	s.mu.Lock()
	defer s.mu.Unlock()
	return maps.Clone(s.services)
}

// Serve accepts clients from l, and closes l before it returns. It returns nil once [Server.Stop] or
// [Server.GracefulStop] has stopped the server, or [grpc.ErrServerStopped] if one was called before it.
func (s *Server) Serve(l *weft.Listener) error {
	s.mu.Lock()
	isStopped := s.isStopped
	s.mu.Unlock()
	if isStopped {
		_ = l.Close() // it fails only if it is closed already
		return grpc.ErrServerStopped
	}
	return s.server.Serve(l)
}

// GracefulStop closes the listeners, rejects new calls, and waits for those in progress. A call of [Server.Stop] cancels them.
func (s *Server) GracefulStop() { s.shutdown(context.Background()) }

// Stop closes the listeners and the connections, and cancels the calls in progress. It does not wait for their handlers.
func (s *Server) Stop() {
	canceled, cancel := context.WithCancel(context.Background())
	cancel()
	s.shutdown(canceled)
}

func (s *Server) shutdown(ctx context.Context) {
	s.mu.Lock()
	s.isStopped = true
	s.mu.Unlock()
	_ = s.server.Shutdown(ctx) // its only error is that of ctx
}
