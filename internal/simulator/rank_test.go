//go:build !race

package simulator

import (
	"context"
	"errors"
	"maps"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/weft/weft/internal/admission"
	"github.com/weft/weft/internal/collective"
	"github.com/weft/weft/internal/engine"
	"github.com/weft/weft/internal/memory"
)

// rank is one engine, and the state of the program that uses it.
type rank struct {
	w           *world
	index       int
	slowdown    float64
	bufferLimit int
	// engine is nil until a newcomer is admitted, and team once the rank has left it.
	engine     *engine.Engine
	team       *engine.Team
	links      map[int]*simulatedLink
	operations []*operation
	// newcomerAddresses holds the newcomers that it can dial.
	newcomerAddresses map[int]bool
	// canceled is set once it has canceled anything.
	killed, isClosing, closed, canceled bool

	taggedState
	amState
	rmaState
}

// operation is a started operation. onComplete checks its outcome, and releases its buffers.
type operation struct {
	name        string
	request     engine.Request
	onComplete  func(result engine.Result, err error)
	receiveSize int
	// A receive is optional: no message has to match it.
	optional, canceled bool
	waiter             *task
}

// randomBytes is the source of every payload.
var randomBytes = func() []byte {
	b := make([]byte, 128<<10)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b)
	return b
}()

func getPayload(id, size int) []byte { return randomBytes[id*61%(len(randomBytes)-size):][:size] }

func (w *world) newRank() *rank {
	r := &rank{w: w, index: len(w.ranks), slowdown: pick(w, 1.0, 1, 20), links: map[int]*simulatedLink{}}
	r.newcomerAddresses = map[int]bool{}
	r.bufferLimit = pick(w, smallBufferLimit, 4<<20)
	w.ranks = append(w.ranks, r)
	return r
}

func (r *rank) startEngine(size int, welcome *admission.Welcome) {
	w, segments := r.w, new(memory.Table)
	var err error
	r.engine, err = engine.New(engine.Config{
		Rank: r.index, Size: size, Dial: r.dial, Segments: segments, BufferLimit: r.bufferLimit, StallTimeout: time.Hour,
		Scheduler:         &scheduler{rank: r},
		MaySpanHosts:      w.firewall != nil,
		Welcome:           welcome,
		Recruiter:         r,
		AddNewcomer:       func(process admission.Process) { r.newcomerAddresses[process.JobRank] = true },
		NewCollectiveHook: collective.NewHook,
		ReportFailedRank: func(failedRank int) {
			// A rank that has lost all its links before the last frame cannot tell that the others have closed.
			hasClosedFirst := r.isClosing && w.ranks[failedRank].closed && slices.ContainsFunc(w.ranks, func(r *rank) bool { return r.killed })
			w.check(r.killed || w.ranks[failedRank].killed || hasClosedFirst, "rank %d reports the live rank %d as failed", r.index, failedRank)
		},
	})
	if err != nil {
		w.t.Fatal(err)
	}
	r.team = r.engine.World()
	r.setUpAMs(size)
	r.setUpRMA(size, segments)
}

func (w *world) getLiveRanks() []*rank {
	return slices.DeleteFunc(slices.Clone(w.ranks), func(r *rank) bool { return r.killed || r.engine == nil })
}

func (r *rank) pickPeer() *rank { return pick(r.w, r.w.ranks...) }

func (r *rank) addOperation(o *operation) *operation {
	r.w.logEvent("rank %d starts %s", r.index, o.name)
	r.operations = append(r.operations, o)
	return o
}

func (r *rank) completeOperation(o *operation, result engine.Result, err error) {
	r.w.logEvent("rank %d ends %s: %v", r.index, o.name, err)
	r.operations = slices.DeleteFunc(r.operations, func(other *operation) bool { return other == o })
	if !r.killed {
		r.w.check(r.isExpectedError(err, o.canceled), "rank %d: %s failed unexpectedly: %v", r.index, o.name, err)
		o.onComplete(result, err)
	}
}

// isExpectedError reports whether err is nil, or describes a cancellation or failure that the simulation caused.
func (r *rank) isExpectedError(err error, canceled bool) bool {
	peer, isPeerError := errors.AsType[*engine.PeerError](err)
	switch {
	case err == nil || r.killed:
		return true
	case errors.Is(err, context.Canceled):
		return canceled
	case errors.Is(err, engine.ErrAborted):
		return isPeerError && r.w.ranks[peer.Rank].canceled
	}
	return isPeerError && r.w.ranks[peer.Rank].killed
}

func (r *rank) testOperation(o *operation) {
	if o.waiter == nil {
		result, completed, err := o.request.Test()
		if completed {
			r.completeOperation(o, result, err)
		}
	}
}

func (r *rank) waitOperation(o *operation) {
	if o.waiter == nil {
		o.waiter = r.w.spawn(r, "Wait for "+o.name, func(ctx context.Context) {
			result, err := o.request.Wait(ctx)
			r.completeOperation(o, result, err)
		})
	}
}

func (r *rank) cancelOperation(o *operation) {
	r.w.logEvent("rank %d cancels %s", r.index, o.name)
	o.canceled, r.canceled = true, true
	r.canceledBytes += o.receiveSize
	if o.waiter != nil && r.w.isOneIn(2) {
		o.waiter.cancel()
	} else {
		o.request.Cancel()
	}
}

func (r *rank) kill() {
	r.w.logEvent("rank %d is killed", r.index)
	r.killed = true
	if r.engine == nil {
		return
	}
	for _, fd := range slices.Sorted(maps.Keys(r.links)) {
		r.links[fd].disconnect()
	}
	r.w.spawn(r, "Close, after being killed", func(ctx context.Context) {
		ended, cancel := context.WithCancel(ctx)
		cancel()
		_, _ = r.engine.Close(ended, func() {})
	})
}

// checkMemory checks that buffered data stays within the buffer limit and the receive windows.
func (r *rank) checkMemory() {
	const creditedChannelCount = 5
	limit := r.bufferLimit + r.canceledBytes
	for _, l := range r.links {
		limit += creditedChannelCount * l.capabilities.InitialWindow
	}
	held := r.engine.Counters().Held
	r.w.check(held >= 0 && held <= limit, "rank %d holds %d bytes, expected at most %d", r.index, held, limit)
}
