// Package engine is weft's protocol, written once for every transport. File names give the topic:
//
//	progress*                     the progress loop, waiting, and the background goroutine
//	conn*                         connections, the ranks of the job, and peer failure detection
//	send*, dispatch               starting a send, the send queues, and the switch on a received frame's kind
//	eager, rendezvous*            the two protocols for payloads; inbound_transfer has the receiver's state
//	flow_control, deadlock        credit, and deadlock avoidance and detection
//	tag_*, am_*, rma_*, device*   tagged messages, active messages, one-sided access, GPU memory
//	request*, team*, shutdown, diagnostics_*
//
// The engine lock guards all but the halves of connections (conn_halves.go). Exported methods take
// it; the others expect it held unless they say otherwise.
// docs/architecture.md has the threading model, and the path of a send and of a receive.
package engine

import (
	"context"
	"log/slog"
	"math/rand/v2"
	"runtime"
	"slices"
	"time"

	"github.com/weft/weft/internal/admission"
	"github.com/weft/weft/internal/backoff"
	"github.com/weft/weft/internal/flowcontrol"
	"github.com/weft/weft/internal/layout"
	"github.com/weft/weft/internal/list"
	"github.com/weft/weft/internal/memory"
	"github.com/weft/weft/internal/observe"
	"github.com/weft/weft/internal/poller"
	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/internal/wire"
)

// Config describes an engine and its job.
type Config struct {
	// Rank is the job rank, and Size that of the world team.
	Rank, Size int
	// Welcome is nil unless this rank joins a job that is running.
	Welcome *admission.Welcome
	// Recruiter is nil if the job cannot admit processes. AddNewcomer is called, with the lock held, before Dial is for a newcomer.
	Recruiter   admission.Recruiter
	AddNewcomer func(admission.Process)
	// Dial makes a link to a rank, which may be this one. It returns transport.ErrDeclined if that rank's AdmitPeer refused.
	Dial func(ctx context.Context, rank int, pending transport.PendingDial) (transport.Link, error)
	// MaySpanHosts is false if all ranks are on this host.
	MaySpanHosts bool
	// ReportFailedRank is called for a rank that has failed, before any operation reports it.
	ReportFailedRank func(rank int)
	// NewCollectiveHook is called, with the lock held, for each new team.
	NewCollectiveHook func(*Team) CollectiveHook
	// Segments is the memory that peers may access.
	Segments *memory.Table
	// Mappings maps the segments of node-local peers.
	Mappings *memory.MappingCache
	// Registrations registers ordinary slices for RDMA. It may be nil.
	Registrations *memory.RegistrationCache
	// BufferLimit bounds the bytes that peers can make this rank hold beyond the initial receive windows.
	BufferLimit int
	// StallTimeout is how long operations may be blocked by unmatched or unhandled messages.
	StallTimeout time.Duration
	// Oversubscribed says that ranks outnumber CPUs, and SharesProcess that the other ranks are goroutines of this process.
	Oversubscribed, SharesProcess bool
	// ForceSingleCopy selects the single-copy protocol even where the ring is faster.
	ForceSingleCopy bool
	// Logger may be nil.
	Logger *slog.Logger
	// TraceCapacity is the number of events to trace.
	TraceCapacity int
	// Scheduler is nil except in a simulation.
	Scheduler Scheduler
}

// Engine is one rank's end of a job. Each of its parts is declared in the file that uses it most.
type Engine struct {
	mu lock
	// trace is nil unless events are being recorded.
	trace *tracer

	links         linkSet
	handlers      handlerState
	requests      requestPool
	waiters       waitQueue
	ticker        ticker
	channelPoller channelPoller
	notifiers     notifierState
	inbound       inboundState
	backoff       backoff.Policy

	conns       connTable
	teams       teamTable
	rma         rmaState
	devices     deviceState
	stalls      stallDetector
	shutdown    shutdownState
	diagnostics diagnostics

	config Config
	clock
	// mayUseWorkers is set if the process has cores for several goroutines that move data.
	mayUseWorkers bool
	// scratch is where the response to an RMA request is built.
	scratch []byte
	// Buffers is shared with the layers above.
	Buffers memory.Pool
	// Overlaps checks the layouts of destinations. It needs no lock.
	Overlaps    layout.OverlapChecker
	freePackers list.FreeList[packer]
}

// clock measures the time since an engine started.
type clock struct{ origin time.Time }

// now is never zero, so that zero can mean "not yet".
func (c clock) now() time.Duration { return time.Since(c.origin) + 1 }

// New starts an engine. It begins to connect to the next rank, but waits for nothing.
func New(config Config) (*Engine, error) {
	var descriptors Poller = config.Scheduler
	probeID := uint64(config.Rank)
	if config.Scheduler != nil {
		config.Oversubscribed = true
	} else {
		system, err := poller.New()
		if err != nil {
			return nil, err
		}
		descriptors, probeID = system, rand.Uint64()
	}

	e := &Engine{config: config, origin: time.Now(), scratch: make([]byte, 0, wire.MaxBody)}
	e.mayUseWorkers = !config.Oversubscribed && runtime.GOMAXPROCS(0) > 1
	e.ticker.poller, e.ticker.clock = descriptors, e.clock
	e.links.init(&e.ticker)
	e.waiters.ticker = &e.ticker
	e.stalls = stallDetector{probeID: probeID, ticker: &e.ticker, awaitedSince: map[Request]time.Duration{}}
	e.requests.bufferedSend.e = e
	e.inbound.unexpectedPool = flowcontrol.NewPool(config.BufferLimit / 2)
	e.inbound.assembly.memory = flowcontrol.NewPool(config.BufferLimit / 2)
	e.rma = rmaState{segments: config.Segments, pausedWriters: map[*conn]struct{}{}, forwardedBindings: map[*memory.Binding]struct{}{}}
	e.conns.init()
	backoffConfig := backoff.Config{
		JobSize: config.Size, Oversubscribed: config.Oversubscribed, SharesProcess: config.SharesProcess,
		AlwaysSleep: config.Scheduler != nil, Now: e.now,
	}
	e.backoff.Init(backoffConfig)
	e.ticker.backoff.Init(backoffConfig)
	e.diagnostics.freedCollectives = map[string]observe.CollectiveCount{}
	if config.TraceCapacity != 0 {
		e.diagnostics.isTracing.Store(true)
		e.trace = &tracer{remainingEvents: config.TraceCapacity, sites: map[observe.Stack]tracedSite{}}
	}
	if config.Logger != nil {
		e.diagnostics.logs.handler = config.Logger.With("rank", config.Rank).Handler()
	}

	e.teams.byID = map[uint32]*Team{}
	e.teams.world = e.addTeam(0)
	members := e.initRanks()
	e.teams.world.SetMembers(slices.Index(members, e.teams.world.Address()), members)

	e.mu.lock()
	e.maintainFailureRing()
	e.mu.unlock()
	e.shutdown.goroutines.Go(e.runBackground)
	return e, nil
}

// World returns the team of all ranks.
func (e *Engine) World() *Team { return e.teams.world }

// Err returns why the engine starts no more operations, or nil.
func (e *Engine) Err() error {
	e.mu.lock()
	defer e.mu.unlock()
	return e.shutdown.getErr()
}

// MaySpin reports whether a waiter can spin without taking a CPU from another rank.
func (e *Engine) MaySpin() bool { return !e.config.Oversubscribed }

// Yield lets another rank have the CPU, or reports false if it is better to sleep. It needs no lock.
func (e *Engine) Yield() bool { return e.backoff.TryYield() }
