package bench

import (
	"github.com/weft/weft"
	"github.com/weft/weft/internal/raw"
)

const echoHandler = countHandler + 1

// newAMLoop returns the workload of am-flood with another send function.
func newAMLoop(r *runner, c Case, post func() error) workload {
	switch r.world.Rank() {
	case 0:
		return newLoop(1, post)
	case 1:
		received := newMessageCounter(r, c.Bytes)
		return workload{loop: received.waitFor, opsPerCall: 1, cleanup: received.removeHandler}
	}
	return newIdleLoop(1)
}

func withAMSend(send func(r *runner, to *weft.Peer, out []byte) error) prepareFunc {
	return func(r *runner, c Case) (workload, error) {
		partner, out := r.partner(), raw.Bytes(r.out)[:c.Bytes]
		return newAMLoop(r, c, func() error { return send(r, partner, out) }), nil
	}
}

func postWithHeader(r *runner, to *weft.Peer, out []byte) error {
	var header [16]byte
	return to.Post(r.ctx, countHandler, header[:], out)
}

func startPostAndWait(r *runner, to *weft.Peer, out []byte) error {
	return dropValue(to.StartPost(countHandler, nil, out).Wait(r.ctx))
}

func tryPostUntilSent(_ *runner, to *weft.Peer, out []byte) error {
	for {
		if sent, err := to.TryPost(countHandler, nil, out); sent || err != nil {
			return err
		}
	}
}

// postAndFlush takes a round trip.
func postAndFlush(r *runner, to *weft.Peer, out []byte) error {
	if err := to.Post(r.ctx, countHandler, nil, out); err != nil {
		return err
	}
	return to.Flush(r.ctx)
}

// prepareSegmentAM delivers the payloads into an array.
func prepareSegmentAM(r *runner, c Case) (workload, error) {
	array, err := weft.NewArray[int64](r.ctx, r.world, c.Bytes/wordBytes)
	if err != nil {
		return workload{}, err
	}
	out, _ := r.buffers(c.Bytes)
	work := newAMLoop(r, Case{}, func() error { return array.At(1).Post(r.ctx, countHandler, nil, 0, out) })
	return work.withCleanup(func() error { return array.Close(r.ctx) }), nil
}

// registerEchoHandler registers a handler that retains each message and echoes it.
// unregister returns the last error from Reply.
func registerEchoHandler(r *runner) (unregister func() error) {
	var err error
	r.world.Handle(echoHandler, func(m *weft.Message) {
		m.Retain().Release()
		if replyErr := m.Reply(countHandler, m.Header, m.Payload); replyErr != nil {
			err = replyErr
		}
	})
	return func() error {
		r.world.Handle(echoHandler, nil)
		return err
	}
}

// prepareReplies times one message of a request and its reply. Rank 1 replies from inside a barrier.
func prepareReplies(r *runner, c Case) (workload, error) {
	partner, out, received := r.partner(), raw.Bytes(r.out)[:c.Bytes], newMessageCounter(r, c.Bytes)
	request := sequence(func() error { return partner.Post(r.ctx, echoHandler, nil, out) }, func() error { return received.waitFor(1) })
	return r.newPairLoop(2, request, nil).withCleanup(received.removeHandler).withCleanup(registerEchoHandler(r)), nil
}
