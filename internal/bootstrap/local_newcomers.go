package bootstrap

import (
	"bytes"
	"context"
	"fmt"
	"sync"

	"github.com/weft/weft/internal/admission"
)

// NewElasticLocalJobs is NewLocalJobs for a job that admits processes. start must run each on another goroutine. index is the
// one that it is to have in its team.
func NewElasticLocalJobs(n int, start func(job Job, index int)) []Job {
	jobs := NewLocalJobs(n)
	r := &localRecruiter{
		start: start, firstJob: jobs[0].(*localJob), jobEnded: make(chan struct{}), nextRank: n,
		byVacancy: map[localVacancy]*localNewcomer{}, byRank: map[int]*localNewcomer{}, openRanks: map[int]bool{},
	}
	for rank, job := range jobs {
		jobs[rank], r.openRanks[rank] = elasticLocalJob{job, r}, true
	}
	return jobs
}

type elasticLocalJob struct {
	Job
	*localRecruiter
}

func (elasticLocalJob) GetWelcome() *admission.Welcome { return nil }

func (j elasticLocalJob) Close() error {
	j.removeRank(j.Rank())
	return j.Job.Close()
}

// localRecruiter is shared by the ranks of a local job.
type localRecruiter struct {
	start    func(job Job, index int)
	firstJob *localJob
	// jobEnded is closed when openRanks becomes empty.
	jobEnded chan struct{}

	mu        sync.Mutex
	nextRank  int
	byVacancy map[localVacancy]*localNewcomer
	// byRank holds those that have not been admitted.
	byRank    map[int]*localNewcomer
	openRanks map[int]bool
}

func (r *localRecruiter) removeRank(rank int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.openRanks[rank] && len(r.openRanks) == 1 {
		close(r.jobEnded)
	}
	delete(r.openRanks, rank)
	delete(r.byRank, rank)
}

type localVacancy struct {
	team string
	admission.Vacancy
}

func (r *localRecruiter) Recruit(ctx context.Context, request admission.Request) (processes []admission.Process, err error) {
	for _, vacancy := range request.Vacancies {
		newcomer := r.getOrStart(localVacancy{request.Team, vacancy}, request.Size)
		select {
		case <-newcomer.published:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
		if newcomer.address == nil {
			return nil, fmt.Errorf("the one for index %d left without joining the job", vacancy.Index)
		}
		processes = append(processes, admission.Process{JobRank: newcomer.rank, Address: newcomer.address})
	}
	return processes, nil
}

func (r *localRecruiter) getOrStart(vacancy localVacancy, size int) *localNewcomer {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.byVacancy[vacancy] == nil {
		newcomer := &localNewcomer{
			localRecruiter: r, vacancy: vacancy, rank: r.nextRank, size: size,
			published: make(chan struct{}), admitted: make(chan struct{}),
		}
		r.nextRank++
		r.byVacancy[vacancy], r.byRank[newcomer.rank] = newcomer, newcomer
		r.start(newcomer, vacancy.Index)
	}
	return r.byVacancy[vacancy]
}

func (r *localRecruiter) Admit(_ context.Context, processes []admission.Process, welcome admission.Welcome) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, process := range processes {
		if newcomer := r.byRank[process.JobRank]; newcomer != nil {
			delete(r.byRank, process.JobRank)
			delete(r.byVacancy, newcomer.vacancy)
			newcomer.welcome, r.openRanks[newcomer.rank] = &welcome, true
			close(newcomer.admitted)
		}
	}
	return nil
}

// localNewcomer is the ElasticJob of a rank that a localRecruiter has started.
type localNewcomer struct {
	*localRecruiter
	vacancy    localVacancy
	rank, size int

	// address is set before published is closed, and welcome before admitted is.
	address             []byte
	welcome             *admission.Welcome
	publishOnce         sync.Once
	published, admitted chan struct{}
}

func (j *localNewcomer) Rank() int                      { return j.rank }
func (j *localNewcomer) Size() int                      { return j.size }
func (j *localNewcomer) LocalRank() int                 { return j.vacancy.Index }
func (j *localNewcomer) LocalSize() int                 { return j.size }
func (j *localNewcomer) Oversubscribed() bool           { return exceedsOwnCPUs(j.size) }
func (j *localNewcomer) MaySpanHosts() bool             { return false }
func (j *localNewcomer) ReportFailedRank(int)           {}
func (j *localNewcomer) GetWelcome() *admission.Welcome { return j.welcome }

func (j *localNewcomer) Exchange(ctx context.Context, address []byte) ([]byte, error) {
	j.publish(bytes.Clone(address))
	select {
	case <-j.admitted:
		return bytes.Clone(j.firstJob.secret), nil
	case <-j.jobEnded:
		return nil, ErrNotAdmitted
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func (j *localNewcomer) publish(address []byte) {
	j.publishOnce.Do(func() {
		j.address = address
		close(j.published)
	})
}

func (j *localNewcomer) LookupAddress(_ context.Context, rank int) ([]byte, error) {
	if err := checkRank(rank, j.firstJob.Size()); err != nil {
		return nil, err
	}
	return bytes.Clone(j.firstJob.addresses[rank]), nil
}

func (j *localNewcomer) Close() error {
	j.publish(nil)
	j.removeRank(j.rank)
	return nil
}
