package launch

import (
	"bytes"
	"io"
)

// tunnelStream is one end of a bidirectional stream in a tunnel. It has one reader and one writer at a time.
type tunnelStream struct {
	tunnel *tunnel
	streamID
	received       chan []byte   // has capacity for a full window and the end-of-stream marker
	unacknowledged chan struct{} // a semaphore with one element per chunk in flight
	unread         []byte
}

func (s *tunnelStream) send(kind messageKind, data []byte) {
	s.tunnel.send(message{Kind: kind, Rank: s.rank, Stream: s.kind, Data: bytes.Clone(data)})
}

// Read returns received data even after the tunnel has closed, and then io.EOF.
func (s *tunnelStream) Read(b []byte) (int, error) {
	if len(s.unread) == 0 {
		select {
		case s.unread = <-s.received:
		case <-s.tunnel.closed:
			if len(s.received) > 0 {
				s.unread = <-s.received
			}
		}
		if len(s.unread) == 0 {
			return 0, io.EOF
		}
		s.send(msgStreamAck, nil)
	}
	n := copy(b, s.unread)
	s.unread = s.unread[n:]
	return n, nil
}

// copyFrom sends all the data of from, and then the end-of-stream marker.
func (s *tunnelStream) copyFrom(from io.Reader) {
	defer s.send(msgStreamData, nil)
	readChunks(from, func(chunk []byte) bool {
		select {
		case s.unacknowledged <- struct{}{}:
			s.send(msgStreamData, chunk)
			return true
		case <-s.tunnel.closed:
			return false
		}
	})
}

func (s *tunnelStream) tryWrite(line []byte) bool {
	select {
	case s.unacknowledged <- struct{}{}:
		s.send(msgStreamData, line)
		return true
	default:
		return false
	}
}

// beginDrain does nothing: the agent ends the stream.
func (s *tunnelStream) beginDrain() {}
