package rpc

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/weft/weft"
	"github.com/weft/weft/wefttest"
)

func runJob(t *testing.T, size int, body func(context.Context, *weft.Team) error) {
	t.Parallel()
	for _, transport := range []string{"shm", "tcp"} {
		wefttest.Run(t, size, func(ctx context.Context, world *weft.Team) error {
			ctx, cancel := context.WithTimeout(ctx, hangTimeout)
			defer cancel()
			return body(ctx, world)
		}, weft.WithTransport(transport))
	}
}

func expectCode(err error, code Code) error {
	if GetCode(err) != code {
		return fmt.Errorf("got %w, expected the code %v", err, code)
	}
	return nil
}

func TestRanksCallEachOther(t *testing.T) {
	const size, clientOnly = 4, 3
	runJob(t, size, func(ctx context.Context, world *weft.Team) error {
		var server *Server
		if world.Rank() != clientOnly {
			server = NewServer()
			server.Register(echo, func(ctx context.Context, request []byte) ([]byte, error) {
				return append(request, byte(GetCall(ctx).Peer().Rank()), byte(world.Rank())), nil
			})
		}
		group, err := Join(ctx, world, server)
		if err != nil {
			return err
		}
		var callers errgroup.Group
		for rank := range clientOnly {
			for i, size := range sizes {
				callers.Go(func() error {
					response, err := group.Client(rank).Call(ctx, echo, newRandomBytes(i, size))
					if !bytes.Equal(response, append(newRandomBytes(i, size), byte(world.Rank()), byte(rank))) {
						return fmt.Errorf("the response of rank %d to %d bytes is wrong: %w", rank, size, err)
					}
					return nil
				})
			}
		}
		err = errors.Join(callers.Wait(), expectCode(dropValue(group.Client(clientOnly).Call(ctx, echo, nil)), Unimplemented),
			group.Close(ctx))
		return errors.Join(err, expectCode(dropValue(group.Client(0).Call(ctx, echo, nil)), Canceled))
	})
}

func TestEndOfARankFailsOnlyItsOwnCalls(t *testing.T) {
	const killed, closed, shutDown = 1, 2, 3
	runJob(t, 4, func(ctx context.Context, world *weft.Team) error {
		server, called := NewServer(), make(chan struct{})
		server.Register(block, func(ctx context.Context, _ int) (int, error) {
			close(called)
			if world.Rank() != shutDown {
				<-ctx.Done()
			}
			return 0, nil
		})
		group, err := Join(ctx, world, server)
		if err != nil {
			return err
		}
		if world.Rank() == 0 {
			return errors.Join(
				expectCode(<-startBlock(ctx, group.Client(killed), 0), Unavailable),
				expectCode(<-startBlock(ctx, group.Client(closed), 0), Unavailable),
				<-startBlock(ctx, group.Client(shutDown), 0),
				dropValue(weft.Recv[byte](ctx, world.Peer(shutDown), 0, nil)),
				expectCode(<-startBlock(ctx, group.Client(shutDown), 0), Unavailable),
				weft.Send[byte](ctx, world.Peer(shutDown), 0, nil))
		}
		<-called
		switch world.Rank() {
		case killed:
			killEndpoint(world.Endpoint())
		case shutDown:
			return errors.Join(server.Shutdown(ctx), weft.Send[byte](ctx, world.Peer(0), 0, nil),
				dropValue(weft.Recv[byte](ctx, world.Peer(0), 0, nil)))
		}
		return nil
	})
}

func TestInvalidOptionFailsJoinOnEveryRank(t *testing.T) {
	runJob(t, 2, func(ctx context.Context, world *weft.Team) error {
		_, err := Join(ctx, world, NewServer(WithMaxCalls(world.Rank(), 1)))
		if expected := []string{"WithMaxCalls", "rank 0"}[world.Rank()]; !strings.Contains(fmt.Sprint(err), expected) {
			return fmt.Errorf("got %w, expected it to name %s", err, expected)
		}
		return nil
	})
}

func TestAbortedShutdownFailsCallsInAJob(t *testing.T) {
	runJob(t, 1, func(ctx context.Context, world *weft.Team) error {
		server, called, resume := NewServer(), make(chan struct{}), make(chan struct{})
		defer close(resume)
		server.Register(block, func(context.Context, int) (int, error) {
			close(called)
			<-resume
			return 0, nil
		})
		group, err := Join(ctx, world, server)
		if err != nil {
			return err
		}
		result := startBlock(ctx, group.Client(0), 0)
		<-called
		return errors.Join(expectCode(server.Shutdown(newCanceledContext()), Canceled), expectCode(<-result, Unavailable),
			group.Close(ctx))
	})
}

func TestCallAfterCloseOfGroupIsCanceled(t *testing.T) {
	runJob(t, 2, func(ctx context.Context, world *weft.Team) error {
		group, err := Join(ctx, world, nil)
		if err != nil {
			return err
		}
		client := group.Client(0)
		return errors.Join(group.Close(ctx), expectCode(dropValue(client.Call(ctx, echo, nil)), Canceled),
			expectCode(dropValue(group.Client(1).Call(ctx, echo, nil)), Canceled))
	})
}
