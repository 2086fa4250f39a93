// Package admission defines what the engine and a source of new processes exchange during Replace and Grow.
//
// A process has a job rank, which is never reused. The first processes of a job have 0 to FirstSize-1, and a
// newcomer has one above those of all members of the team that admits it, on which the close token relies.
package admission

import (
	"context"
	"slices"
)

// NoRank is the absence of a job rank.
const NoRank = -1

// Process is a newcomer.
type Process struct {
	JobRank int
	// Address is the endpoint address that it published.
	Address []byte
}

// Vacancy is an index of the new team that a newcomer must take.
type Vacancy struct {
	Index int
	// Replaces is the job rank of the failed member, or NoRank if the team grows.
	Replaces int
}

// Request asks for newcomers.
type Request struct {
	// Team identifies the old team in the job, so that a request that is repeated gets the same processes.
	Team string
	// Size is that of the new team.
	Size      int
	Vacancies []Vacancy
	// HighestJobRank is the highest that the requester knows.
	HighestJobRank int
}

// Member is how to reach a member of a team.
type Member struct {
	JobRank int
	// Team is that process's number for the team.
	Team uint32 `json:",omitempty"`
	// HasFailed is set if it failed before the team was made, and so has no number for it.
	HasFailed bool `json:",omitempty"`
}

// Welcome is what a newcomer needs to start its engine.
type Welcome struct {
	// Members and Generation describe its world team.
	Members    []Member
	Generation int
	// FirstSize is the size with which the job started, and FirstRanks lists those ranks that are alive.
	FirstSize  int
	FirstRanks []int
	// Newcomers lists the other live processes of the job, the receiver among them.
	Newcomers []Process
}

// Includes reports whether w, which may be nil, is well formed and admits the process with jobRank.
func (w *Welcome) Includes(jobRank int) bool {
	return w != nil && slices.IsSorted(w.FirstRanks) && slices.Contains(w.Members, Member{JobRank: jobRank}) &&
		slices.ContainsFunc(w.Newcomers, func(p Process) bool { return p.JobRank == jobRank })
}

// Recruiter is a source of newcomers. A leader can fail at any point, and the next one repeats the calls.
type Recruiter interface {
	// Recruit returns a process for each vacancy. Each waits for Admit, and accepts no connection until then.
	Recruit(ctx context.Context, request Request) ([]Process, error)
	// Admit sends welcome to the processes, and may go on trying until ctx ends.
	Admit(ctx context.Context, processes []Process, welcome Welcome) error
}
