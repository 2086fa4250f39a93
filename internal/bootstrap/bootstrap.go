// Package bootstrap discovers a process's rank and job size, and exchanges endpoint addresses between the ranks. It
// uses the launcher's PMI-1 or PMIx server if there is one, and otherwise a coordinator on rank 0.
package bootstrap

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"

	"github.com/weft/weft/internal/pmi"
)

const (
	// MaxAddressSize is the size of the largest endpoint address, in bytes.
	MaxAddressSize = 1024
	// SecretSize is the size of a job's secret, in bytes.
	SecretSize = 32
)

// Job is one rank's view of its job. Its methods are safe from any goroutine.
type Job interface {
	// Rank returns this process's rank, from 0 to Size()-1.
	Rank() int
	// Size returns the number of ranks.
	Size() int
	// LocalRank returns this rank's index among the ranks of its host, or Rank if the launcher does not give it.
	LocalRank() int
	// LocalSize returns the number of ranks on this host, or the mean over the hosts if that is unknown. It is known after Exchange.
	LocalSize() int
	// Oversubscribed reports whether the job's ranks on this host outnumber the CPUs
	// that they have together, by affinity mask and by quota. It is known after Exchange.
	Oversubscribed() bool
	// MaySpanHosts is false only if all ranks are known to be on this host. It
	// may be called before Exchange.
	MaySpanHosts() bool
	// Exchange publishes this rank's address of at most MaxAddressSize bytes, waits until every rank has done so, and
	// returns the job's random secret. It may be called once.
	Exchange(ctx context.Context, address []byte) (secret []byte, err error)
	// LookupAddress returns the address that rank published, once Exchange has succeeded. Canceling a call does not affect
	// other calls.
	LookupAddress(ctx context.Context, rank int) ([]byte, error)
	// ReportFailedRank tells weft run that if this rank fails, the root cause is the failure of rank. It has no effect if
	// this rank succeeds, or under other launchers. Only the first call counts, and it must precede Close.
	ReportFailedRank(rank int)
	// Close tells the launcher that this rank is done with the job. Later calls
	// do nothing.
	Close() error
}

var (
	errClosed       = errors.New("this rank has left the job")
	errExchanged    = errors.New("this rank has already published its address")
	errNotExchanged = errors.New("the ranks have not exchanged addresses")
)

// Discover returns the job in which a launcher started this process, or a job of one rank if there is no launcher. A
// launched process can call it only once. It fails if a launcher started several tasks and they have no way to
// exchange addresses. connectPMIx may be nil.
func Discover(ctx context.Context, connectPMIx PMIxConnector) (Job, error) {
	t, found := findTask()
	switch {
	case os.Getenv(EnvSize) == "1":
	case t.isSlurmShellCommand && getEnvIntOrZero(t.sizeVariable) > 1:
		return nil, fmt.Errorf(`this command was typed in the shell of "srun --pty", which is one of %s tasks: %s`,
			os.Getenv(t.sizeVariable), shellHint)
	case hasPMISocket():
		return joinByDescriptor(ctx)
	case isSet(envPort):
		return joinByPort(ctx)
	case found:
		return joinTask(ctx, t, connectPMIx)
	}
	return NewLocalJobs(1)[0], nil
}

// Launched reports whether a launcher started this process.
func Launched() bool {
	_, found := findTask()
	return found || isSet(pmi.EnvFD) || isSet(envPort)
}

// hasPMISocket reports whether this process is to use PMI_FD. When srun starts torchrun, mpirun or prterun, their tasks get
// the variable but not the socket. A task that is alone leaves the socket open for its next program, except under weft run.
func hasPMISocket() bool {
	if !isSet(pmi.EnvFD) || isSet(pmi.EnvSocket) {
		return isSet(pmi.EnvFD)
	}
	hasInnerLauncher := isUnderTorch() || isSet(envOpenMPISize) || isSet(envPMIxRank) && isSlurmPMI()
	return os.Getenv(pmi.EnvSize) != "1" && (!hasInnerLauncher || pmi.Inherited(getEnvIntOrZero(pmi.EnvFD)))
}

// joinTask prefers PMIx to the coordinator, whose settings a launcher may have passed to only some of its tasks.
func joinTask(ctx context.Context, t task, connectPMIx PMIxConnector) (Job, error) {
	if getEnvIntOrZero(t.sizeVariable) == 1 {
		if err := t.checkNotInLargerJob(); err != nil {
			return nil, err
		}
		return NewLocalJobs(1)[0], nil
	}
	if !t.hasPMIxServer {
		return joinByCoordinator(t)
	}
	if err := checkNotJoined(formatPMIxRankID()); err != nil {
		return nil, err
	}
	pmixErr := errors.New("the launcher serves PMIx, which needs no settings, but the program lacks the option pmix.Bootstrap()")
	if connectPMIx != nil {
		var job Job
		job, pmixErr = joinByPMIx(ctx, connectPMIx)
		if pmixErr == nil || ctx.Err() != nil {
			return job, pmixErr
		}
	}
	job, err := joinByCoordinator(t)
	if err != nil {
		return nil, fmt.Errorf("%w; without PMIx: %w", pmixErr, err)
	}
	return job, nil
}

// NewSecret returns SecretSize random bytes.
func NewSecret() []byte {
	secret := make([]byte, SecretSize)
	_, _ = rand.Read(secret) // never fails
	return secret
}

func checkAddressSize(address []byte) error {
	if len(address) > MaxAddressSize {
		return fmt.Errorf("an address of %d bytes exceeds the limit of %d", len(address), MaxAddressSize)
	}
	return nil
}

func checkRank(rank, size int) error {
	if rank < 0 || rank >= size {
		return fmt.Errorf("rank %d is not in a job of %d ranks", rank, size)
	}
	return nil
}
