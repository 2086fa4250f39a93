package bench

import (
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/weft/weft"
	"github.com/weft/weft/internal/raw"
)

// A fanoutFunc returns a workload in which rank 0 sends words to ranks 1 to peerCount in turn.
type fanoutFunc = func(r *runner, peerCount int) (workload, error)

func toOnePeer(prepare fanoutFunc) prepareFunc {
	return func(r *runner, _ Case) (workload, error) { return prepare(r, 1) }
}

func toAllPeers(prepare fanoutFunc) prepareFunc {
	return func(r *runner, _ Case) (workload, error) { return prepare(r, r.world.Size()-1) }
}

// newFanoutLoop calls send for each peer in turn, window times in a call, and flushes at the end of a round.
// Its cleanup checks that getReceivedCount, on each of those peers, returns the number of its sends.
func newFanoutLoop(r *runner, peerCount int, send func(rank int) error, getReceivedCount func() int64) workload {
	me, expectedCount := r.world.Rank(), int64(0)
	loop := func(calls int) error {
		if me > 0 {
			if me <= peerCount {
				expectedCount += int64(calls * window)
			}
			return nil
		}
		for range calls * window {
			for rank := 1; rank <= peerCount; rank++ {
				if err := send(rank); err != nil {
					return err
				}
			}
		}
		return r.world.Flush(r.ctx)
	}
	verify := func() error {
		if count := getReceivedCount(); count != expectedCount {
			return fmt.Errorf("rank %d received %d operations, expected %d", me, count, expectedCount)
		}
		return nil
	}
	return workload{loop: loop, opsPerCall: window * peerCount, cleanup: verify}
}

func newPostLoop(r *runner, peerCount int) (workload, error) {
	payload, sum := binary.LittleEndian.AppendUint64(nil, 1), int64(0)
	r.world.Handle(countHandler, func(m *weft.Message) { sum += int64(binary.LittleEndian.Uint64(m.Payload)) })
	post := func(rank int) error { return r.world.Peer(rank).Post(r.ctx, countHandler, nil, payload) }
	return newFanoutLoop(r, peerCount, post, func() int64 { return sum }).withCleanup(r.removeHandlers(countHandler)), nil
}

func newUpdateLoop(r *runner, peerCount int) (workload, error) {
	array, err := weft.NewArray[int64](r.ctx, r.world, 1)
	if err != nil {
		return workload{}, err
	}
	update := func(rank int) error { return weft.Update(r.ctx, array.At(rank), 0, weft.Sum, 1) }
	work := newFanoutLoop(r, peerCount, update, func() int64 { return array.Local()[0] })
	return work.withCleanup(func() error { return array.Close(r.ctx) }), nil
}

// prepareAMAlltoall times one of a rank's requests, with its reply, when every rank sends to all the others
// in turn and their handlers echo the payload. A round ends when all replies have arrived.
func prepareAMAlltoall(r *runner, c Case) (workload, error) {
	me, ranks, payload := r.world.Rank(), r.world.Size(), make([]int64, c.Bytes/wordBytes)
	produce(payload)
	request := raw.Bytes(payload)
	var requestCount, replyCount int
	var handlerErr error
	r.world.Handle(echoHandler, func(m *weft.Message) {
		if err := m.Reply(countHandler, nil, m.Payload); err != nil {
			handlerErr = err
		}
	})
	r.world.Handle(countHandler, func(m *weft.Message) {
		replyCount++
		if err := checkEcho(request, m.Payload); err != nil {
			handlerErr = err
		}
	})
	var observedErr error
	isComplete := func() bool {
		observedErr = handlerErr
		return replyCount == requestCount || observedErr != nil
	}
	loop := func(calls int) error {
		requestCount += calls * window * (ranks - 1)
		for range calls * window {
			for offset := 1; offset < ranks; offset++ {
				if err := r.world.Peer((me+offset)%ranks).Post(r.ctx, echoHandler, nil, request); err != nil {
					return err
				}
			}
		}
		err := r.world.Await(r.ctx, isComplete)
		return errors.Join(err, observedErr)
	}
	return workload{loop: loop, opsPerCall: window * (ranks - 1), cleanup: r.removeHandlers(echoHandler, countHandler)}, nil
}
