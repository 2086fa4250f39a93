package bench

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"runtime"
	"sync"
	"time"

	"github.com/weft/weft"
)

// These wrappers run another benchmark with a different context, team or background load.

func withDeadline(prepare prepareFunc) prepareFunc {
	return func(r *runner, c Case) (workload, error) {
		ctx, cancel := context.WithTimeout(r.ctx, time.Hour)
		work, err := prepare(&runner{ctx: ctx, world: r.world, out: r.out, in: r.in}, c)
		return work.withCleanup(func() error {
			cancel()
			return nil
		}), err
	}
}

func onSubTeam(prepare prepareFunc) prepareFunc {
	return func(r *runner, c Case) (workload, error) {
		team, err := r.world.Split(r.ctx, 0, -r.world.Rank())
		if err != nil {
			return workload{}, err
		}
		work, err := prepare(&runner{ctx: r.ctx, world: team, out: r.out, in: r.in}, c)
		return work.withCleanup(func() error { return team.Close(r.ctx) }), err
	}
}

// onClientServerTeam has rank 1 dial rank 0, between endpoints that are in no job.
func onClientServerTeam(prepare prepareFunc) prepareFunc {
	return func(r *runner, c Case) (workload, error) {
		endpoints, err := r.openEndpoints(1)
		if err != nil {
			return workload{}, err
		}
		if r.partner() == nil {
			return prepare(r, c)
		}
		team, err := r.connectPair(endpoints[0], 0)
		if err != nil {
			return workload{}, errors.Join(err, r.closeEndpoints(endpoints))
		}
		work, err := prepare(&runner{ctx: r.ctx, world: team, out: r.out, in: r.in}, c)
		return work.withCleanup(func() error { return r.closeEndpoints(endpoints) }), err
	}
}

// openEndpoints opens count endpoints on each of ranks 0 and 1, which are in no job and share a secret. It is collective.
func (r *runner) openEndpoints(count int) (endpoints []*weft.Endpoint, err error) {
	if locality, err := r.world.Locality(r.ctx); err != nil || len(locality.Hosts) > 1 {
		return nil, cmp.Or(err, errors.New("this case connects over loopback, so it needs a job on one host"))
	}
	secret := []byte(rand.Text())
	if err := weft.Broadcast(r.ctx, r.world, secret, 0); err != nil || r.partner() == nil {
		return nil, err
	}
	transport := r.partner().Stats().Transport
	if transport == "shm" {
		transport = "auto"
	}
	for range count {
		endpoint, err := weft.Open(weft.WithSecret(secret), weft.WithTransport(transport))
		if err != nil {
			return nil, errors.Join(err, r.closeEndpoints(endpoints))
		}
		endpoints = append(endpoints, endpoint)
	}
	return endpoints, nil
}

func (r *runner) closeEndpoints(endpoints []*weft.Endpoint) (err error) {
	for _, endpoint := range endpoints {
		err = errors.Join(err, endpoint.Close(r.ctx))
	}
	return err
}

// connectPair listens on serverRank, which is 0 or 1, and dials from its partner.
func (r *runner) connectPair(endpoint *weft.Endpoint, serverRank int) (*weft.Team, error) {
	if r.world.Rank() != serverRank {
		address, _, err := weft.RecvAppend[byte](r.ctx, r.partner(), dataTag, nil)
		if err != nil {
			return nil, err
		}
		return endpoint.Dial(r.ctx, string(address))
	}
	listener, err := endpoint.Listen("127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	if err := weft.Send(r.ctx, r.partner(), dataTag, []byte(listener.Addr().String())); err != nil {
		return nil, err
	}
	return listener.Accept(r.ctx)
}

// withBackground runs background on Case.Goroutines goroutines of every rank for the duration of the case.
func withBackground(background func(context.Context, *weft.Team), prepare prepareFunc) prepareFunc {
	return func(r *runner, c Case) (workload, error) {
		stop := r.startBackground(c.Goroutines, background)
		work, err := prepare(r, c)
		return work.withCleanup(stop), err
	}
}

// startBackground runs background on count goroutines. stop cancels their context, and waits for them.
func (r *runner) startBackground(count int, background func(context.Context, *weft.Team)) (stop func() error) {
	ctx, cancel := context.WithCancel(r.ctx)
	var goroutines sync.WaitGroup
	for range count {
		goroutines.Go(func() { background(ctx, r.world) })
	}
	return func() error {
		cancel()
		goroutines.Wait()
		return nil
	}
}

func blockInRecv(ctx context.Context, world *weft.Team) {
	_, _ = weft.Recv[byte](ctx, world.Any(), ackTag, nil) // only ctx ends it
}

func blockInAwait(ctx context.Context, world *weft.Team) {
	_ = world.Await(ctx, func() bool { return false }) // only ctx ends it
}

func spin(ctx context.Context, _ *weft.Team) {
	for ctx.Err() == nil {
		continue
	}
}

// spinOnRank1 keeps the CPU of rank 1 busy.
func spinOnRank1(ctx context.Context, world *weft.Team) {
	if world.Rank() == 1 {
		spin(ctx, world)
	}
}

// forceCollections starts a garbage collection 1 ms after the previous one ends.
func forceCollections(ctx context.Context, _ *weft.Team) {
	for ; ctx.Err() == nil; time.Sleep(time.Millisecond) {
		runtime.GC()
	}
}
