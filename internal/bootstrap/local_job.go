package bootstrap

import (
	"bytes"
	"context"
	"fmt"
	"runtime"
	"sync"

	"github.com/weft/weft/internal/topology"
)

// NewLocalJobs returns the n ranks of a job that lives in this process. If one of them
// is closed before it calls Exchange, the Exchange of every other fails.
func NewLocalJobs(n int) []Job {
	m := &localExchange{
		secret:         NewSecret(),
		oversubscribed: exceedsOwnCPUs(n),
		addresses:      make([][]byte, n),
		missingCount:   n,
		done:           make(chan struct{}),
	}
	jobs := make([]Job, n)
	for rank := range jobs {
		jobs[rank] = &localJob{localExchange: m, rank: rank}
	}
	return jobs
}

// exceedsOwnCPUs reports whether rankCount ranks in this process outnumber its CPUs.
func exceedsOwnCPUs(rankCount int) bool {
	return rankCount > 1 && rankCount > min(topology.CountUsableCPUs(), runtime.GOMAXPROCS(0))
}

// localExchange is the state that the ranks of a local job share.
type localExchange struct {
	secret         []byte
	oversubscribed bool
	done           chan struct{} // closed when no rank is missing, or err is set

	mu           sync.Mutex
	addresses    [][]byte
	missingCount int
	err          error
}

type localJob struct {
	*localExchange
	rank              int
	published, closed bool // guarded by mu
}

func (j *localJob) Rank() int            { return j.rank }
func (j *localJob) Size() int            { return len(j.addresses) }
func (j *localJob) LocalRank() int       { return j.rank }
func (j *localJob) LocalSize() int       { return j.Size() }
func (j *localJob) Oversubscribed() bool { return j.oversubscribed }
func (j *localJob) ReportFailedRank(int) {}

func (j *localJob) MaySpanHosts() bool { return false }

func (j *localJob) Exchange(ctx context.Context, address []byte) ([]byte, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	if err := j.publish(address); err != nil {
		return nil, err
	}
	select {
	case <-j.done:
	case <-ctx.Done():
		return nil, fmt.Errorf("wait for all %d ranks to join: %w", j.Size(), ctx.Err())
	}
	if j.err != nil {
		return nil, j.err
	}
	return bytes.Clone(j.secret), nil
}

func (j *localJob) publish(address []byte) error {
	if err := checkAddressSize(address); err != nil {
		return err
	}
	j.mu.Lock()
	defer j.mu.Unlock()
	switch {
	case j.closed:
		return errClosed
	case j.published:
		return errExchanged
	}
	j.published = true
	j.addresses[j.rank] = bytes.Clone(address)
	j.missingCount--
	if j.missingCount == 0 {
		close(j.done)
	}
	return nil
}

func (j *localJob) LookupAddress(ctx context.Context, rank int) ([]byte, error) {
	if err := checkRank(rank, j.Size()); err != nil {
		return nil, err
	}
	j.mu.Lock()
	defer j.mu.Unlock()
	switch {
	case ctx.Err() != nil:
		return nil, ctx.Err()
	case j.closed:
		return nil, errClosed
	case j.missingCount > 0:
		return nil, errNotExchanged
	}
	return bytes.Clone(j.addresses[rank]), nil
}

func (j *localJob) Close() error {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.closed = true
	if !j.published && j.err == nil {
		j.err = fmt.Errorf("rank %d left without joining the job", j.rank)
		close(j.done)
	}
	return nil
}
