package main

import (
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"log"
	"math/rand/v2"

	"golang.org/x/sync/errgroup"

	"github.com/weft/weft"
)

const (
	cancelID weft.HandlerID = iota
	requestID
	replyID
)

// The words of each rank's part of traffic.words.
const (
	// signalWord is the number of the latest round whose put has arrived.
	signalWord = iota
	// fetchWord counts the rounds, each by another rank's Fetch.
	fetchWord
	// Every rank adds to totalWord of rank 0 in even rounds, and to the next in odd ones.
	totalWord
	wordCount = totalWord + 2
)

// traffic is the workload on one team. In each round every rank sends to the rank at a random
// distance, with every kind of operation. All ranks use the same seed, so each knows what to expect.
type traffic struct {
	*weft.Team
	buffers *buffers
	seed    uint64
	random  *rand.Rand
	// data is the target of puts, and words that of atomics.
	data, words *weft.Array[uint64]
	// unmappedKeys has a key for each rank's data that cannot be mapped, so that node-local peers also use messages.
	unmappedKeys []weft.Key

	round    uint64
	to, from int
	// replies and lastPost, which is by sender, belong to the handlers.
	replies uint64
	lastAM  []uint64
}

func newTraffic(ctx context.Context, team *weft.Team, b *buffers, seed uint64) (t *traffic, err error) {
	t = &traffic{Team: team, buffers: b, seed: seed, random: rand.New(rand.NewPCG(seed, 1)),
		lastAM: make([]uint64, team.Size()), unmappedKeys: make([]weft.Key, team.Size())}
	team.Handle(requestID, t.onRequest)
	team.Handle(replyID, t.onReply)
	if t.data, err = weft.NewArray[uint64](ctx, team, maxWords); err != nil {
		return nil, err
	}
	if t.words, err = weft.NewArray[uint64](ctx, team, wordCount); err != nil {
		return nil, err
	}
	segment, err := weft.SegmentOf(t.data.Local())
	if err != nil {
		return nil, err
	}
	context.AfterFunc(ctx, func() { _ = segment.Close() })
	key, err := team.Endpoint().Bind(segment, weft.ReadWrite)
	if err != nil {
		return nil, cmp.Or(ctx.Err(), err)
	}
	return t, weft.Allgather(ctx, team, t.unmappedKeys, []weft.Key{key})
}

// getKey identifies the payload that a rank sends in a round.
func (t *traffic) getKey(round uint64, rank int) uint64 {
	return (t.seed<<24+round)*maxRanks + uint64(rank) + 1
}

// runRound reports whether any rank is finishing.
func (t *traffic) runRound(ctx context.Context, finishing bool) (bool, error) {
	distance := t.random.IntN(t.Size())
	t.round++
	t.to, t.from = (t.Rank()+distance)%t.Size(), (t.Rank()+t.Size()-distance)%t.Size()
	group, groupCtx := errgroup.WithContext(ctx)
	if t.random.IntN(2) == 0 {
		group.SetLimit(1)
	}
	for _, kind := range []func(context.Context, int, int) error{t.runTagged, t.runAM, t.runRMA, t.runCollective} {
		length, variant := pickLength(t.random, maxWords), t.random.IntN(24)
		group.Go(func() error { return kind(groupCtx, length, variant) })
	}
	if err := cmp.Or(group.Wait(), t.Flush(ctx)); err != nil {
		return false, err
	}
	votes := []int{0}
	if finishing {
		votes[0] = 1
	}
	if err := weft.Allreduce(ctx, t.Team, votes, votes, weft.Sum); err != nil || t.Rank() != 0 {
		return votes[0] > 0, err
	}
	total, err := weft.Fetch(ctx, t.words.At(0), totalWord+int(t.round%2), weft.Write, 0)
	if err == nil {
		expectEqual("the count of updates", total, uint64(t.Size()))
	}
	return votes[0] > 0, err
}

func (t *traffic) runTagged(ctx context.Context, length, variant int) error {
	buffers, source, start := &t.buffers.messages, t.Peer(t.from), weft.StartSend[uint64]
	if variant%2 == 0 {
		buffers = &t.buffers.mappable
	}
	if variant%3 == 0 {
		source = t.Any()
	}
	if variant < 6 {
		start = weft.StartSendSync[uint64]
	}
	defer buffers.release()
	dst := buffers.dst.acquire(length)
	send := start(t.Peer(t.to), weft.Tag(t.round), fillPattern(buffers.src.acquire(length), t.getKey(t.round, t.Rank())))
	status, err := weft.Recv(ctx, source, weft.Tag(t.round), dst)
	if err == nil {
		expectEqual("the sender", uint64(status.From), uint64(t.from))
		expectEqual("the length", uint64(status.Len), uint64(length))
		verifyPattern("a message", dst, t.getKey(t.round, t.from))
	} else {
		send.Cancel()
	}
	return cmp.Or(err, weft.WaitAll(ctx, send))
}

