package check

import (
	"context"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/weft/weft"
)

var alltoallCases = []testCase{
	{"every rank sends to every rank, with no payload", checkAlltoallEmpty},
	{"every rank sends to every rank, with a payload", withPayloadByte(checkAlltoallPayloads)},
	{"every rank sends into every rank's segment", withPayloadByte(checkAlltoallSegments)},
}

// An Order is the sequence in which a rank visits its targets in one round of am-alltoall.
type Order int

// The orders of a round.
const (
	Random  Order = iota // reshuffled every round
	Polite               // starting at the rank itself
	Hotspot              // starting at rank 0
)

// Alltoall holds the settings of am-alltoall.
type Alltoall struct {
	Iters int // messages from each rank in each phase, rounded up to a multiple of the rank count
	Order Order
	Reply bool // whether the handler echoes each request

	// Payload sizes go from MinSize to MaxSize by StepSize and then wrap. They are drawn
	// uniformly if StepSize is 0, or so large that the sequence would never leave MinSize.
	MinSize, MaxSize, StepSize int

	PayloadByte *byte // fills every payload; nil means random bytes, which reveal more faults
	Progress    bool  // whether to report progress every 10%
}

// DefaultAlltoall returns the settings that am-alltoall has when it is given no flags.
func DefaultAlltoall() Alltoall { return Alltoall{Iters: 1000, MaxSize: 65536} }

// maxIters bounds the memory for requests, all of which are outstanding until a phase ends.
const maxIters = 10_000_000

func (a Alltoall) validate() error {
	switch {
	case a.Iters < 1 || a.Iters > maxIters:
		return fmt.Errorf("--iters is %d, but must be from 1 to %d", a.Iters, maxIters)
	case a.MaxSize < 1 || a.MaxSize > largestSize:
		return fmt.Errorf("--max-size is %d, but must be from 1 to %d", a.MaxSize, largestSize)
	case a.MinSize < 0 || a.MinSize > a.MaxSize:
		return fmt.Errorf("--min-size is %d, but must be from 0 to --max-size (%d)", a.MinSize, a.MaxSize)
	case a.StepSize < 0:
		return fmt.Errorf("--step-size is %d, but must not be negative", a.StepSize)
	case a.Reply && a.MaxSize > weft.MaxReply:
		return fmt.Errorf("--max-size is %d, but --reply can echo at most %d bytes", a.MaxSize, weft.MaxReply)
	}
	return nil
}

// payloadSize returns the size of a rank's message number i.
func (a Alltoall) payloadSize(i int, random *rand.Rand) int {
	if a.StepSize == 0 || a.StepSize > a.MaxSize-a.MinSize {
		return a.MinSize + random.IntN(a.MaxSize-a.MinSize+1)
	}
	steps := (a.MaxSize-a.MinSize)/a.StepSize + 1
	return a.MinSize + i%steps*a.StepSize
}

// orderTargets returns the order of a rank's targets in one round.
func (o Order) orderTargets(rank, ranks int, random *rand.Rand) []int {
	if o == Random {
		return random.Perm(ranks)
	}
	first := 0
	if o == Polite {
		first = rank
	}
	targets := make([]int, ranks)
	for i := range targets {
		targets[i] = (first + i) % ranks
	}
	return targets
}

func checkAlltoallEmpty(ctx context.Context, t *caseRun) error {
	requests, replies := t.registerEchoHandlers()
	return t.runAlltoall(ctx, requests, replies, nil)
}

func checkAlltoallPayloads(ctx context.Context, t *caseRun) error {
	requests, replies := t.registerEchoHandlers()
	return t.runAlltoall(ctx, requests, replies, func(target, round int, payload []byte) (weft.Request, error) {
		return t.team.Peer(target).StartPost(requestID, encodeHeader(round, len(payload)), payload), nil
	})
}

// withPayloadByte applies --payload-byte to a phase.
func withPayloadByte(phase func(context.Context, *caseRun) error) func(context.Context, *caseRun) error {
	return func(ctx context.Context, t *caseRun) error {
		if value := t.config.Alltoall.PayloadByte; value != nil {
			t.pattern = newConstantPattern(*value)
		}
		return phase(ctx, t)
	}
}

func (t *caseRun) registerEchoHandlers() (requests, replies *verifier) {
	requests, replies = t.newVerifier(), t.newVerifier()
	if t.config.Alltoall.Reply {
		t.team.Handle(replyID, replies.handleReply)
		t.team.Handle(requestID, requests.handleAndEcho)
	} else {
		t.team.Handle(requestID, requests.handleRequest)
	}
	return requests, replies
}

// A startFunc starts an active message with a payload. It is nil in the phase without payloads.
type startFunc func(target, round int, payload []byte) (weft.Request, error)

// runAlltoall runs one phase and records its rate.
func (t *caseRun) runAlltoall(ctx context.Context, requests, replies *verifier, startSend startFunc) error {
	counted := requests
	if t.config.Alltoall.Reply {
		counted = replies
	}
	if err := t.team.Barrier(ctx); err != nil {
		return err
	}

	start := time.Now()
	messageCount, byteCount, err := t.sendRounds(ctx, startSend)
	if err != nil {
		return err
	}
	if err := counted.waitForCount(ctx, messageCount); err != nil {
		return err
	}
	if err := t.team.Barrier(ctx); err != nil {
		return err
	}
	seconds := time.Since(start).Seconds()
	t.detail = fmt.Sprintf("%.0f messages/s", float64(messageCount)/seconds)
	if startSend != nil {
		t.detail += fmt.Sprintf(" and %.1f MB/s", float64(byteCount)/1e6/seconds)
	}
	t.detail += " per rank"
	return nil
}

// sendRounds sends this rank's active messages, and returns their count and total payload size.
func (t *caseRun) sendRounds(ctx context.Context, startSend startFunc) (messageCount, byteCount int, err error) {
	settings, rank, ranks := t.config.Alltoall, t.team.Rank(), t.team.Size()
	random := rand.New(rand.NewPCG(t.config.Seed, uint64(rank)+1))
	rounds := (settings.Iters + ranks - 1) / ranks
	total := rounds * ranks

	var started []weft.Request
	bytesSent := make([]int, ranks)
	for round := range rounds {
		for _, target := range settings.Order.orderTargets(rank, ranks, random) {
			if startSend == nil {
				err = t.team.Peer(target).Post(ctx, requestID, encodeHeader(round, 0))
			} else {
				size := settings.payloadSize(messageCount, random)
				if round == rounds-1 && bytesSent[target]+size == 0 {
					size = settings.MaxSize // Every pair of ranks must verify some payload.
				}
				bytesSent[target] += size
				var request weft.Request
				request, err = startSend(target, round, t.makePayload(round, size))
				started = append(started, request)
				byteCount += size
			}
			if err != nil {
				return 0, 0, err
			}
			messageCount++
			if settings.Progress && messageCount*10/total > (messageCount-1)*10/total {
				fmt.Fprintf(t.out, "%4d%%  %d of %d messages\n", messageCount*100/total, messageCount, total)
			}
		}
	}
	return messageCount, byteCount, weft.WaitAll(ctx, started...)
}
