// Package algorithm has the collective algorithms that use point-to-point messages. It depends only on Network.
//
// Each file states its costs. There, n is the number of ranks, L is ⌈log2 n⌉, V is the bytes in a vector and
// B those in a block. In a step a rank sends one message and receives one. Bytes are those of the busiest rank.
package algorithm

import (
	"context"
	"fmt"
	"iter"

	"github.com/weft/weft/internal/arith"
	"github.com/weft/weft/internal/memory"
)

// AllRanks is the root of a collective in which every rank gets the result.
const AllRanks = -1

// Network carries messages between the ranks of a team, in order.
type Network interface {
	// StartSend may read src until WaitAll returns.
	StartSend(to int, src []byte)
	// Receive receives the next message from a rank, which must belong to the same call and fill dst.
	Receive(ctx context.Context, from int, dst []byte) error
	// StartReceive is a nonblocking Receive. It may write dst until WaitAll returns.
	StartReceive(from int, dst []byte)
	// WaitAll waits for the started operations, or cancels them if the call has failed with err.
	WaitAll(ctx context.Context, err error) error
}

// State describes a rank's current call. Once Err is set every step is a no-op, so algorithms need no error checks.
type State struct {
	Ctx context.Context
	Err error
	// Tag is the signature of the call, for Network and the workspace to check.
	Tag uint64
	Operator
	Network Network
	Buffers *memory.Pool
	// Memory is nil unless some rank's buffers may be on a device.
	Memory Memory
}

// Operator is a reduction operator: UserFunction if that is set, and otherwise Function.
type Operator struct {
	Function     arith.Function
	UserFunction func(dst, left, right []byte)
	ElementSize  int
}

// Combine applies the operator. left is from the lower ranks, and dst may be either operand.
func (s *State) Combine(dst, left, right []byte) {
	switch {
	case s.Err != nil || len(dst) == 0:
	case s.Memory != nil:
		s.Err = s.Memory.Combine(s.Function, dst, left, right)
	case s.UserFunction != nil:
		s.callUserFunction(dst, left, right)
	default:
		arith.Reduce(s.Function, dst, left, right)
	}
}

// callUserFunction turns a panic into an error, since unwinding would leave the other ranks waiting.
func (s *State) callUserFunction(dst, left, right []byte) {
	defer func() {
		if p := recover(); p != nil {
			s.Err = fmt.Errorf("the operator panicked: %v", p)
		}
	}()
	s.UserFunction(dst, left, right)
}

// Split yields the ranges of up to step bytes that cover size bytes, until Err is set.
// It yields at least one, so that the signature of an empty call is checked too.
func (s *State) Split(size, step int) iter.Seq[Range] {
	return func(yield func(Range) bool) {
		for start := 0; yield(Range{start, min(start+step, size)}) && start+step < size && s.Err == nil; {
			start += step
		}
	}
}

// Comm is a communicator: the ranks that run an algorithm, which are a team or a subgroup of it.
type Comm struct {
	*State
	Rank, Size int
	// TeamRanks maps its ranks to those of the team. It is nil if they are equal.
	TeamRanks []int
}

// TeamRank translates a rank of c to a rank of the team.
func (c *Comm) TeamRank(rank int) int {
	if c.TeamRanks != nil {
		return c.TeamRanks[rank]
	}
	return rank
}

// RankAt returns (c.Rank + distance) mod c.Size, for a distance within ±c.Size.
func (c *Comm) RankAt(distance int) int { return int(uint32(c.Rank+distance+c.Size) % uint32(c.Size)) }

// CombineWithPartner combines this rank's partial result with a partner's, with the lower rank's on the left.
func (c *Comm) CombineWithPartner(dst, local, remote []byte, partner int) {
	if partner < c.Rank {
		local, remote = remote, local
	}
	c.Combine(dst, local, remote)
}

// WaitAll completes the started sends and receives.
func (c *Comm) WaitAll() { c.Err = c.Network.WaitAll(c.Ctx, c.Err) }

func (c *Comm) startSend(to int, src []byte) {
	if c.Err == nil {
		c.Network.StartSend(c.TeamRank(to), src)
	}
}

func (c *Comm) startReceive(from int, dst []byte) {
	if c.Err == nil {
		c.Network.StartReceive(c.TeamRank(from), dst)
	}
}

func (c *Comm) send(to int, src []byte) {
	c.startSend(to, src)
	c.WaitAll()
}

func (c *Comm) receive(from int, dst []byte) {
	if c.Err == nil {
		c.Err = c.Network.Receive(c.Ctx, c.TeamRank(from), dst)
	}
}

func (c *Comm) sendReceive(to int, src []byte, from int, dst []byte) {
	c.startSend(to, src)
	c.receive(from, dst)
	c.WaitAll()
}

// receiveAndCombine combines local with a partner's partial result, for which remote is scratch memory.
func (c *Comm) receiveAndCombine(partner int, dst, local, remote []byte) {
	if c.Memory != nil && c.Err == nil && len(dst) > 0 {
		c.Err = c.Memory.ReceiveAndCombine(c.TeamRank(partner), dst, local, remote, partner < c.Rank)
		return
	}
	c.receive(partner, remote)
	c.CombineWithPartner(dst, local, remote, partner)
}

// exchangeAndCombine is receiveAndCombine that also sends src to the partner.
func (c *Comm) exchangeAndCombine(partner int, src, dst, local, remote []byte) {
	if c.Memory != nil && !memory.Overlap(dst, src) {
		c.startSend(partner, src)
		c.receiveAndCombine(partner, dst, local, remote)
		c.WaitAll()
		return
	}
	c.sendReceive(partner, src, partner, remote)
	c.CombineWithPartner(dst, local, remote, partner)
}

// transfer copies buf from one rank to another. Every rank may call it.
func (c *Comm) transfer(buf []byte, from, to int) {
	if from != to && c.Rank == from {
		c.send(to, buf)
	} else if from != to && c.Rank == to {
		c.receive(from, buf)
	}
}
