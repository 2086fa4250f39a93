package weft

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/weft/weft/internal/admission"
	"github.com/weft/weft/internal/bootstrap"
	"github.com/weft/weft/internal/collective"
	"github.com/weft/weft/internal/config"
	"github.com/weft/weft/internal/device"
	"github.com/weft/weft/internal/engine"
	"github.com/weft/weft/internal/memory"
	"github.com/weft/weft/internal/observe"
	"github.com/weft/weft/internal/wireup"
)

// An Endpoint is one rank's connections and memory. All its teams share it.
type Endpoint struct {
	config    config.Config
	job       bootstrap.Job
	connector *wireup.Connector
	engine    *engine.Engine
	// monitor is nil unless weft run started the process.
	monitor  *observe.Monitor
	segments memory.Table
	// registrations is nil if the endpoint has no NIC.
	registrations *memory.RegistrationCache
	mappings      *memory.MappingCache
	fallbacks     memory.FallbackLog
	// devices is nil unless an option has added a kind of memory.
	devices       *device.Manager
	bindings      bindingTable
	publishedKeys keyTable
	teams         registry[*Team]
	// workspaceCount counts the shared-memory workspaces of its teams' collectives.
	workspaceCount atomic.Int32
	listeners      registry[*Listener]
	calls          [2]callTable
	// handlerMessages belongs to the running handler.
	handlerMessages messageSlab
}

// Main joins the job, runs body and closes the endpoint. If any of that fails,
// it prints the error and exits with status 1, without waiting for the other
// ranks. Otherwise it returns, once every live rank has closed. It never cancels ctx.
func Main(body func(ctx context.Context, world *Team) error, opts ...Option) {
	ctx := context.Background()
	world, err := Join(ctx, opts...)
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	err = body(ctx, world)
	if err == nil {
		err = world.endpoint.Close(ctx)
	}
	if err != nil {
		fmt.Fprintf(os.Stderr, "rank %d: %v\n", world.Rank(), err)
		world.endpoint.monitor.Flush()
		os.Exit(1)
	}
}

// Join waits for all ranks of the job, and returns the world team, which has them all. A program started without a
// launcher is a job of one rank; one that was launched can join once. The caller must close the team's [Endpoint].
//
// A process that joins a running job waits for [Team.Replace] or [Team.Grow] there, and its world is the team that they make.
func Join(ctx context.Context, opts ...Option) (*Team, error) {
	c, err := loadConfig(opts)
	if err := cmp.Or(err, engine.CheckMayWait()); err != nil {
		return nil, wrapError("Join", err)
	}
	world, err := joinJob(ctx, c)
	return world, wrapError("Join", err)
}

func joinJob(ctx context.Context, c config.Config) (world *Team, err error) {
	var monitorSocket observe.MonitorSocket
	e := &Endpoint{config: c, job: c.Job}
	if e.job == nil {
		e.job, err = bootstrap.DiscoverElastic(ctx, c.ConnectPMIx)
		if err != nil {
			return nil, err
		}
		monitorSocket = observe.ClaimMonitorSocket()
	}
	c.Job = e.job
	e.connector, err = wireup.New(c)
	if err != nil {
		return nil, errors.Join(err, e.job.Close())
	}
	if err := e.connector.Join(ctx); err != nil {
		return nil, errors.Join(err, e.connector.Close(), e.job.Close())
	}
	c.TraceCapacity = monitorSocket.TraceCapacity
	if err := e.startEngine(c); err != nil {
		return nil, err
	}
	if monitorSocket.Socket != nil {
		e.monitor = observe.NewMonitor(monitorSocket, e.engine)
	}
	return e.newTeam(e.engine.World()), nil
}

// startEngine closes the connector and the job if it fails.
func (e *Endpoint) startEngine(c config.Config) (err error) {
	e.bindings = bindingTable{byKey: map[uint64]boundSegment{}}
	e.publishedKeys = keyTable{byRank: map[int][]Key{}, known: map[Key]bool{}}
	e.mappings = memory.NewMappingCache(e.fetchSegmentFile, &e.fallbacks)
	if nics := e.findRegistrar(); nics != nil {
		e.registrations = memory.NewRegistrationCache(nics, &e.fallbacks)
	}
	var welcome *admission.Welcome
	elasticJob, isElastic := e.job.(bootstrap.ElasticJob)
	if isElastic {
		welcome = elasticJob.GetWelcome()
	}
	e.engine, err = engine.New(engine.Config{
		Welcome:           welcome,
		Recruiter:         elasticJob,
		AddNewcomer:       e.connector.AddNewcomer,
		Rank:              e.job.Rank(),
		Size:              e.job.Size(),
		Dial:              e.connector.Dial,
		MaySpanHosts:      e.job.MaySpanHosts(),
		ReportFailedRank:  e.job.ReportFailedRank,
		NewCollectiveHook: collective.NewHook,
		Segments:          &e.segments,
		Mappings:          e.mappings,
		Registrations:     e.registrations,
		BufferLimit:       c.BufferLimit,
		StallTimeout:      c.StallTimeout,
		Oversubscribed:    e.job.Oversubscribed(),
		SharesProcess:     c.SharesProcess,
		ForceSingleCopy:   c.ForceSingleCopy,
		Logger:            c.Logger,
		TraceCapacity:     c.TraceCapacity,
	})
	if err != nil {
		return errors.Join(err, e.connector.Close(), e.job.Close())
	}
	e.fallbacks.Warn = func(message string, args ...any) { e.engine.Log(slog.LevelWarn, message, args...) }
	if c.Devices != nil {
		e.devices = device.NewManager(c.Devices, &e.segments, e.fetchSegmentFile, &e.fallbacks, e.engine.ResumeDeviceOps)
		e.devices.Registrar = e.findRegistrar()
	}
	e.connector.Serve(e.engine, &e.segments)
	return nil
}

