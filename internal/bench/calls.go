package bench

import "errors"

// Calls is the name that selects all of callBenchmarks.
const Calls = "calls"

// callBenchmarks covers the API variants that the grid omits. Compare each with its basic
// counterpart in the grid. They run only when named.
func callBenchmarks() []benchmark {
	word := []Case{{Bytes: wordBytes}}
	concurrent := []Case{
		{Bytes: wordBytes, Goroutines: 1}, {Bytes: wordBytes, Goroutines: 30}, {Bytes: wordBytes, Goroutines: 1000},
	}
	return []benchmark{
		{name: "unaligned", prepare: prepareUnaligned, maxSize: mediumBytes},
		{name: "structs", prepare: prepareStructs, fixedCases: []Case{{Bytes: 3 * wordBytes}}},
		{name: "wildcard", prepare: withReceive(receiveWildcard), fixedCases: word},
		{name: "masked", prepare: withReceive(receiveMasked), fixedCases: word},
		{name: "probe", prepare: withReceive(receiveAfterProbe), maxSize: mediumBytes},
		{name: "try-probe", prepare: withReceive(receiveAfterTryProbe), fixedCases: word},
		{name: "append", prepare: withReceive(receiveAppend), maxSize: mediumBytes},
		{name: "deadline", prepare: withDeadline(preparePingpong), fixedCases: word},
		{name: "fresh-deadline", prepare: withReceive(receiveWithNewDeadline), fixedCases: word},
		{name: "test", prepare: withReceive(receiveByTest), fixedCases: word},
		{name: "wait-any", prepare: withReceive(receiveByWaitAny), fixedCases: word},
		{name: "sync", prepare: prepareSendSync, fixedCases: word},
		{name: "sliding", prepare: prepareSlidingWindow, maxSize: 64 << 10},
		{name: "ring", prepare: prepareRing, maxSize: mediumBytes},
		{name: "funnel", prepare: prepareIncast, maxSize: mediumBytes},
		{name: "all-pairs", prepare: prepareAllPairs, maxSize: 64 << 10},
		{name: "backlog", prepare: prepareUnexpectedBacklog, fixedCases: word},
		{name: "backlog-posted", prepare: preparePostedBacklog, fixedCases: word},
		{name: "backlog-any", prepare: prepareWaitAnyBacklog, fixedCases: word},
		{name: "sub-team", prepare: onSubTeam(preparePingpong), fixedCases: word},
		{name: "dialled", prepare: onClientServerTeam(preparePingpong), maxSize: mediumBytes},
		{name: "dialled-stream", prepare: onClientServerTeam(prepareStream), fixedCases: word},
		{name: "handed-on", prepare: prepareHandoff, fixedCases: word},
		{name: "beside-recv", prepare: withBackground(blockInRecv, preparePingpong), fixedCases: concurrent},
		{name: "beside-await", prepare: withBackground(blockInAwait, prepareAMPingpong), fixedCases: concurrent},
		{name: "busy-target", prepare: withBackground(spinOnRank1, onHeapSegment(fetchMax)), fixedCases: concurrent[:1]},
		{name: "collector", prepare: withBackground(forceCollections, preparePingpong), fixedCases: concurrent[:1]},

		{name: "am-header", prepare: withAMSend(postWithHeader), fixedCases: word},
		{name: "am-start", prepare: withAMSend(startPostAndWait), fixedCases: word},
		{name: "am-try", prepare: withAMSend(tryPostUntilSent), fixedCases: word},
		{name: "am-flush", prepare: withAMSend(postAndFlush), maxSize: mediumBytes},
		{name: "am-reply", prepare: prepareReplies, maxSize: 64 << 10},
		{name: "am-segment", prepare: prepareSegmentAM, maxSize: mediumBytes},

		{name: "start-put", prepare: onArray(nonblockingPuts), fixedCases: word},
		{name: "start-get", prepare: onArray(nonblockingGets), fixedCases: word},
		{name: "implicit-put", prepare: onArray(implicitPuts), maxSize: 64 << 10},
		{name: "implicit-get", prepare: onArray(implicitGets), maxSize: 64 << 10},
		{name: "counter", prepare: onArray(countedPuts), fixedCases: word},
		{name: "put-value", prepare: onArray(putValue), fixedCases: word},
		{name: "get-value", prepare: onArray(getValue), fixedCases: word},
		{name: "fence", prepare: onArray(fencedPuts), fixedCases: word},
		{name: "indexed-put", prepare: onArray(indexedPut), maxSize: mediumBytes},
		{name: "indexed-get", prepare: onArray(indexedGet), maxSize: mediumBytes},
		{name: "block-get", prepare: onArray(blockGet), maxSize: mediumBytes},
		{name: "update-all", prepare: onArray(updateAll), maxSize: mediumBytes},
		{name: "fetch-all", prepare: onArray(fetchAll), maxSize: mediumBytes},
		{name: "compare-swap", prepare: onArray(compareSwap), fixedCases: word},
		{name: "fetch-max", prepare: onArray(fetchMax), fixedCases: word},
		{name: "float-updates", prepare: prepareTypedUpdates(1.0), fixedCases: word},
		{name: "wide-updates", prepare: prepareTypedUpdates(1i), fixedCases: []Case{{Bytes: 2 * wordBytes}}},
		{name: "signal", prepare: prepareSignals, maxSize: mediumBytes},
		{name: "slice-put", prepare: onHeapSegment(blockingPut), maxSize: mediumBytes},
		{name: "slice-get", prepare: onHeapSegment(blockingGet), maxSize: mediumBytes},
		{name: "slice-fetch", prepare: onHeapSegment(fetchMax), fixedCases: word},

		{name: "crowd-send", prepare: prepareConcurrentSends, fixedCases: concurrent},
		{name: "crowd-await", prepare: prepareConcurrentAwaits, fixedCases: concurrent},
		{name: "crowd-fetch", prepare: prepareConcurrentFetches, fixedCases: concurrent},

		{name: "exchange-alltoall", prepare: withPreparedAlltoall(false), maxSize: maxBytes},
		{name: "made-exchange-alltoall", prepare: withPreparedAlltoall(true), maxSize: maxBytes},

		{name: "new-team", prepare: prepareNewTeam, fixedCases: []Case{{}}},
		{name: "new-group", prepare: prepareNewGroup, fixedCases: []Case{{}}},
		{name: "new-array", prepare: prepareNewArray, maxSize: maxBytes},
		{name: "make", prepare: prepareMakeAndFree, maxSize: maxBytes},
		{name: "bind", prepare: prepareBindAndClose, fixedCases: word},
		{name: "new-endpoint", prepare: prepareNewEndpoint, fixedCases: []Case{{}}},
		{name: "stats", prepare: prepareStats, fixedCases: []Case{{}}},
	}
}

