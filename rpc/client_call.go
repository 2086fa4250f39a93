package rpc

import (
	"context"
	"errors"

	"github.com/weft/weft"
)

// maxAttempts bounds the connections on which one call is rejected without having run.
const maxAttempts = 3

// Call calls a unary method, and returns its response, which belongs to the caller. It returns when ctx
// ends, and the handler's context then ends too. Once it has returned, nothing accesses request.
// While the server's limit on this client's calls is reached, it waits. In a handler of [weft.Team.Handle], a call that
// would wait fails with FailedPrecondition, and wraps [weft.ErrInvalid].
func (c *Client) Call[Req, Resp any](ctx context.Context, m Method[Req, Resp], request Req) (Resp, error) {
	return c.CallWith(ctx, m, request, CallOptions{})
}

// CallWith is [Client.Call] with metadata, bulk buffers or other options.
func (c *Client) CallWith[Req, Resp any](ctx context.Context, m Method[Req, Resp], request Req, options CallOptions) (Resp, error) {
	var none Resp
	d := m.definition.orInvalid()
	if d.err != nil {
		return none, d.err.markNotRun()
	}
	p, err := encode(&d.request, request)
	if err != nil {
		return none, newError(InvalidArgument, "the request cannot be encoded: %w", err).markNotRun()
	}
	defer p.buffer.Release()
	if len(c.config.interceptors) > 0 {
		return callIntercepted[Resp](ctx, c, d, p, newClientCall(d.name, request, &options))
	}
	return callEncoded[Resp](ctx, c, d, p, &options)
}

func callIntercepted[Resp any](ctx context.Context, c *Client, d *definition, request payload, call *ClientCall) (Resp, error) {
	var response, none Resp
	err := c.runInterceptors(ctx, call, func(ctx context.Context) (err error) {
		response, err = callEncoded[Resp](ctx, c, d, request, &call.Options)
		return err
	})
	if err != nil {
		return none, err
	}
	return response, nil
}

// runInterceptors returns nil or an *Error, whose NotRun covers all the attempts that the interceptors have made.
func (c *Client) runInterceptors(ctx context.Context, call *ClientCall, attempt func(context.Context) error) error {
	mayHaveRun := false
	err := intercept(ctx, c.config.interceptors, call, func(ctx context.Context) error {
		err := attempt(ctx)
		if failure, isFailure := errors.AsType[*Error](err); !isFailure || !failure.NotRun {
			mayHaveRun = true
		}
		return err
	})
	if err == nil {
		return nil
	}
	failure := convertError(err)
	failure.NotRun = !mayHaveRun
	return failure
}

func callEncoded[Resp any](
	ctx context.Context, c *Client, d *definition, request payload, options *CallOptions,
) (response Resp, err error) {
	start := readClock()
	p, failure := c.call(ctx, d, request, options)
	if failure == nil {
		response, err = decode[Resp](&d.response, p)
	}
	if err != nil {
		failure = newError(Internal, "the response cannot be decoded: %w", err)
	}
	c.endpoint.RecordCall(weft.ClientSide, d.name, readClock()-start, failure != nil)
	return response, failure.asError()
}

func (c *Client) call(ctx context.Context, d *definition, request payload, options *CallOptions) (response payload, failure *Error) {
	options.setResults(nil, nil)
	keys, bulk, failure := bindBulk(c.endpoint, options.Bulk)
	defer bulk.revoke()
	if failure != nil {
		return payload{}, failure.markNotRun()
	}
	failure = c.runAttempts(ctx, options, func(conn *clientConn) (failure *Error) {
		response, failure = conn.call(ctx, d, request, keys, options)
		return failure
	})
	return response, failure
}

// runAttempts calls attempt with a connection, and again with a new one if that was retired before the call ran.
func (c *Client) runAttempts(ctx context.Context, options *CallOptions, attempt func(*clientConn) *Error) *Error {
	for attemptCount := 1; ; attemptCount++ {
		if err := ctx.Err(); err != nil {
			return convertError(err).markNotRun()
		}
		conn, failure := c.getConn(ctx, options.WaitForReady)
		if failure != nil {
			return failure.markNotRun()
		}
		failure = attempt(conn)
		if failure == nil || !failure.NotRun || failure.Code != Unavailable || !conn.isRetired.Load() || c.address == "" ||
			attemptCount >= maxAttempts && !options.WaitForReady {
			return failure
		}
	}
}

func (c *clientConn) call(
	ctx context.Context, d *definition, request payload, bulkKeys string, options *CallOptions,
) (payload, *Error) {
	if err := newRequestLimit(c.limits.RequestSize).check(len(request.bytes)); err != nil {
		return payload{}, err.markNotRun()
	}
	extension, failure := options.encode(c, bulkKeys)
	if failure != nil {
		return payload{}, failure.markNotRun()
	}
	f := frame{extension: extension}
	exported, failure := c.link.setMessage(&f, request)
	if failure != nil {
		return payload{}, failure.markNotRun()
	}
	defer exported.close()
	s, failure := c.open(ctx, d, &f, nil)
	if failure != nil {
		return payload{}, failure.markNotRun()
	}
	if failure := c.waitForEnd(ctx, s); failure != nil {
		return payload{}, failure
	}
	defer c.release(s, nil, nil)
	options.setResults(s.header, s.trailer)
	if s.failure != nil {
		return payload{}, s.failure
	}
	if err := options.getResponseLimit(c.client).check(s.response.size()); err != nil {
		return payload{}, err
	}
	return c.link.fetch(ctx, &s.response, s.isPooled)
}

// waitForEnd waits for the outcome of a unary call. If ctx ends first, it releases s.
func (c *clientConn) waitForEnd(ctx context.Context, s *slot) *Error {
	_, err := c.link.endpoint.AwaitChannel(ctx, s.ended)
	if err == nil {
		return nil
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if !s.isOpen {
		<-s.ended
		return nil
	}
	failure := convertWaitError(err)
	c.releaseLocked(s, failure)
	return failure
}
