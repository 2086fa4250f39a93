package weftnet

import (
	"context"
	"errors"
	"fmt"
	"net"

	"github.com/weft/weft"
)

const network = "weft"

// Dial connects to a listener from [Listen], as [weft.Endpoint.Dial] does.
func Dial(ctx context.Context, e *weft.Endpoint, addr string) (net.Conn, error) {
	team, err := e.Dial(ctx, addr)
	if err != nil {
		return nil, &net.OpError{Op: "dial", Net: network, Err: err}
	}
	return NewConn(team)
}

// Listen listens as [weft.Endpoint.Listen] does. Each connection is a [*Conn].
func Listen(e *weft.Endpoint, addr string) (net.Listener, error) {
	l, err := e.Listen(addr)
	if err != nil {
		return nil, &net.OpError{Op: "listen", Net: network, Err: err}
	}
	return listener{l}, nil
}

type listener struct{ *weft.Listener }

func (l listener) Accept() (net.Conn, error) {
	team, err := l.Listener.Accept(context.Background())
	if err != nil {
		return nil, l.newOpError("accept", err)
	}
	return NewConn(team)
}

func (l listener) Close() error {
	if err := l.Listener.Close(); err != nil {
		return l.newOpError("close", err)
	}
	return nil
}

func (l listener) newOpError(op string, err error) error {
	if errors.Is(err, weft.ErrClosed) {
		err = net.ErrClosed
	}
	return &net.OpError{Op: op, Net: network, Addr: l.Addr(), Err: err}
}

func addressOf(member *weft.Peer) net.Addr {
	if addr := member.Addr(); addr != nil {
		return addr
	}
	return rankAddr(member.Rank())
}

// rankAddr is the address of a member of a job.
type rankAddr int

func (rankAddr) Network() string  { return network }
func (r rankAddr) String() string { return fmt.Sprint("rank ", int(r)) }