// CallNames returns the names of the benchmarks that [Calls] selects.
func CallNames() []string { return listNames(callBenchmarks()) }

type prepareFunc = func(*runner, Case) (workload, error)

// withCleanup appends a step to a workload's cleanup.
func (w workload) withCleanup(step func() error) workload {
	earlier := w.cleanup
	w.cleanup = step
	if earlier != nil {
		w.cleanup = func() error { return errors.Join(earlier(), step()) }
	}
	return w
}

// newPairLoop returns a workload in which rank 0 repeats first and rank 1 repeats second. Either may be nil.
func (r *runner) newPairLoop(opsPerCall int, first, second func() error) workload {
	if me := r.world.Rank(); me < 2 {
		if op := []func() error{first, second}[me]; op != nil {
			return newLoop(opsPerCall, op)
		}
	}
	return newIdleLoop(opsPerCall)
}

// newPingpongLoop returns a workload in which ranks 0 and 1 send alternately. An operation is one message.
func (r *runner) newPingpongLoop(send, receive func() error) workload {
	return r.newPairLoop(2, sequence(send, receive), sequence(receive, send))
}

func sequence(first, second func() error) func() error {
	return func() error {
		if err := first(); err != nil {
			return err
		}
		return second()
	}
}

// forEach returns a function that calls op with 0 to n-1.
func forEach(n int, op func(i int) error) func() error {
	return func() error {
		for i := range n {
			if err := op(i); err != nil {
				return err
			}
		}
		return nil
	}
}

func dropValue[T any](_ T, err error) error { return err }
