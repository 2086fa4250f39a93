package pmi

// These commands are extensions of weft run, with which the leader of a Replace or Grow has processes started. Each
// has a reply with the command AdmissionReply. "team" identifies the old team, so that another leader gets the same processes.
const (
	// VacancyCommand has team, position, index and replaces. It adds a vacancy to the sender's list for the team, or with position 0
	// begins that anew. The reply has the rank of its process, if that has been started.
	VacancyCommand = "vacancy"
	// RecruitCommand has team and size. It starts a process for each vacancy that has none, or else none.
	// The reply has a refusal in base64, or ready=true once all have asked for their welcome.
	RecruitCommand = "recruit"
	// PutWelcomeCommand has position and data, a fragment of a welcome. Position 0 begins another.
	PutWelcomeCommand = "put_welcome"
	// AdmitCommand has rank. It gives that process the sender's latest welcome.
	AdmitCommand = "admit"
	// GetWelcomeCommand has position, and waits for AdmitCommand. The reply has data, and more=true unless that is the last fragment.
	GetWelcomeCommand = "get_welcome"

	AdmissionReply = "admission_result"
)

// JobRankField is the job rank, in the reply to init, of a process that weft run has started for a running job.
const JobRankField = "job_rank"