// Close leaves the job. This rank's pending operations fail with [ErrClosed], and no more can start. Its completed sends
// still arrive and its active messages are handled, unless the target closes without a receive or a handler for them.
//
// Close first closes its listeners and the teams from [Endpoint.Dial] and [Listener.Accept]. It continues to run
// handlers, which may reply, and to serve one-sided access until every live rank has called it. It then closes its
// teams and arrays, and revokes its keys. If ctx ends first, it does so at once, and the other ranks see this one
// as failed. Slices from [Make] and [Array.Local] keep their values. A second Close returns [ErrClosed].
func (e *Endpoint) Close(ctx context.Context) error {
	stopped, closeErr := e.engine.Close(ctx, func() {
		e.closeListeners()
		for _, t := range e.teams.list() {
			t.collectives.Close()
		}
	})
	if !stopped {
		return wrapError("Close", closeErr)
	}
	// An engine that a panic has stopped does not call back.
	e.closeListeners()
	// This comes first, since an owner copies an array that a peer still maps.
	err := e.mappings.Close()
	for _, t := range e.teams.list() {
		err = errors.Join(err, t.free(false))
	}
	e.registrations.Close()
	err = errors.Join(err, e.unbindAll(), e.devices.Close(ctx), e.connector.Close(), e.monitor.Close(), e.job.Close())
	return wrapError("Close", cmp.Or(closeErr, err))
}

// NewEndpoint is a collective that gives each member an additional endpoint, and returns the team of
// those endpoints, in the same order. It has its own connections, lock, receive-buffer limit and keys,
// and must be closed separately. It starts with the settings of the team's endpoint, which opts change.
func (t *Team) NewEndpoint(ctx context.Context, opts ...Option) (*Team, error) {
	c := t.endpoint.config
	job := &teamJob{team: t, secret: t.endpoint.connector.Secret(), maySpanHosts: t.endpoint.job.MaySpanHosts()}
	if peerIndex := t.core.ExternalPeerIndex(); peerIndex >= 0 {
		job.secret, job.maySpanHosts = t.endpoint.connector.GetJobSecret(peerIndex)
	}
	c.Job = job
	c, err := applyOptions(c, opts)
	var world *Team
	if err == nil {
		world, err = joinJob(ctx, c)
	}
	if err != nil && job.addresses == nil {
		return nil, t.rejectCollective("NewEndpoint", err)
	}
	return world, wrapError("NewEndpoint", err)
}

// teamJob is a bootstrap.Job whose ranks exchange their addresses through a team.
type teamJob struct {
	team         *Team
	secret       []byte
	maySpanHosts bool
	addresses    []addressRecord
}

type addressRecord struct {
	bytes [bootstrap.MaxAddressSize]byte
	size  int
}

func (j *teamJob) Rank() int            { return j.team.Rank() }
func (j *teamJob) Size() int            { return j.team.Size() }
func (j *teamJob) LocalRank() int       { return j.team.endpoint.job.LocalRank() }
func (j *teamJob) LocalSize() int       { return j.team.endpoint.job.LocalSize() }
func (j *teamJob) Oversubscribed() bool { return j.team.endpoint.job.Oversubscribed() }
func (j *teamJob) Close() error         { return nil }

func (j *teamJob) MaySpanHosts() bool { return j.maySpanHosts && j.Size() > 1 }

func (j *teamJob) ReportFailedRank(rank int) {
	if j.team.core.ExternalPeerIndex() < 0 {
		j.team.endpoint.job.ReportFailedRank(j.team.core.Member(rank).JobRank())
	}
}

func (j *teamJob) Exchange(ctx context.Context, local []byte) ([]byte, error) {
	record := make([]addressRecord, 1)
	record[0].size = copy(record[0].bytes[:], local)
	j.addresses = make([]addressRecord, j.Size())
	return slices.Clone(j.secret), runSetupAllgather(ctx, j.team, collective.NewEndpoint, j.addresses, record...)
}

func (j *teamJob) LookupAddress(_ context.Context, rank int) ([]byte, error) {
	return j.addresses[rank].bytes[:j.addresses[rank].size], nil
}

// registry is a set of open resources that must be freed with their owner. Its zero value is empty.
type registry[T comparable] struct{ items sync.Map }

func (r *registry[T]) add(item T)    { r.items.Store(item, nil) }
func (r *registry[T]) remove(item T) { r.items.Delete(item) }

func (r *registry[T]) list() (items []T) {
	for item := range r.items.Range {
		items = append(items, item.(T))
	}
	return items
}
