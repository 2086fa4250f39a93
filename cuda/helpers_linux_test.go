package cuda

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/weft/weft"
	"github.com/weft/weft/internal/config"
	"github.com/weft/weft/internal/device"
	"github.com/weft/weft/wefttest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// sizes lie on both sides of each change of protocol.
var sizes = []int{0, 1, 8 << 10, 8<<10 + 1, 64 << 10, 64<<10 + 1, device.ChunkSize, 3*device.ChunkSize + 5}

// job is how a test's ranks are laid out on a machine.
type job struct {
	*machine
	transport string
	// oneProcess has the ranks share a driver, as those of wefttest do on a real one.
	oneProcess bool
	options    []weft.Option
}

// rank is what a test body is given. Its checks end the rank on failure.
type rank struct {
	*weft.Team
	ctx context.Context
	job *job
	gpu *process
	// other is the next rank in the team, cyclically.
	other *weft.Peer
}

type failure struct{ error }

func runOnEachTransport(t *testing.T, test func(t *testing.T, j *job)) {
	for _, transport := range []string{"shm", "tcp"} {
		t.Run(transport, func(t *testing.T) { test(t, &job{machine: newMachine(t), transport: transport}) })
	}
}

func skipIfShort(t *testing.T) {
	if testing.Short() {
		t.Skip("it computes for seconds under the race detector")
	}
}

func newSharedMemoryJob(t *testing.T) *job { return &job{machine: newMachine(t), transport: "shm"} }

// runPairOnEachTransport runs the two sides of a test on ranks 0 and 1, on each transport.
func runPairOnEachTransport(t *testing.T, first, second func(r rank), opts ...weft.Option) {
	runOnEachTransport(t, func(_ *testing.T, j *job) {
		j.options = opts
		j.runPair(first, second)
	})
}

func (j *job) runPair(first, second func(r rank)) {
	j.run(2, func(r rank) { []func(rank){first, second}[r.Rank()](r) })
}

// captureLogs returns a function that returns what the ranks have logged, once they have ended.
func (j *job) captureLogs(rankCount int) (getLog func() string) {
	logs := make([]strings.Builder, rankCount)
	j.options = append(j.options, func(c *config.Config) { weft.WithLogger(slog.New(slog.NewTextHandler(&logs[c.Job.Rank()], nil)))(c) })
	return func() (all string) {
		for i := range logs {
			all += logs[i].String()
		}
		return all
	}
}

// newOpener returns a process's driver, loaded on first use.
func (p *process) newOpener() device.Opener {
	loaded := sync.OnceValues(func() (*library, error) { return newLibrary(bind(p.tb, p.call)) })
	return func(index int) (device.Driver, error) {
		l, err := loaded()
		if err != nil {
			return nil, err
		}
		return l.open(index)
	}
}

// openEndpoint returns an endpoint outside any job.
func (p *process) openEndpoint(transport string) *weft.Endpoint {
	return requireValue(weft.Open(weft.WithSecret(randomBytes(0, 32)), weft.WithTransport(transport),
		func(c *config.Config) { c.Devices = p.newOpener() }))
}

func (j *job) run(n int, body func(r rank)) {
	processes, drivers := make([]*process, n), make([]device.Opener, n)
	for i := range n {
		processes[i], drivers[i] = processes[0], drivers[0]
		if i == 0 || !j.oneProcess {
			processes[i] = j.newProcess()
			drivers[i] = processes[i].newOpener()
		}
	}
	wefttest.Run(j.tb, n, func(ctx context.Context, world *weft.Team) (err error) {
		ctx, cancel := context.WithTimeout(ctx, 40*time.Second)
		defer cancel()
		defer func() {
			p := recover()
			if f, ok := p.(failure); ok {
				err = f
			} else if p != nil {
				panic(p)
			}
		}()
		body(rank{world, ctx, j, processes[world.Rank()], world.Peer((world.Rank() + 1) % n)})
		return nil
	}, append([]weft.Option{weft.WithTransport(j.transport), func(c *config.Config) { c.Devices = drivers[c.Job.Rank()] }},
		j.options...)...)
}

// fail ends the rank with an error that has the line of the calling test.
func fail(format string, args ...any) {
	for skip := 1; ; skip++ {
		if _, file, line, _ := runtime.Caller(skip); !strings.HasPrefix(filepath.Base(file), "helpers") {
			panic(failure{fmt.Errorf("%s:%d: %s", filepath.Base(file), line, fmt.Sprintf(format, args...))})
		}
	}
}

