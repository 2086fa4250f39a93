//go:build libfabric

package ofi

import (
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ebitengine/purego"
	"golang.org/x/sys/unix"

	"github.com/weft/weft"
	"github.com/weft/weft/internal/ccall"
	"github.com/weft/weft/internal/config"
	"github.com/weft/weft/internal/nic"
	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/ofi/internal/fabric"
	"github.com/weft/weft/wefttest"
)

// settings gives values to the mock's variables, whose names lack the prefix "mock_".
type settings = map[string]int64

// The mode bits and registration modes of rdma/fabric.h.
const (
	context2, asyncIOV, context1                            = 1 << 52, 1 << 57, 1 << 59
	mrLocal, mrVirtual, mrAllocated, mrProvider, mrEndpoint = 1 << 2, 1 << 4, 1 << 5, 1 << 6, 1 << 9
)

// profiles imitate the requirements of real providers.
var profiles = map[string]settings{
	"efa-direct": {
		"mode": context2, "mr_mode": mrLocal | mrVirtual | mrAllocated | mrProvider,
		"inject_size": 32, "max_send_size": 8928, "has_descriptor": 1,
	},
	"cxi":       {"mr_mode": mrEndpoint | mrAllocated, "key_size": 1, "inject_size": 192, "has_descriptor": 1},
	"opx":       {"mode": context2 | asyncIOV, "inject_size": 16},
	"strictest": strictest,
}

var strictest = settings{
	"mode": context1 | context2 | asyncIOV, "mr_mode": mrLocal | mrVirtual | mrAllocated | mrProvider | mrEndpoint, "has_descriptor": 1,
}

// compileMock returns the shared library that testdata/mock_fabric.c builds.
var compileMock = sync.OnceValues(func() ([]byte, error) {
	directory, err := os.MkdirTemp("", "weft-mock-fabric")
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(directory) //nolint:errcheck // it is temporary
	path := filepath.Join(directory, "mock.so")
	compiler := exec.Command("gcc", "-O2", "-Wall", "-Werror", "-shared", "-fPIC", "-Wl,-Bsymbolic", "-o", path, "testdata/mock_fabric.c")
	compiler.Stderr = os.Stderr
	if err := compiler.Run(); err != nil {
		return nil, err
	}
	return os.ReadFile(path)
})

// mock is one copy of the library, with its own variables.
type mock struct {
	path   string
	handle uintptr
}

// newMock returns a mock that fails the test if it has seen a violation, or if an object is still open at the end.
func newMock(tb testing.TB, all ...settings) mock {
	m := mock{path: filepath.Join(tb.TempDir(), "libfabric.so")}
	requireNoError(tb, os.WriteFile(m.path, requireValue(compileMock()), 0o600))
	requireValue(fabric.Load(m.path)) // it undoes the signal handler of the constructor
	m.handle = requireValue(purego.Dlopen(m.path, purego.RTLD_NOW|purego.RTLD_LOCAL))
	for _, values := range all {
		for name, value := range values {
			m.set(name, value)
		}
	}
	tb.Cleanup(func() {
		if violation := unix.BytePtrToString(ccall.PointerTo[byte](m.findSymbol("violation"))); violation != "" {
			tb.Errorf("the mock rejected a call: %s", violation)
		}
		if count := m.get("open_objects"); count != 0 {
			tb.Errorf("%d objects of libfabric are still open", count)
		}
	})
	return m
}

func (m mock) findSymbol(name string) uintptr {
	return requireValue(purego.Dlsym(m.handle, "mock_"+name))
}
func (m mock) get(name string) int64 { return ccall.PointerTo[atomic.Int64](m.findSymbol(name)).Load() }
func (m mock) set(name string, value int64) {
	ccall.PointerTo[atomic.Int64](m.findSymbol(name)).Store(value)
}

func (m mock) resumeRMA() { purego.SyscallN(m.findSymbol("resume_rma")) }

func (m mock) getNICBytes(index int) int64 {
	return ccall.PointerTo[[8]atomic.Int64](m.findSymbol("nic_bytes"))[index].Load()
}

// option is Transport with the mock as its library, and selects it.
func (m mock) option(c *config.Config) {
	c.Transport = transportName
	c.AddProvider(func(policy nic.Policy) transport.Provider {
		// Each rank stands for a host, so that a path has the same NIC of the mock at both ends.
		policy.LocalRank = 0
		return &provider{library: m.path, policy: policy}
	})
}

// jobTimeout is far more than any job needs: one that reaches it has hung.
const jobTimeout = time.Minute

// run runs body on two ranks.
func (m mock) run(tb testing.TB, body func(ctx context.Context, world *weft.Team) error, options ...weft.Option) {
	wefttest.Run(tb, 2, func(ctx context.Context, world *weft.Team) error {
		ctx, cancel := context.WithTimeout(ctx, jobTimeout)
		defer cancel()
		return body(ctx, world)
	}, append(options, m.option)...)
}

func requireNoError(tb testing.TB, err error) {
	tb.Helper()
	if err != nil {
		tb.Fatal(err)
	}
}

func requireValue[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// waitUntil fails the test if done does not become true within jobTimeout.
func waitUntil(tb testing.TB, description string, done func() bool) {
	tb.Helper()
	for deadline := time.Now().Add(jobTimeout); !done(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			tb.Fatalf("timed out waiting until %s", description)
		}
	}
}
