package check

import (
	"context"
	"encoding/binary"
	"fmt"

	"github.com/weft/weft"
)

const (
	requestID weft.HandlerID = iota + 1
	replyID
)

const headerSize = 16

// encodeHeader encodes a message's sequence number, counted per target, and its payload size.
func encodeHeader(seq, size int) []byte {
	h := binary.LittleEndian.AppendUint64(make([]byte, 0, headerSize), uint64(seq))
	return binary.LittleEndian.AppendUint64(h, uint64(size))
}

// A verifier counts the active messages that reach a handler, and fails the case unless each is
// intact and in its sender's order.
type verifier struct {
	run           *caseRun
	countBySender []int
	total         int
}

func (t *caseRun) newVerifier() *verifier {
	return &verifier{run: t, countBySender: make([]int, t.team.Size())}
}

// handleRequest verifies a request.
func (in *verifier) handleRequest(m *weft.Message) { in.record(m, m.From) }

// handleReply verifies a reply, which echoes this rank's payload.
func (in *verifier) handleReply(m *weft.Message) { in.record(m, in.run.team.Rank()) }

// handleAndEcho verifies a request, and replies with up to MaxReply bytes of it.
func (in *verifier) handleAndEcho(m *weft.Message) {
	seq, payload := in.countBySender[m.From], m.Payload[:min(len(m.Payload), weft.MaxReply)]
	in.handleRequest(m)
	if err := m.Reply(replyID, encodeHeader(seq, len(payload)), payload); err != nil {
		in.run.fail(err)
	}
}

func (in *verifier) record(m *weft.Message, origin int) {
	if err := in.verify(m, origin); err != nil {
		in.run.fail(err)
	}
	in.countBySender[m.From]++
	in.total++
}

func (in *verifier) verify(m *weft.Message, origin int) error {
	if len(m.Header) != headerSize {
		return fmt.Errorf("a header from rank %d has %d bytes, expected %d", m.From, len(m.Header), headerSize)
	}
	seq, size := int(binary.LittleEndian.Uint64(m.Header)), int(binary.LittleEndian.Uint64(m.Header[8:]))
	if expected := in.countBySender[m.From]; seq != expected {
		return fmt.Errorf("rank %[2]d sent sequence number %[1]d, expected %[3]d", seq, m.From, expected)
	}
	return in.run.pattern.verify(m.Payload, messageID{origin, seq, size})
}

// waitForCount waits for the expected number of messages. More than that is an error.
func (in *verifier) waitForCount(ctx context.Context, expected int) error {
	got := 0
	err := in.run.team.Await(ctx, func() bool {
		got = in.total
		return got >= expected
	})
	if err == nil && got > expected {
		return fmt.Errorf("a handler ran %d times for %d messages", got, expected)
	}
	return err
}
