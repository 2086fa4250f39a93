package rpc

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"golang.org/x/sync/semaphore"

	"github.com/weft/weft"
)

// A Server runs handlers for the clients of any number of listeners and jobs.
type Server struct {
	config    serverConfig
	configErr error
	// requestMemory has a unit for each byte of WithRequestMemory.
	requestMemory *semaphore.Weighted
	// draining ends when Shutdown is called, and stopped when it no longer waits.
	draining, stopped context.Context
	startDrain, stop  context.CancelFunc
	// conns counts the connections that are open or have a handler running.
	conns sync.WaitGroup
	// listeners counts the calls of Serve that have not closed their listeners.
	listeners sync.WaitGroup

	// mu also guards the connections' tables of calls, and the calls' states.
	mu      sync.Mutex
	methods map[string]*registeredMethod
	scheduler
	isDraining bool
}

type registeredMethod struct {
	*definition
	// handle runs the handler, with the request of a unary call, and returns the response of one.
	handle func(*ServerCall, payload) (payload, error)
}

// NewServer returns a server with no methods.
func NewServer(opts ...ServerOption) *Server {
	s := &Server{methods: map[string]*registeredMethod{}}
	s.config, s.configErr = loadServerConfig(opts)
	s.requestMemory = semaphore.NewWeighted(int64(max(s.config.requestMemory, 0)))
	s.draining, s.startDrain = context.WithCancel(context.Background())
	s.stopped, s.stop = context.WithCancel(context.Background())
	return s
}

// Register sets the handler of a method. It may be called while the server is serving. It
// panics if the method is invalid, if handler is nil, or if the name is already registered.
//
// Each call has a goroutine to itself while it runs, and may block. Its context has the caller's deadline, and ends when the caller
// cancels or disconnects, or the handler returns. The request belongs to the handler. The response must not be modified after
// the handler has returned it. A panic fails that call with Internal, and is logged.
func (s *Server) Register[Req, Resp any](m Method[Req, Resp], handler func(context.Context, Req) (Resp, error)) {
	d, handle := m.definition.orInvalid(), handler
	if len(s.config.interceptors) > 0 {
		handle = func(ctx context.Context, request Req) (response Resp, err error) {
			err = intercept(ctx, s.config.interceptors, any(request), func(ctx context.Context) (err error) {
				response, err = handler(ctx, request)
				return err
			})
			return response, err
		}
	}
	s.addMethod(d, handler == nil, func(call *ServerCall, p payload) (payload, error) {
		request, err := decode[Req](&d.request, p)
		if err != nil {
			return payload{}, newError(InvalidArgument, "the request cannot be decoded: %w", err)
		}
		call.hasRun = true
		response, err := handle(call.getContext(), request)
		if err != nil {
			return payload{}, err
		}
		p, err = encode(&d.response, response)
		if err != nil {
			return payload{}, newError(Internal, "the response cannot be encoded: %w", err)
		}
		return p, nil
	})
}

// RegisterStream is [Server.Register] for a streaming method. The stream ends when the handler returns.
func (s *Server) RegisterStream[Req, Resp any](
	m StreamMethod[Req, Resp], handler func(context.Context, *ServerStream[Req, Resp]) error,
) {
	s.addMethod(m.definition.orInvalid(), handler == nil, func(call *ServerCall, _ payload) (payload, error) {
		defer context.AfterFunc(call.getContext(), call.abortStreamIfCanceled)()
		call.hasRun = true
		return payload{}, intercept(call.getContext(), s.config.interceptors, nil, func(ctx context.Context) error {
			return handler(ctx, &ServerStream[Req, Resp]{call})
		})
	})
}

func (s *Server) addMethod(d *definition, isHandlerNil bool, handle func(*ServerCall, payload) (payload, error)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case d.err != nil:
		panic(d.err)
	case isHandlerNil:
		panic(fmt.Sprintf("rpc: the handler of method %q is nil", d.name))
	case s.methods[d.name] != nil:
		panic(fmt.Sprintf("rpc: method %q is already registered", d.name))
	}
	s.methods[d.name] = &registeredMethod{d, handle}
}

// Serve accepts clients from l, and closes l before it returns. After [Server.Shutdown] it returns nil, once that has
// returned. If l or its endpoint is closed first, it returns an error that wraps [weft.ErrClosed]; clients of l stay connected.
func (s *Server) Serve(l *weft.Listener) error {
	err := s.acceptClients(l)
	if errors.Is(err, context.Canceled) {
		<-s.stopped.Done()
		return nil
	}
	return err
}

func (s *Server) acceptClients(l *weft.Listener) error {
	s.mu.Lock()
	if !s.isDraining {
		s.listeners.Add(1)
		defer s.listeners.Done()
	}
	s.mu.Unlock()
	err := s.configErr
	for err == nil {
		var team *weft.Team
		team, err = l.Accept(s.draining)
		if err == nil {
			s.serveDialed(team)
		}
	}
	_ = l.Close() // it fails only if it is closed already
	return err
}

func (s *Server) serveDialed(team *weft.Team) {
	c := s.newConn(team, 1)
	if c == nil {
		go func() { _ = team.Close(s.stopped) }() // nothing has been sent
		return
	}
	team.Handle(toServer, func(m *weft.Message) { c.onFrame(m.Header, m.Payload) })
	c.link.startFrame(s.config.newHello())
	go c.runDialed(team)
}

// Shutdown stops the server. It closes the listeners, rejects new calls with Unavailable and NotRun, and waits until the
// calls and streams in progress have ended and their clients have the responses. If ctx ends first, it cancels those
// calls, closes the connections and returns the context's error, without waiting for handlers. It does not close an endpoint.
func (s *Server) Shutdown(ctx context.Context) error {
	s.mu.Lock()
	s.isDraining = true
	s.mu.Unlock()
	s.startDrain()
	defer s.stop()
	s.listeners.Wait()
	drained := make(chan struct{})
	go func() {
		s.conns.Wait()
		close(drained)
	}()
	select {
	case <-drained:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
