package shm

import (
	"context"
	"errors"
	"net"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

func TestConnectWaitsForBacklogSpace(t *testing.T) {
	l, err := new(Transport).Listen()
	requireNoError(t, err)
	defer l.Close() //nolint:errcheck // nothing was sent
	raw, err := l.(*net.UnixListener).SyscallConn()
	requireNoError(t, err)
	requireNoError(t, raw.Control(func(fd uintptr) { requireNoError(t, unix.Listen(int(fd), 0)) })) // a backlog of one
	connect := func(ctx context.Context) error {
		conn, err := new(Transport).Connect(ctx, l.Addr().String())
		if err != nil {
			return err
		}
		return conn.Close()
	}
	requireNoError(t, connect(t.Context()))

	second := make(chan error, 1)
	go func() { second <- connect(t.Context()) }()
	shortCtx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
	defer cancel()
	if err := connect(shortCtx); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("got error %v with a full backlog, expected DeadlineExceeded", err)
	}
	first, err := l.Accept()
	requireNoError(t, err)
	requireNoError(t, errors.Join(first.Close(), <-second))
}