func requireNoError(err error) {
	if err != nil {
		fail("%v", err)
	}
}

func requireValue[T any](value T, err error) T {
	requireNoError(err)
	return value
}

func dropValue[T any](_ T, err error) error { return err }

func require(condition bool, format string, args ...any) {
	if !condition {
		fail(format, args...)
	}
}

// requireError expects an error that wraps target, unless that is nil, and has some text.
func requireError(err, target error, text string) {
	require(err != nil && (target == nil || errors.Is(err, target)) && strings.Contains(err.Error(), text),
		"got %v, expected %v with %q", err, target, text)
}

func requireEqualBytes(got, expected []byte, what string, args ...any) {
	if !bytes.Equal(got, expected) {
		i := 0
		for i < min(len(got), len(expected)) && got[i] == expected[i] {
			i++
		}
		fail("%s: %d bytes differ from the %d expected, first at %d", fmt.Sprintf(what, args...), len(got), len(expected), i)
	}
}

func waitUntil(condition func() bool) bool {
	for deadline := time.Now().Add(20 * time.Second); !condition(); time.Sleep(200 * time.Microsecond) {
		if time.Now().After(deadline) {
			return false
		}
	}
	return true
}

// randomPool has a prime length, so that no chunk of a transfer repeats another.
var randomPool = func() []byte {
	pool := make([]byte, 1_000_003)
	_, _ = rand.NewChaCha8([32]byte{}).Read(pool)
	return pool
}()

// randomBytes repeats randomPool, from an offset that depends on seed and size.
func randomBytes(seed, size int) []byte {
	data := make([]byte, size)
	filled := copy(data, randomPool[rand.NewPCG(uint64(seed), uint64(size)).Uint64()%uint64(len(randomPool)):])
	for filled < size {
		filled += copy(data[filled:], randomPool)
	}
	return data
}

func (r rank) barrier() { requireNoError(r.Barrier(r.ctx)) }

// testBuffer is host or device memory that a test accesses without weft.
type testBuffer struct {
	weft.Buffer[byte]
	segment *weft.DeviceSegment
	gpu     *process
	host    []byte
}

func (r rank) newDeviceBuffer(size int) testBuffer {
	s := requireValue(r.Endpoint().NewDeviceSegment(r.Rank()%r.gpu.gpus, size))
	return testBuffer{Buffer: weft.OnDevice[byte](s), segment: s, gpu: r.gpu}
}

func (r rank) newBuffer(onDevice bool, size int) testBuffer {
	if onDevice {
		return r.newDeviceBuffer(size)
	}
	host := make([]byte, size)
	return testBuffer{Buffer: weft.OnHost(host), host: host}
}

func (s testBuffer) set(data []byte) testBuffer {
	copy(s.host, data)
	if s.segment != nil {
		s.gpu.writeMemory(s.segment.Address(), data)
	}
	return s
}

func (s testBuffer) get() []byte {
	if s.segment != nil {
		return s.gpu.readMemory(s.segment.Address(), s.Len())
	}
	return s.host
}

// sendKey sends a key to the other rank of a pair, for receiveKey or receiveRemote.
func (r rank) sendKey(key weft.Key, err error) {
	requireNoError(weft.Send(r.ctx, r.other, 99, []weft.Key{requireValue(key, err)}))
}

func (r rank) receiveKey() weft.Key {
	keys := make([]weft.Key, 1)
	requireValue(weft.Recv(r.ctx, r.other, 99, keys))
	return keys[0]
}

func (r rank) receiveRemote() weft.Remote[byte] {
	return weft.RemoteAt[byte](r.other, r.receiveKey(), 0)
}

// injectAt runs inject before the nth call of f from now. That call fails if inject returns an error code.
func (p *process) injectAt(f function, nth int, inject func() result) {
	var mu sync.Mutex
	p.hook.Store(new(func(called function) result {
		mu.Lock()
		if called == f {
			nth--
		}
		now := called == f && nth == 0
		mu.Unlock()
		if now {
			return inject()
		}
		return success
	}))
}

func (p *process) failAt(f function, nth int, r result) {
	p.injectAt(f, nth, func() result { return r })
}
