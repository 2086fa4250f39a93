// Package exchange implements persistent neighbor exchanges, which are described once and then run in steps.
//
// Each rank has a segment with an inbox for each neighbor (inbox.go). A sender packs its parts to their offsets there, through
// a mapping or by a put, and then sets a flag. The receiver unpacks them when it waits. So a step needs no matching, no
// rendezvous and no credit, and a sender never waits for a receiver.
//
// An inbox has two slots, for even and odd steps. In every step each of two neighbors sends to the other, an empty part if it
// has none. So a rank that has finished step k knows that its neighbors have finished step k-1, whose slot it writes next.
//
//	part, overlap       checking the arguments
//	setup               pairing them with the neighbors'
//	exchange, failure   the life cycle, and what neighbors learn of its end
//	send, receive, copy one step
//	pipeline            long scattered parts, which Start packs and unpacks in one pass
//	single_copy         long parts that the receiver reads from the sender's registered memory
//	shared_cache        whether that is faster than two copies
package exchange

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weft/weft/internal/engine"
	"github.com/weft/weft/internal/memory"
)

// Segment is memory that is bound to the endpoint for reading and writing.
type Segment struct {
	*memory.Segment
	Key memory.Key
	// Release unbinds the segment and detaches it. A neighbor that maps it can still read the last step's slot.
	Release func() error
}

// Resources is what an exchange needs of its endpoint.
type Resources struct {
	Segments   *memory.Table
	Mappings   *memory.MappingCache
	NewSegment func(size int) (Segment, error)
}

type phase uint8

const (
	idle phase = iota
	started
	waiting
)

// Exchange is one rank's end of an exchange.
type Exchange struct {
	team      *engine.Team
	resources Resources
	parts     []part
	neighbors []*neighbor
	// localSends has the parts that the rank sends to itself.
	localSends []*part
	// segment has the table of parts and the inboxes, and staging the packed parts of the neighbors that are not mapped.
	segment, staging Segment
	// getCache is findCache, which reads files, called at most once.
	getCache func() int

	// mu guards the fields below. In the phase waiting, the rest belongs to the goroutine in Wait.
	mu    sync.Mutex
	phase phase
	// step counts from 1.
	step uint64
	// selector is used if timesSteps is set.
	selector   copySelector
	timesSteps bool
	// activeSends counts the calls of Ready that are sending, which they do without mu.
	activeSends sync.WaitGroup
	// err is why the exchange has ended. hasEnded is set with it, and is read without mu.
	err, releaseErr error
	hasEnded        atomic.Bool
}

var errClosed = fmt.Errorf("the exchange is %w", engine.ErrClosed)

func newInvalidError(format string, args ...any) error {
	return fmt.Errorf("%w: %s", engine.ErrInvalid, fmt.Sprintf(format, args...))
}

// Ready sends the part with an index ahead of Start.
func (x *Exchange) Ready(index int) {
	if p := x.claimPart(index); p != nil {
		x.sendPart(p)
		x.activeSends.Done()
	}
}

// claimPart marks a part as sent in this step, and returns it if the caller must send it.
func (x *Exchange) claimPart(index int) *part {
	x.mu.Lock()
	defer x.mu.Unlock()
	switch {
	case x.err != nil:
	case x.phase != idle:
		x.end(newInvalidError("Ready(%d) was called after Start, which has sent every part", index))
	case uint(index) >= uint(len(x.parts)) || !x.parts[index].IsSend:
		x.end(newInvalidError("Ready(%d) does not name a send among the %d parts", index, len(x.parts)))
	case x.parts[index].sentStep == x.step:
		x.end(newInvalidError("Ready(%d) was called twice in one step", index))
	default:
		p := &x.parts[index]
		p.sentStep = x.step
		if p.neighbor != nil {
			x.activeSends.Add(1)
			return p
		}
	}
	return nil
}

// Start sends the parts that Ready has not.
func (x *Exchange) Start() {
	x.mu.Lock()
	defer x.mu.Unlock()
	if x.phase != idle {
		x.end(newInvalidError("Start was called twice with no Wait between"))
	}
	if x.err != nil {
		return
	}
	x.activeSends.Wait()
	x.phase = started
	x.sendRemaining()
}

// Wait completes the step. Any error ends the exchange.
func (x *Exchange) Wait(ctx context.Context) error {
	if err := x.beginWait(); err != nil {
		return err
	}
	err := x.completeStep(ctx)
	x.mu.Lock()
	defer x.mu.Unlock()
	x.phase = idle
	switch {
	case x.err != nil:
		x.release() // end has left that to this goroutine.
	case err != nil:
		x.end(err)
	default:
		if x.timesSteps {
			x.selector.recordStepEnd(x.step, time.Now)
		}
		x.step++
	}
	return x.err
}

func (x *Exchange) beginWait() error {
	x.mu.Lock()
	defer x.mu.Unlock()
	if x.phase != started {
		x.end(newInvalidError("Wait was called with no Start before it"))
	}
	if x.err == nil {
		x.phase = waiting
	}
	return x.err
}

// Close ends the exchange, and waits for no other rank.
func (x *Exchange) Close() error {
	x.mu.Lock()
	defer x.mu.Unlock()
	x.end(errClosed)
	err := x.releaseErr
	x.releaseErr = nil
	return err
}

// end makes cause the result of every later Wait, unless the exchange has ended already. The caller holds x.mu.
func (x *Exchange) end(cause error) {
	if x.err != nil {
		return
	}
	x.err = cause
	x.hasEnded.Store(true)
	x.activeSends.Wait()
	for _, n := range x.neighbors {
		for _, p := range n.sends {
			p.request.Cancel()
		}
	}
	if x.phase == waiting {
		x.team.Engine().Notify()
	} else {
		x.release()
	}
}

// release withdraws the offers, notifies the neighbors and frees the memory. The caller holds x.mu.
func (x *Exchange) release() {
	ignored := x.team.Engine().NewCounter()
	for _, n := range x.neighbors {
		for _, p := range n.sends {
			ignored.Track(p.request)
			p.withdrawOffer()
		}
		if n.isConnected {
			ignored.Track(x.announceEnd(n))
		}
		x.releaseErr = errors.Join(x.releaseErr, x.resources.Mappings.Drop(n.member.JobRank(), n.key.ID))
		for _, mapping := range n.sourceMappings {
			x.releaseErr = errors.Join(x.releaseErr, mapping.Close())
		}
	}
	for _, s := range []Segment{x.segment, x.staging} {
		if s.Segment != nil {
			x.releaseErr = errors.Join(x.releaseErr, s.Release())
		}
	}
	x.parts, x.neighbors, x.localSends, x.segment, x.staging = nil, nil, nil, Segment{}, Segment{}
}
