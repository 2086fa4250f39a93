package bootstrap

import (
	"errors"

	"github.com/weft/weft/internal/admission"
)

// ErrNotAdmitted is wrapped by the error of a new process that has stopped waiting for a team.
var ErrNotAdmitted = errors.New("no team admitted this process")

// ElasticJob is a Job that can admit processes while it runs.
//
// For such a process, Exchange waits until it is admitted. Rank is then its job rank, Size that of its world team, and
// LookupAddress knows the ranks that started with the job.
type ElasticJob interface {
	Job
	admission.Recruiter
	// GetWelcome returns nil unless this process was admitted to a running job. It is known after Exchange.
	GetWelcome() *admission.Welcome
}
