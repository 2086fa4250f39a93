package rpc

// A ServerStream is the handler's end of a streaming call. Its methods fail once the handler's context has ended.
type ServerStream[Req, Resp any] struct{ call *ServerCall }

// Recv returns the next request, or [io.EOF] once the client has called CloseSend. After an error, every later Recv has that error.
func (s *ServerStream[Req, Resp]) Recv() (Req, error) {
	s.call.abortStreamIfCanceled()
	return receiveMessage[Req](s.call.stream, &s.call.method.request, InvalidArgument)
}

// Send sends a response, and returns when it may be reused. It waits while the client is far behind.
func (s *ServerStream[Req, Resp]) Send(response Resp) error {
	s.call.abortStreamIfCanceled()
	s.call.sendHeader(false)
	return sendMessage(s.call.stream, &s.call.method.response, response, Internal)
}

// SendHeader sends the header now, unless it has been sent. Otherwise it goes with the first response, or with the end of the call.
func (s *ServerStream[Req, Resp]) SendHeader() { s.call.sendHeader(true) }

func (c *ServerCall) sendHeader(evenIfEmpty bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.isHeaderSent && (evenIfEmpty || len(c.header) > 0) {
		x := extension{metadata: c.header}
		c.conn.link.startFrame(frame{kind: headerFrame, id: c.id, extension: x.encode()})
	}
	c.isHeaderSent = true
}

var errHandlerReturned = newError(Canceled, "the handler of the stream has returned")

// abortStreamIfCanceled fails the stream if the call's context has ended.
func (c *ServerCall) abortStreamIfCanceled() {
	if err := c.getContext().Err(); err != nil {
		cause := convertError(err)
		_ = c.stream.closeSend(cause)
		_ = c.stream.failReceive(cause)
	}
}

// closeStream follows the handler's return, and reports whether the client has references to fetch.
func (c *ServerCall) closeStream() bool {
	_ = c.stream.closeSend(errHandlerReturned)
	_ = c.stream.failReceive(errHandlerReturned)
	return c.stream.hasExports()
}
