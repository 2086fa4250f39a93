package weft_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/weft/weft"
	"github.com/weft/weft/internal/config"
	"github.com/weft/weft/internal/memory"
	"github.com/weft/weft/wefttest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// rank is the argument of a test body. A failed assertion ends the rank.
type rank struct {
	*weft.Team
	ctx context.Context
	// next and previous are its neighbors in the ring of ranks.
	next, previous *weft.Peer
}

type failure struct{ error }

// providerName and providerOptions are set in the builds that test only the transport rdma or ofi.
var (
	providerName    string
	providerOptions []weft.Option
)

func listTransports() []string {
	if providerName != "" {
		return []string{providerName}
	}
	if memory.CanShare() != nil {
		return []string{"tcp"}
	}
	return []string{"shm", "tcp"}
}

// runOnTransports runs body on every transport, with each number of ranks.
func runOnTransports(t *testing.T, teamSizes []int, body func(r rank), opts ...weft.Option) {
	for _, transport := range listTransports() {
		for _, n := range teamSizes {
			t.Run(fmt.Sprintf("%s/%d", transport, n), func(t *testing.T) {
				runRanks(t, n, body, append(opts, weft.WithTransport(transport))...)
			})
		}
	}
}

// runOnPair runs the two sides of a test on ranks 0 and 1. Each one's next is the other.
func runOnPair(t *testing.T, first, second func(r rank), opts ...weft.Option) {
	runOnTransports(t, []int{2}, func(r rank) { []func(rank){first, second}[r.Rank()](r) }, opts...)
}

func runRanks(t testing.TB, n int, body func(r rank), opts ...weft.Option) {
	wefttest.Run(t, n, func(ctx context.Context, world *weft.Team) error {
		ctx, cancel := context.WithTimeout(ctx, time.Minute)
		defer cancel()
		return catchFailure(func() { body(rank{ctx: ctx}.on(world)) })
	}, append(opts, providerOptions...)...)
}

// on returns r as a member of team.
func (r rank) on(team *weft.Team) rank {
	n := team.Size()
	return rank{team, r.ctx, team.Peer((team.Rank() + 1) % n), team.Peer((team.Rank() + n - 1) % n)}
}

// catchFailure runs body, and returns the failed assertion that ended it, or nil.
func catchFailure(body func()) (err error) {
	defer func() {
		if p := recover(); p != nil {
			f, isFailure := p.(failure)
			if !isFailure {
				panic(p)
			}
			err = f.error
		}
	}()
	body()
	return nil
}

func require(condition bool, format string, args ...any) {
	if !condition {
		panic(failure{fmt.Errorf("%s: "+format, append([]any{findCaller()}, args...)...)})
	}
}

func requireNoError(err error) { require(err == nil, "%v", err) }

func requireValue[T any](v T, err error) T {
	requireNoError(err)
	return v
}

func dropValue[T any](_ T, err error) error { return err }

// requireError asserts that err wraps expected, unless that is nil, and contains each of the words.
func requireError(err, expected error, words ...string) {
	require(err != nil && (expected == nil || errors.Is(err, expected)), "got error %v, expected %v", err, expected)
	for _, word := range words {
		require(strings.Contains(err.Error(), word), "the error %q does not mention %q", err, word)
	}
}

func requirePeerError(err error, failedRank int) {
	peer, isPeer := err.(*weft.PeerError) //nolint:errorlint // it is documented to come unwrapped
	require(isPeer && peer.Rank == failedRank, "got error %v, expected a *PeerError for rank %d", err, failedRank)
}

func randomBytes(seed, size int) []byte {
	b := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{byte(seed), byte(seed >> 8), byte(seed >> 16)}).Read(b)
	return b
}

// messageSizes are on both sides of each protocol threshold.
var messageSizes = []int{0, 1, 8, 33, 257, 8 << 10, 8<<10 + 1, 16<<10 + 1, 64 << 10, 64<<10 + 1, 1<<20 + 3}

const signalTag = 1 << 40

func (r rank) sendSignal(to *weft.Peer) { requireNoError(weft.Send[byte](r.ctx, to, signalTag, nil)) }
func (r rank) waitForSignal(from *weft.Peer) {
	requireValue(weft.Recv[byte](r.ctx, from, signalTag, nil))
}
func (r rank) barrier() { requireNoError(r.Barrier(r.ctx)) }

// warmUp makes enough calls that short collectives use the shared-memory workspace, if there is one.
func (r rank) warmUp() {
	for range countWarmUpCalls(r.Size()) {
		r.barrier()
	}
}

func countWarmUpCalls(ranks int) int {
	if ranks == 2 {
		return 258
	}
	return 10
}

// cancelAfter returns a context that is canceled after d.
func (r rank) cancelAfter(d time.Duration) context.Context {
	ctx, cancel := context.WithCancel(r.ctx)
	time.AfterFunc(d, cancel)
	return ctx
}

// crash drops the rank's connections, as the end of its process would.
func (r rank) crash() {
	ctx, cancel := context.WithCancel(r.ctx)
	cancel()
	requireError(r.Endpoint().Close(ctx), context.Canceled)
}

// findCaller returns the line of the test that made an assertion.
func findCaller() string {
	for depth := 1; ; depth++ {
		if _, file, line, _ := runtime.Caller(depth); filepath.Base(file) != "helpers_test.go" {
			return fmt.Sprintf("%s:%d", filepath.Base(file), line)
		}
	}
}

// withMixedTransports restricts the odd ranks to TCP, and lets the even ones share memory.
func withMixedTransports() weft.Option {
	return func(c *config.Config) { c.Transport = []string{"auto", "tcp"}[c.Job.Rank()%2] }
}

// forceSingleCopy is an option that makes long messages between slices from Make always use the single-copy protocol.
func forceSingleCopy(c *config.Config) { c.ForceSingleCopy = true }
