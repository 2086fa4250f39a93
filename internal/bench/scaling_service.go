package bench

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/weft/weft"
)

// prepareService times an echo from callers on rank 0, which wait on channels, to a server on rank 1
// that starts a goroutine for each request. No goroutine of either rank waits in weft for a message.
func prepareService(r *runner, c Case) (workload, error) {
	work := newIdleLoop(max(1, c.Goroutines))
	work.interval = requestIntervals[c.Benchmark]
	switch r.world.Rank() {
	case 0:
		work = newServiceClient(r, c)
	case 1:
		registerService(r)
	}
	return r.withPassiveServer(work).withCleanup(r.removeHandlers(echoHandler, countHandler)), nil
}

func registerService(r *runner) {
	client := r.partner()
	r.world.Handle(echoHandler, func(m *weft.Message) {
		request := m.Retain()
		go func() {
			defer request.Release()
			err := ServeEcho(request.Payload)
			if err == nil {
				err = client.Post(r.ctx, countHandler, request.Header, request.Payload)
			}
			if err != nil {
				r.abort(err)
			}
		}()
	})
}

// newServiceClient identifies the caller of each request by its index, in the header.
func newServiceClient(r *runner, c Case) workload {
	type caller struct {
		response []byte
		done     chan error
	}
	callers, server := make([]caller, max(1, c.Goroutines)), r.partner()
	for i := range callers {
		callers[i] = caller{make([]byte, c.Bytes), make(chan error, 1)}
	}
	r.world.HandleInto(countHandler,
		func(_ int, header []byte, _ int) []byte { return callers[binary.LittleEndian.Uint64(header)].response },
		func(m *weft.Message) { callers[binary.LittleEndian.Uint64(m.Header)].done <- nil })
	return newEchoLoop(c, func(index int) EchoFunc {
		header := binary.LittleEndian.AppendUint64(nil, uint64(index))
		return func(request []byte) ([]byte, error) {
			if err := server.Post(r.ctx, echoHandler, header, request); err != nil {
				return nil, err
			}
			return callers[index].response, r.receiveResult(callers[index].done)
		}
	})
}

// slowHandlerTime is how long the server of light-client computes for each message.
const slowHandlerTime = 200 * time.Microsecond

// prepareLightClient times a Post and a Flush of one client, while Case.Goroutines others flood the
// same handler. The server is on rank 1. The clients are on rank 0, and the light one has its own endpoint.
func prepareLightClient(r *runner, c Case) (workload, error) {
	endpoints, err := r.openEndpoints(2)
	if err != nil || r.partner() == nil {
		return newIdleLoop(1).withCleanup(r.passBarrier), err
	}
	teams := make([]*weft.Team, 1+c.Goroutines)
	for i := range teams {
		endpoint := endpoints[0]
		if r.world.Rank() == 0 && i > 0 {
			endpoint = endpoints[1]
		}
		if teams[i], err = r.connectPair(endpoint, 1); err != nil {
			return workload{}, errors.Join(err, r.closeEndpoints(endpoints))
		}
	}
	var work workload
	if r.world.Rank() == 0 {
		work = newLightClientLoop(r, teams[0], teams[1:], make([]byte, c.Bytes))
	} else {
		work = registerSlowHandler(teams)
	}
	// The barrier keeps the server open until the floods have stopped.
	work = r.withPassiveServer(work).withCleanup(r.passBarrier)
	return work.withCleanup(func() error { return r.closeEndpoints(endpoints) }), nil
}

func newLightClientLoop(r *runner, light *weft.Team, flooders []*weft.Team, payload []byte) workload {
	work := newLoop(1, func() error { return postAndFlush(r, light.Peer(0), payload) })
	for _, team := range flooders {
		work = work.withCleanup(r.startBackground(1, func(ctx context.Context, _ *weft.Team) {
			var err error
			for err == nil && ctx.Err() == nil {
				err = team.Peer(0).Post(ctx, countHandler, nil, payload)
			}
			if ctx.Err() == nil {
				r.abort(err)
			}
		}))
	}
	return work
}

// registerSlowHandler returns the server's workload. Its cleanup makes the handler fast, so that the backlog drains.
func registerSlowHandler(teams []*weft.Team) workload {
	var isDraining atomic.Bool
	for _, team := range teams {
		team.Handle(countHandler, func(*weft.Message) {
			for start := time.Now(); time.Since(start) < slowHandlerTime && !isDraining.Load(); {
				continue
			}
		})
	}
	return newIdleLoop(1).withCleanup(func() error {
		isDraining.Store(true)
		return nil
	})
}

type tagReceiver = func(ctx context.Context, from *weft.Peer, tag weft.Tag, in []int64) error

func receiveTag(ctx context.Context, from *weft.Peer, tag weft.Tag, in []int64) error {
	return dropValue(weft.Recv(ctx, from, tag, in))
}

func probeAndReceiveTag(ctx context.Context, from *weft.Peer, tag weft.Tag, in []int64) error {
	if _, err := weft.Probe[int64](ctx, from, tag); err != nil {
		return err
	}
	return receiveTag(ctx, from, tag, in)
}

// withWaiters times one message of a round trip from rank 0 to each of many goroutines of rank 1 in turn.
// Each of those waits for its own tag, and replies with the tag.
func withWaiters(receive tagReceiver) prepareFunc {
	return func(r *runner, c Case) (workload, error) {
		partner, work := r.partner(), newIdleLoop(2)
		switch r.world.Rank() {
		case 0:
			out, in, index := make([]int64, 1), make([]int64, 1), 0
			work = newLoop(2, func() error {
				index = (index + 1) % c.Goroutines
				tag := backlogTag(index)
				_, err := weft.SendRecv(r.ctx, partner, tag, out, partner, dataTag, in)
				if err == nil && in[0] != int64(tag) {
					return fmt.Errorf("the waiter for tag %d replied, expected the one for tag %d", in[0], tag)
				}
				return err
			})
		case 1:
			var startedCount atomic.Int64
			work.cleanup = r.startBackground(c.Goroutines, func(ctx context.Context, _ *weft.Team) {
				tag := backlogTag(int(startedCount.Add(1) - 1))
				out, in := []int64{int64(tag)}, make([]int64, 1)
				for receive(ctx, partner, tag, in) == nil && weft.Send(ctx, partner, dataTag, out) == nil {
					continue // ctx or the failure of rank 0 ends it
				}
			})
		}
		return r.withPassiveServer(work), nil
	}
}
