//go:build softroce

package rdma

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime/debug"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/weft/weft"
	"github.com/weft/weft/wefttest"
)

// jobTimeout is far more than any job needs: one that reaches it has hung.
const jobTimeout = time.Minute

// testRank is the argument of a rank's body.
type testRank struct {
	*weft.Team
	ctx context.Context
	// peer is rank 1, or rank 0 for that rank.
	peer *weft.Peer
}

// require fails the rank unless condition holds.
func require(condition bool, format string, args ...any) {
	if !condition {
		panic(fmt.Sprintf(format, args...))
	}
}

func requireNoError(errs ...error) {
	err := errors.Join(errs...)
	require(err == nil, "%v", err)
}

func requireValue[T any](v T, err error) T {
	requireNoError(err)
	return v
}

func (s testRank) sendWord(word uint64) { requireNoError(weft.Send(s.ctx, s.peer, 99, []uint64{word})) }

func (s testRank) receiveWord() uint64 {
	word := []uint64{0}
	requireValue(weft.Recv(s.ctx, s.peer, 99, word))
	return word[0]
}

func (s testRank) sendKey(key weft.Key) {
	requireNoError(weft.Send(s.ctx, s.peer, 98, []weft.Key{key}))
}

func (s testRank) receiveKey() weft.Key {
	key := make([]weft.Key, 1)
	requireValue(weft.Recv(s.ctx, s.peer, 98, key))
	return key[0]
}

// fillPattern fills b with a pattern that depends on seed, and whose period is no power of two.
func fillPattern(b []byte, seed byte) []byte {
	for i := range min(len(b), 251) {
		b[i] = byte(i) ^ seed
	}
	for done := 251; done < len(b); done *= 2 {
		copy(b[done:], b[:done])
	}
	return b
}

func hasPattern(b []byte, seed byte) bool {
	return bytes.Equal(b, fillPattern(make([]byte, len(b)), seed))
}

func combineBodies(bodies []func(testRank)) func(context.Context, *weft.Team) error {
	return func(ctx context.Context, world *weft.Team) (err error) {
		ctx, cancel := context.WithTimeout(ctx, jobTimeout)
		defer cancel()
		defer func() {
			if p := recover(); p != nil {
				err = fmt.Errorf("%v\n%s", p, debug.Stack())
			}
		}()
		other := 1
		if world.Rank() == 1 {
			other = 0
		}
		bodies[world.Rank()](testRank{world, ctx, world.Peer(other)})
		return nil
	}
}

// runInProcess runs a rank for each body, over RDMA.
func runInProcess(tb testing.TB, bodies ...func(testRank)) {
	wefttest.Run(tb, len(bodies), combineBodies(bodies), Transport(), weft.WithTransport(transportName))
}

// compiledLibraries caches the result of compiling each pattern of C files.
var compiledLibraries sync.Map

// installLibrary returns a new copy of a library, which so has its own global variables.
func installLibrary(tb testing.TB, pattern string) string {
	library := filepath.Join(tb.TempDir(), "library.so")
	if compiled, ok := compiledLibraries.Load(pattern); ok {
		requireNoError(os.WriteFile(library, compiled.([]byte), 0o600)) //nolint:forcetypeassert // it is stored below
		return library
	}
	args := append([]string{"-O2", "-shared", "-fPIC", "-Wl,-Bsymbolic", "-o", library}, requireValue(filepath.Glob(pattern))...)
	if output, err := exec.CommandContext(tb.Context(), "gcc", args...).CombinedOutput(); err != nil {
		tb.Fatalf("%v\n%s", err, output)
	}
	compiledLibraries.Store(pattern, requireValue(os.ReadFile(library)))
	return library
}

func isRank() bool { return os.Getenv("WEFT_RANK") != "" }

// processJob is a job whose ranks start without a launcher, which would end the job at the first failure.
type processJob struct {
	transport, coordinator string
	options                []weft.Option
	user                   *syscall.Credential
	bodies                 []func(testRank)
}

// start starts a rank, and returns a function that waits for it. In that rank, it runs the body and exits.
func (p processJob) start(t *testing.T, rank int) (wait func() (string, error)) {
	if isRank() {
		weft.Main(combineBodies(p.bodies), append(p.options, Transport(), weft.WithTransport(p.transport))...)
		os.Exit(0)
	}
	pattern := "^" + strings.ReplaceAll(regexp.QuoteMeta(t.Name()), "/", "$/^") + "$"
	cmd := exec.CommandContext(t.Context(), os.Args[0], "-test.timeout=2m", "-test.run="+pattern)
	cmd.Env = append(os.Environ(), fmt.Sprint("WEFT_RANK=", rank), fmt.Sprint("WEFT_SIZE=", len(p.bodies)),
		"WEFT_SECRET=the secret of "+t.Name(),
		fmt.Sprint("WEFT_COORDINATOR=", p.coordinator, ":", 2000+crc32.ChecksumIEEE([]byte(t.Name()))%20000))
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: p.user}
	var output bytes.Buffer
	cmd.Stdout, cmd.Stderr = &output, &output
	if err := cmd.Start(); err != nil {
		t.Fatal(err)
	}
	return func() (string, error) {
		err := cmd.Wait()
		return strings.TrimSpace(output.String()), err
	}
}

// runProcesses runs a process for each body, over RDMA. Rank 1 must end by a signal if killed is set, and else with status 0.
func runProcesses(t *testing.T, killed bool, bodies ...func(testRank)) {
	// Root has no limit on locked memory, and needs no right to the device.
	unprivileged := &syscall.Credential{Uid: 65534, Gid: 65534}
	job := processJob{transport: transportName, coordinator: "127.0.0.1", user: unprivileged, bodies: bodies}
	var waits []func() (string, error)
	for rank := range bodies {
		waits = append(waits, job.start(t, rank))
	}
	for rank, wait := range waits {
		output, err := wait()
		if killed && rank == 1 {
			if !strings.Contains(fmt.Sprint(err), "killed") {
				t.Errorf("rank 1 was not killed: %v\n%s", err, output)
			}
		} else if err != nil {
			t.Errorf("rank %d: %v\n%s", rank, err, output)
		} else if output != "" {
			t.Log(output)
		}
	}
}

func requirePeerError(description string, err error, rank int) {
	peerErr, ok := errors.AsType[*weft.PeerError](err)
	require(ok && peerErr.Rank == rank, "%s: expected a PeerError for rank %d, got %v", description, rank, err)
}
