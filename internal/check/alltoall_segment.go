package check

import (
	"context"

	"github.com/weft/weft"
)

// exchangeBytes is the approximate size of the request regions of a rank's segment.
const exchangeBytes = 4 << 20

// A segmentExchange is the state of am-alltoall's last phase. Each rank's segment has a region for
// every rank's requests, followed with --reply by a region for every rank's replies.
type segmentExchange struct {
	run        *caseRun
	array      *weft.Array[byte]
	regionSize int
	// The end offset in each region. Sender and receiver both track it, and so agree on each payload's offset.
	sent, requests, replies []int
}

func (t *caseRun) newSegmentExchange(ctx context.Context) (*segmentExchange, error) {
	ranks := t.team.Size()
	x := &segmentExchange{run: t, regionSize: max(t.config.Alltoall.MaxSize, exchangeBytes/ranks)}
	x.sent, x.requests, x.replies = make([]int, ranks), make([]int, ranks), make([]int, ranks)
	regionCount := ranks
	if t.config.Alltoall.Reply {
		regionCount *= 2
	}
	var err error
	x.array, err = weft.NewArray[byte](ctx, t.team, regionCount*x.regionSize)
	if value := t.config.Alltoall.PayloadByte; err == nil && value != nil {
		// With --payload-byte 0, a zeroed segment would verify without receiving anything.
		local := x.array.Local()
		for i := range local {
			local[i] = ^*value
		}
	}
	return x, err
}

// advance returns the offset of a region's next payload, and moves end past it.
func (x *segmentExchange) advance(end *int, size int) (offset int, wrapped bool) {
	wrapped = *end+size > x.regionSize
	if wrapped {
		*end = 0
	}
	*end += size
	return *end - size, wrapped
}

// start starts an active message. Before it wraps around in a region, it calls drain.
func (x *segmentExchange) start(target int, header, payload []byte, drain func() error) (weft.Request, error) {
	offset, wrapped := x.advance(&x.sent[target], len(payload))
	if wrapped {
		if err := drain(); err != nil {
			return weft.Request{}, err
		}
	}
	return x.array.At(target).StartPost(requestID, header, x.run.team.Rank()*x.regionSize+offset, payload), nil
}

// verifyOffset checks that a payload is at the next offset of a local region, and returns that offset.
func (x *segmentExchange) verifyOffset(m *weft.Message, region int, end *int) int {
	offset, _ := x.advance(end, len(m.Payload))
	if err := verifyInPlace(m, x.array.Local()[region*x.regionSize+offset:][:len(m.Payload)]); err != nil {
		x.run.fail(err)
	}
	return offset
}

// onRequest returns the request handler. With --reply, it echoes into the sender's segment.
func (x *segmentExchange) onRequest(requests *verifier) func(*weft.Message) {
	t := x.run
	return func(m *weft.Message) {
		offset := x.verifyOffset(m, m.From, &x.requests[m.From])
		requests.handleRequest(m)
		if !t.config.Alltoall.Reply {
			return
		}
		offset += (t.team.Size() + t.team.Rank()) * x.regionSize
		if err := x.array.At(m.From).Reply(m, replyID, m.Header, offset, m.Payload); err != nil {
			t.fail(err)
		}
	}
}

func (x *segmentExchange) onReply(replies *verifier) func(*weft.Message) {
	return func(m *weft.Message) {
		x.verifyOffset(m, x.run.team.Size()+m.From, &x.replies[m.From])
		replies.handleReply(m)
	}
}

func checkAlltoallSegments(ctx context.Context, t *caseRun) error {
	x, err := t.newSegmentExchange(ctx)
	if err != nil {
		return err
	}
	requests, replies := t.newVerifier(), t.newVerifier()
	t.team.Handle(requestID, x.onRequest(requests))
	t.team.Handle(replyID, x.onReply(replies))
	return t.runAlltoall(ctx, requests, replies, func(target, round int, payload []byte) (weft.Request, error) {
		return x.start(target, encodeHeader(round, len(payload)), payload, func() error {
			if t.config.Alltoall.Reply {
				return t.team.Await(ctx, func() bool { return replies.countBySender[target] == round })
			}
			return t.team.Peer(target).Flush(ctx)
		})
	})
}
