package bench

import (
	"runtime"
	"time"

	"github.com/weft/weft"
)

// Scaling is the name that selects all of scalingBenchmarks.
const Scaling = "scaling"

// scalingBenchmarks covers programs with many goroutines or many peers. They run only when named.
func scalingBenchmarks() []benchmark {
	const requestBytes = 64
	word, request := []Case{{Bytes: wordBytes}}, []Case{{Bytes: requestBytes, Goroutines: 1}}
	waiters := []Case{{Bytes: wordBytes, Goroutines: 1}, {Bytes: wordBytes, Goroutines: 500}}
	return []benchmark{
		{name: "service", prepare: prepareService, isService: true, maxSize: mediumBytes,
			defaultSizes: []int{requestBytes, 1 << 10, 64 << 10, mediumBytes}, goroutineCounts: []int{1, 64}},
		{name: "service-cpu-100", prepare: prepareService, isService: true, fixedCases: []Case{{Bytes: requestBytes}}},
		{name: "service-cpu-1000", prepare: prepareService, isService: true, fixedCases: []Case{{Bytes: requestBytes}}},
		{name: "light-client", prepare: prepareLightClient, fixedCases: []Case{{Bytes: wordBytes, Goroutines: 10}}},
		{name: "busy-pingpong", prepare: withBusyProcessors(preparePingpong), fixedCases: word},
		{name: "busy-service", prepare: withBusyProcessors(prepareService), fixedCases: request},
		{name: "waiters-recv", prepare: withWaiters(receiveTag), fixedCases: waiters},
		{name: "waiters-probe", prepare: withWaiters(probeAndReceiveTag), fixedCases: waiters},

		{name: "single-post", prepare: toOnePeer(newPostLoop), fixedCases: word},
		{name: "fanout-post", prepare: toAllPeers(newPostLoop), fixedCases: word},
		{name: "single-update", prepare: toOnePeer(newUpdateLoop), fixedCases: word},
		{name: "fanout-update", prepare: toAllPeers(newUpdateLoop), fixedCases: word},
		{name: "am-alltoall", prepare: prepareAMAlltoall, fixedCases: []Case{{}}, maxSize: inPlaceBytes,
			defaultSizes: []int{64, 1 << 10, inPlaceBytes}},
		{name: "alltoallv-gups", prepare: withExchange(true, newGupsLoop), fixedCases: word},
		{name: "am-gups", prepare: withExchange(false, newGupsLoop), fixedCases: word},
		{name: "alltoallv-bfs", prepare: withExchange(true, newSearchLoop), fixedCases: word},
		{name: "am-bfs", prepare: withExchange(false, newSearchLoop), fixedCases: word},
	}
}

// ScalingNames returns the names of the benchmarks that [Scaling] selects.
func ScalingNames() []string { return listNames(scalingBenchmarks()) }

const roundEndHandler = echoHandler + 1

// withPassiveServer makes the rounds of a client's workload on rank 0 the only ones that are timed.
// During a round, rank 1 blocks on a channel instead of waiting in weft, where it would make progress.
func (r *runner) withPassiveServer(work workload) workload {
	switch r.world.Rank() {
	case 0:
		runClient := work.loop
		work.loop = func(calls int) error {
			if err := runClient(calls); err != nil {
				return err
			}
			return r.partner().Post(r.ctx, roundEndHandler, nil)
		}
	case 1:
		roundEnds := make(chan error, 1)
		r.world.Handle(roundEndHandler, func(*weft.Message) { roundEnds <- nil })
		work.loop = func(int) error { return r.receiveResult(roundEnds) }
		work.getCost = func() time.Duration { return 0 }
		work = work.withCleanup(r.removeHandlers(roundEndHandler))
	}
	return work
}

func (r *runner) receiveResult(results <-chan error) error {
	select {
	case err := <-results:
		return err
	case <-r.ctx.Done():
		return r.ctx.Err()
	}
}

func (r *runner) removeHandlers(ids ...weft.HandlerID) func() error {
	return func() error {
		for _, id := range ids {
			r.world.Handle(id, nil)
		}
		return nil
	}
}

// withBusyProcessors runs a benchmark while a goroutine computes on every P of every rank.
func withBusyProcessors(prepare prepareFunc) prepareFunc {
	return func(r *runner, c Case) (workload, error) {
		stop := r.startBackground(runtime.GOMAXPROCS(0), spin)
		work, err := prepare(r, c)
		// To start a round takes each rank several time slices, which two calls would mistake for their own cost.
		work.minCallsPerMillisecond = 25
		return work.withCleanup(stop), err
	}
}
