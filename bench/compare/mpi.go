package main

import (
	"context"
	"slices"
	"strconv"
	"strings"
)

// An mpi is one MPI library, restricted by its settings to one transport, or a program on UCP that such a library starts.
type mpi struct {
	environment environment
	label       string
	launcher
	env, args   string // space-separated
	shortPutEnv string // added for puts of at most maxShortPutBytes
	noOneSided  bool
	isUCP       bool
	minBytes    int

	job        *mpiJob
	jobCommand []string // the environment and arguments of job
}

// maxShortPutBytes is the default inject size of libfabric's TCP provider.
const maxShortPutBytes = 128

// A launcher starts the jobs of the library in a prefix. It has separate settings for
// ranks on dedicated CPUs and for oversubscribed ranks or threads.
type launcher struct {
	prefix                                prefix
	commonArgs, dedicatedArgs             string
	oversubscribedArgs, oversubscribedEnv string
}

var (
	// Inside a user namespace every user is root.
	openMPI = launcher{
		prefix:             openMPIPrefix,
		commonArgs:         "--allow-run-as-root",
		dedicatedArgs:      "--bind-to core",
		oversubscribedArgs: "--oversubscribe --bind-to core:overload-allowed --mca mpi_yield_when_idle 1",
	}
	// With MPICH's yield settings, an oversubscribed barrier takes a time slice per step. Its throttle does yield.
	hydra = launcher{
		prefix:            mpichPrefix,
		commonArgs:        "-launcher fork -hosts 127.0.0.1",
		dedicatedArgs:     "-bind-to core",
		oversubscribedEnv: "MPIR_CVAR_CH4_PROGRESS_THROTTLE=1 MPIR_CVAR_CH4_PROGRESS_THROTTLE_NO_PROGRESS_COUNT=1",
	}
)

func mpiPeers(s environment, transport string) []*mpi {
	const (
		overUCX       = "--mca pml ucx --mca osc ucx --mca pml_ucx_tls any --mca pml_ucx_devices any"
		noSharedColls = " --mca coll ^sm,han,ucc"
	)
	newUCP := func(label, env string, minBytes int) *mpi {
		return &mpi{environment: s, label: label, launcher: openMPI, isUCP: true, minBytes: minBytes,
			env: ucxEnv(transport) + " " + env, args: "--mca pml ob1 --mca btl self,sm"}
	}
	switch transport {
	case shm:
		return []*mpi{
			{environment: s, label: "Open MPI", launcher: openMPI, args: "--mca pml ob1 --mca btl self,sm --mca osc sm"},
			{environment: s, label: "UCX", launcher: openMPI, env: ucxEnv(shm), args: overUCX},
			{environment: s, label: "MPICH", launcher: hydra, env: ucxEnv(shm)},
			newUCP("UCP", "", 0),
			// By default the kernel copies a long message once. Two copies through shared memory can take half the time.
			newUCP("UCP two-copy", "UCX_RNDV_SCHEME=am", 8<<10),
		}
	case tcp:
		return []*mpi{
			// Open MPI would run one-sided cases on shared memory regardless.
			{environment: s, label: "Open MPI", launcher: openMPI, noOneSided: true,
				args: "--mca pml ob1 --mca btl self,tcp --mca btl_tcp_if_include lo" + noSharedColls},
			{environment: s, label: "UCX", launcher: openMPI, env: ucxEnv(tcp), args: overUCX + noSharedColls},
			newLibfabricPeer(s),
			// With the default segments, of 8 and 64 KiB, a long message takes about three times as long.
			newUCP("UCP", "UCX_TCP_TX_SEG_SIZE=1M UCX_TCP_RX_SEG_SIZE=1M", 0),
		}
	case ofi:
		return []*mpi{newLibfabricPeer(s)}
	}
	return nil
}

// libfabricEnv selects the provider, for MPICH and for weft.
const libfabricEnv = "FI_PROVIDER=tcp FI_TCP_IFACE=lo"