func (t *traffic) runAM(ctx context.Context, length, _ int) error {
	header := binary.LittleEndian.AppendUint64(binary.LittleEndian.AppendUint64(nil, t.round), uint64(length))
	payload := patternBytes(t.getKey(t.round, t.Rank()), length)
	err := t.Peer(t.to).Post(ctx, requestID, header, payload[:length], payload[length:])
	clear(payload)
	if err != nil {
		return err
	}
	return t.Await(ctx, func() bool { return t.replies == t.round })
}

// checkAM checks an active message, or a reply that echoes the start of one, and returns its round.
func (t *traffic) checkAM(m *weft.Message, origin, maxBytes int) uint64 {
	round, length := binary.LittleEndian.Uint64(m.Header), int(binary.LittleEndian.Uint64(m.Header[8:]))
	if !bytes.Equal(m.Payload, patternBytes(t.getKey(round, origin), min(length, maxBytes/8))) {
		log.Panicf("wrong data: %d bytes from rank %d in round %d", len(m.Payload), m.From, round)
	}
	return round
}

func (t *traffic) onRequest(m *weft.Message) {
	round := t.checkAM(m, m.From, 8*maxWords)
	if round <= t.lastAM[m.From] {
		log.Panicf("the active message of round %d came after that of round %d", round, t.lastAM[m.From])
	}
	t.lastAM[m.From] = round
	_ = m.Reply(replyID, m.Header, m.Payload[:min(len(m.Payload), weft.MaxReply)]) // its sender may have been killed
}

func (t *traffic) onReply(m *weft.Message) {
	t.replies++
	expectEqual("the round of a reply", t.checkAM(m, t.Rank(), weft.MaxReply), t.replies)
}

func (t *traffic) runRMA(ctx context.Context, length, variant int) error {
	buffers, data, words := &t.buffers.rma, t.data.At(t.to), t.words.At(t.to)
	if variant%2 == 0 {
		data = weft.RemoteAt[uint64](t.Peer(t.to), t.unmappedKeys[t.to], 0)
	}
	defer buffers.release()
	src, dst := fillPattern(buffers.src.acquire(length), t.getKey(t.round, t.Rank())), buffers.dst.acquire(length)
	err := data.PutSignal(ctx, 0, src, weft.Signal{Words: words, Index: signalWord, Op: weft.Write, Operand: t.round})
	buffers.src.release()
	if err != nil {
		return err
	}
	if err := t.Peer(t.to).Fence(ctx); err != nil {
		return err
	}
	if variant%3 == 0 {
		err = data.GetLayout(ctx, dst, weft.Layout{}, weft.Strided(0, weft.Dim{Count: length, Stride: 1}))
	} else {
		err = data.Get(ctx, dst, 0)
	}
	if err != nil {
		return err
	}
	verifyPattern("a get", dst, t.getKey(t.round, t.Rank()))
	previous, err := weft.Fetch(ctx, words, fetchWord, weft.Sum, 1)
	if err != nil {
		return err
	}
	expectEqual("the result of Fetch", previous, t.round-1)
	if err := weft.Update(ctx, t.words.At(0), totalWord+int(t.round%2), weft.Sum, 1); err != nil {
		return err
	}
	_, err = weft.Watch(ctx, t.words.At(t.Rank()), signalWord, func(round uint64) bool { return round == t.round })
	if err == nil {
		verifyPattern("a put", t.data.Local()[:length], t.getKey(t.round, t.from))
	}
	return err
}

func (t *traffic) runCollective(ctx context.Context, length, variant int) (err error) {
	buffers, root, block := &t.buffers.collectives, variant%t.Size(), length/t.Size()
	defer buffers.release()
	length = block * t.Size()
	src, dst := fillPattern(buffers.src.acquire(length), t.getKey(t.round, t.Rank())), buffers.dst.acquire(length)
	var expected func(i int) uint64
	switch variant % 4 {
	case 0:
		dst, err = src, weft.Broadcast(ctx, t.Team, src, root)
		expected = func(i int) uint64 { return getPatternWord(t.getKey(t.round, root), i) }
	case 1:
		err = weft.Alltoall(ctx, t.Team, dst, src)
		expected = func(i int) uint64 { return getPatternWord(t.getKey(t.round, i/block), t.Rank()*block+i%block) }
	case 2:
		err = weft.WaitAll(ctx, weft.StartAllgather(t.Team, dst, src[:block]))
		expected = func(i int) uint64 { return getPatternWord(t.getKey(t.round, i/block), i%block) }
	default:
		err = weft.Allreduce(ctx, t.Team, dst, src, weft.Sum)
		expected = func(i int) (sum uint64) {
			for rank := range t.Size() {
				sum += getPatternWord(t.getKey(t.round, rank), i)
			}
			return sum
		}
	}
	for i := 0; i < len(dst) && err == nil; i++ {
		expectEqual("a word from a collective", dst[i], expected(i))
	}
	return err
}
