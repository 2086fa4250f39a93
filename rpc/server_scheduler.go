package rpc

import "slices"

// scheduler bounds the handlers that run at once. Connections with queued calls take turns.
type scheduler struct {
	runningCount int
	// ready holds the connections whose first queued call waits only for runningCount to fall.
	ready []*serverConn
	// idleWorkers has a channel for each goroutine that waits for a call, latest last.
	idleWorkers []chan *ServerCall
	connCount   int
}

// maxIdleWorkers bounds the goroutines that are kept, since a new one would have to grow its stack for its first call.
const maxIdleWorkers = 256

// The functions of this file need Server.mu.

// enqueue starts call now if the limits allow that, and otherwise in its turn.
func (s *Server) enqueue(call *ServerCall) {
	c := call.conn
	if len(c.queue) == 0 && c.mayStartWorker() && s.runningCount < s.config.maxRunningCount {
		s.startWorker(call)
		return
	}
	c.queue = append(c.queue, call)
	s.dispatch(c)
}

// dequeue removes a call that has not started.
func (s *Server) dequeue(call *ServerCall) {
	c := call.conn
	index := slices.Index(c.queue, call)
	c.queue = slices.Delete(c.queue, index, index+1)
}

// mayStartWorker bounds the goroutines that wait to send responses to a client that does not read them.
func (c *serverConn) mayStartWorker() bool { return c.workerCount < c.server.config.CallCount }

// dispatch follows any change to the queue or the workers of c, and starts the calls that the limits allow.
func (s *Server) dispatch(c *serverConn) {
	s.markReady(c)
	for len(s.ready) > 0 && s.runningCount < s.config.maxRunningCount {
		next := s.ready[0]
		s.ready[0], s.ready = nil, s.ready[1:]
		next.isReady = false
		if len(next.queue) > 0 {
			call := next.queue[0]
			next.queue[0], next.queue = nil, next.queue[1:]
			s.startWorker(call)
			s.markReady(next)
		}
	}
}

func (s *Server) markReady(c *serverConn) {
	if !c.isReady && len(c.queue) > 0 && c.mayStartWorker() {
		c.isReady = true
		s.ready = append(s.ready, c)
	}
}

func (s *Server) startWorker(call *ServerCall) {
	s.runningCount++
	call.conn.workerCount++
	call.state = running
	if last := len(s.idleWorkers) - 1; last >= 0 {
		s.idleWorkers[last] <- call
		s.idleWorkers = s.idleWorkers[:last]
	} else {
		go runWorker(call)
	}
}

// addIdleWorker has the worker that reads from next get a call, or nil if it must exit.
func (s *Server) addIdleWorker(next chan *ServerCall) {
	if len(s.idleWorkers) < maxIdleWorkers {
		s.idleWorkers = append(s.idleWorkers, next)
	} else {
		next <- nil
	}
}

// removeConn follows the end of a connection's last call. With the last connection, the idle workers exit.
func (s *Server) removeConn(c *serverConn) {
	s.ready = slices.DeleteFunc(s.ready, func(other *serverConn) bool { return other == c })
	s.connCount--
	if s.connCount == 0 {
		for _, next := range s.idleWorkers {
			next <- nil
		}
		s.idleWorkers = nil
	}
	s.conns.Done()
}
