package bootstrap

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strings"
	"time"

	"github.com/weft/weft/internal/pmi"
)

// socket is an inherited descriptor or a TCP connection.
type socket interface {
	io.ReadWriteCloser
	SetReadDeadline(time.Time) error
}

// pmiClient makes PMI-1 requests, one at a time, for any number of goroutines.
type pmiClient struct {
	socket socket

	lock         chan struct{} // a lock that a caller can acquire with cancellation
	replies      *pmi.Reader
	replyPending bool // the last request's reply has not been read
}

func newPMIClient(socket socket) *pmiClient {
	return &pmiClient{socket: socket, lock: make(chan struct{}, 1), replies: pmi.NewReader(socket)}
}

// call sends command and returns its reply, which must be successful and have the command expected.
func (c *pmiClient) call(ctx context.Context, expected, command string, fields ...string) (pmi.Message, error) {
	reply, err := c.roundTrip(ctx, pmi.Format(command, fields...))
	switch {
	case err != nil && ctx.Err() != nil:
		return nil, ctx.Err()
	case errors.Is(err, os.ErrClosed), errors.Is(err, net.ErrClosed):
		return nil, errClosed
	case errors.Is(err, io.EOF):
		return nil, fmt.Errorf("PMI %s: the launcher closed the connection", command)
	case err != nil:
		return nil, fmt.Errorf("PMI %s: %w", command, err)
	case reply.Command() != expected:
		return nil, fmt.Errorf("PMI %s: the launcher replied %q, expected %q", command, reply.Command(), expected)
	case !reply.OK():
		return nil, fmt.Errorf("PMI %s: the launcher refused (rc=%s): %s",
			command, reply["rc"], strings.ReplaceAll(reply["msg"], "_", " "))
	}
	return reply, nil
}

func (c *pmiClient) roundTrip(ctx context.Context, request []byte) (pmi.Message, error) {
	select {
	case c.lock <- struct{}{}:
		defer func() { <-c.lock }()
	case <-ctx.Done():
	}
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	if c.replyPending { // discard the reply to a canceled call
		if _, err := c.receive(ctx); err != nil {
			return nil, err
		}
	}
	// One write per line: Slurm reads each request with a single read.
	if _, err := c.socket.Write(request); err != nil {
		return nil, err
	}
	return c.receive(ctx)
}

// receive reads a reply, unless ctx ends first.
func (c *pmiClient) receive(ctx context.Context) (pmi.Message, error) {
	interrupted := make(chan struct{})
	stop := context.AfterFunc(ctx, func() {
		_ = c.socket.SetReadDeadline(time.Unix(1, 0)) // fails only once closed
		close(interrupted)
	})
	reply, err := c.replies.Read()
	c.replyPending = os.IsTimeout(err)
	if !stop() {
		<-interrupted
		_ = c.socket.SetReadDeadline(time.Time{})
	}
	return reply, err
}