func newLibfabricPeer(s environment) *mpi {
	// MPICH injects a short put, and its flush then returns before delivery, which weft's Put and the others wait for.
	return &mpi{environment: s, label: "libfabric", launcher: hydra, shortPutEnv: "FI_TCP_MAX_INJECT=0",
		env: "MPIR_CVAR_NOLOCAL=1 MPIR_CVAR_CH4_NETMOD=ofi " + libfabricEnv}
}

func ucxEnv(transport string) string {
	if transport == shm {
		return "UCX_TLS=sm,self"
	}
	return "UCX_TLS=tcp,self UCX_NET_DEVICES=lo"
}

func (m *mpi) name() string { return m.label }

var ucpBenchmarks = []string{"pingpong", "made-pingpong", "stream", "am-pingpong", "am-flood", "fetch-add", "updates"}

// getProgram returns the name of the program in bench/c that runs t on m, or "" if there is none.
func (m *mpi) getProgram(t task) string {
	switch {
	case m.isUCP && slices.Contains(ucpBenchmarks, t.Benchmark):
		return ucpProgram
	case m.isUCP || t.IsFloor():
		return ""
	case t.isStandalone():
		return "mpi_" + t.Benchmark
	case t.isHalo():
		return "mpi_halo"
	case t.usesThreads() && t.Goroutines > 1:
		return "mpi_threads"
	case t.hasManyPeers() && t.Benchmark != "am-alltoall" && !strings.HasPrefix(t.Benchmark, "single-"):
		return "mpi_peers"
	case t.isScaling() || strings.HasPrefix(t.Benchmark, "am-"):
		return ""
	}
	return "mpi_grid"
}

func (m *mpi) supports(t task) bool {
	oneSided := strings.HasSuffix(t.Benchmark, "put") ||
		slices.Contains([]string{"get", "fetch-add", "updates", "fanout-update", "gups"}, t.Benchmark)
	return m.getProgram(t) != "" && t.Bytes >= m.minBytes && (!oneSided || !m.noOneSided)
}

// commandLine returns the environment and arguments that launch the program for t.
func (m *mpi) commandLine(t task) (env, argv []string) {
	envWords, argWords := m.env, m.dedicatedArgs
	if t.isOversubscribed() || t.usesThreads() {
		envWords, argWords = m.env+" "+m.oversubscribedEnv, m.oversubscribedArgs
	}
	if strings.HasSuffix(t.Benchmark, "put") && t.Bytes <= maxShortPutBytes {
		envWords += " " + m.shortPutEnv
	}
	// Open MPI keeps its session directory in TMPDIR.
	env = append(strings.Fields(envWords), "TMPDIR="+m.environment.binaryDirectory)
	return env, slices.Concat(
		[]string{m.environment.installedPath(m.prefix, "bin/mpiexec")},
		strings.Fields(m.commonArgs+" "+argWords+" "+m.args),
		[]string{"-n", strconv.Itoa(t.Ranks), m.environment.mpiBinaryPath(m.prefix, m.getProgram(t))})
}

func (m *mpi) prepare(ctx context.Context, t task) (err error) {
	env, argv := m.commandLine(t)
	command := slices.Concat(env, argv)
	if t.isStandalone() || m.job != nil && slices.Equal(m.jobCommand, command) {
		return nil
	}
	m.release()
	m.jobCommand = command
	m.job, err = startMPIJob(ctx, m.environment.binaryDirectory, t.Ranks, env, argv)
	return err
}

func (m *mpi) measure(ctx context.Context, t task) (timing, error) {
	if t.isStandalone() {
		env, argv := m.commandLine(t)
		if p, ok := t.program(); ok {
			return p.run(ctx, t.Transport, env, argv)
		}
		return newTiming(measureWallTime(ctx, env, argv...))
	}
	printed, err := m.job.run(ctx, t.Case)
	if err != nil {
		return timing{}, err
	}
	return newTiming(parseMPITime(printed, t.Case))
}

func (m *mpi) release() {
	if m.job != nil {
		m.job.close()
		m.job = nil
	}
}
