package bootstrap

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"os"
	"runtime"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/weft/weft/internal/pmi"
	"github.com/weft/weft/internal/topology"
)

var errJoinedTwice = errors.New("a rank joins its job once, and its child processes cannot join it " +
	"(to make a child a job of its own, give it " + EnvSize + "=1)")

var errSocketNotInherited = errors.New("a wrapper that started this program has closed or replaced it (make the wrapper exec the " +
	"program or pass the descriptor on, as close_fds=False does in Python; for a job of its own, set " + EnvSize + "=1)")

// envJoined names the rank that this process, or an ancestor, has joined as.
const envJoined = "WEFT_JOINED"

// checkNotJoined keeps a rank's child processes, which inherit its variables, from joining as that rank.
func checkNotJoined(rank string) error {
	if os.Getenv(envJoined) == rank {
		return errJoinedTwice
	}
	return nil
}

func markJoined(rank string) error { return os.Setenv(envJoined, rank) }

// isOversubscribed reports whether localRankCount ranks on this host outnumber their CPUs.
func isOversubscribed(localRankCount int) bool {
	// A launcher may have bound each rank to a subset of its own mask.
	cpuCount := max(runtime.NumCPU(), cmp.Or(getEnvIntOrZero("SLURM_CPUS_ON_NODE"), topology.CountParentCPUs()))
	return float64(localRankCount) > max(1, min(float64(cpuCount), topology.ReadCPUQuota()))
}

// resolveOwnHostname returns the address to dial, since a host's own name need not resolve.
func resolveOwnHostname(address string) string {
	ownHostname, _ := os.Hostname()
	short, _, _ := strings.Cut(ownHostname, ".")
	if host, port, err := net.SplitHostPort(address); err == nil && (host == ownHostname || host == short) {
		return net.JoinHostPort("127.0.0.1", port)
	}
	return address
}

func isSet(variable string) bool { return os.Getenv(variable) != "" }

// getEnvIntOrZero returns a variable's value, or 0 if it is not a number.
func getEnvIntOrZero(variable string) int {
	n, _ := parseEnvInt(variable)
	return n
}

func parseEnvInt(variable string) (int, error) {
	n, err := strconv.ParseUint(os.Getenv(variable), 10, 31)
	if err != nil {
		return 0, fmt.Errorf("the launcher's %s is %q, not a number", variable, os.Getenv(variable))
	}
	return int(n), nil
}

// claimMutex makes the test and the change of the close-on-exec flag atomic.
var claimMutex sync.Mutex

// claimSocket verifies that fd is the launcher's socket, and takes ownership of it. Setting close-on-exec both hides
// it from child processes and marks it as claimed.
func claimSocket(fd int) (*os.File, error) {
	claimMutex.Lock()
	defer claimMutex.Unlock()

	id, err := pmi.SocketID(fd, fd)
	// An identity for another descriptor number was left by an outer launcher.
	expected := os.Getenv(pmi.EnvSocket)
	replaced := strings.HasPrefix(expected, strconv.Itoa(fd)+":") && expected != id
	if err != nil || replaced || !pmi.Inherited(fd) {
		cause := cmp.Or(checkNotJoined(pmi.EnvFD+" "+expected), errSocketNotInherited)
		return nil, fmt.Errorf("%s=%d is not the launcher's socket: %w", pmi.EnvFD, fd, cause)
	}
	unix.CloseOnExec(fd)
	// Other launchers leave no identity, and this rank's children need one.
	if err := errors.Join(os.Setenv(pmi.EnvSocket, id), markJoined(pmi.EnvFD+" "+id), unix.SetNonblock(fd, true)); err != nil {
		return nil, fmt.Errorf("prepare %s: %w", pmi.EnvFD, err)
	}
	return os.NewFile(uintptr(fd), pmi.EnvFD), nil
}
