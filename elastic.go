package weft

import (
	"context"

	"github.com/weft/weft/internal/agreement"
)

// maxGrowCount bounds the argument of Grow.
const maxGrowCount = 1 << 14

// Shrink returns a new team without the failed ranks, like MPIX_Comm_shrink in ULFM. Every live member
// calls it, and all get the same new team: the surviving members, in their old order. It works after the
// team's collectives have failed, and tolerates further failures. A member that fails during the call may
// be in the new team; shrink that in turn. A member that has closed the team or its endpoint is excluded.
//
// Members that have not detected the failure are interrupted: 250 ms after the first call, their
// sends, receives and probes that wait on the old team fail with a [*PeerError] for the failed rank.
//
// A team has one successor, from Shrink, [Team.Replace] or [Team.Grow]. If the members make different calls, all get
// [ErrMismatch]. The team stays open, with its arrays, until it is closed. If ctx ends first, the collectives
// of the others' new team fail with [ErrAborted]. In a network partition each side treats the other as failed,
// so each side gets a team; where only one may continue, check that it has over half the ranks.
func (t *Team) Shrink(ctx context.Context) (*Team, error) {
	return t.agreeOnSuccessor(ctx, agreement.Call{Kind: agreement.Shrink})
}

// Replace returns a team of the same size, in which a new process has the index of each failed member. That process calls
// [Main] or [Join] as usual, and gets the team as its world. `weft run --max-restarts` starts it, or it comes to
// WEFT_JOB_ADDRESS. Survivors keep their indexes, endpoints, connections and segments. [Team.Translate] from the
// new team to the old one tells which members are new.
//
// Every live member calls it. It is an agreement like [Team.Shrink], and tolerates further failures: a member or a
// new process that fails during the call may be in the new team; replace it in turn. Members that have not
// detected the failure are interrupted as by Shrink, but after 50 to 100 ms.
//
// All members get the same error, and may then call Shrink, Replace or Grow on t, if:
//   - too few processes come: [ErrNoNewcomer]. The wait ends at WEFT_START_TIMEOUT, when a member's ctx is canceled, or
//     shortly before the earliest deadline of their contexts. A member whose ctx has ended gets that error instead.
//   - a member has closed the team or its endpoint: a [*PeerError] that wraps [ErrClosed].
//   - they make different calls: [ErrMismatch].
func (t *Team) Replace(ctx context.Context) (*Team, error) {
	return t.agreeOnSuccessor(ctx, agreement.Call{Kind: agreement.Replace})
}

// Grow returns a team in which count new processes, at most 16,384, take the indexes from t.Size() on. Every live member calls it
// with the same count. It is otherwise like [Team.Replace], but needs no flag of `weft run`. A member that has failed keeps
// its index in the new team, and is a failed member there.
func (t *Team) Grow(ctx context.Context, count int) (*Team, error) {
	if count < 0 || count > maxGrowCount {
		return nil, wrapError("Grow", newInvalidError("count %d is not from 0 to %d", count, maxGrowCount))
	}
	return t.agreeOnSuccessor(ctx, agreement.Call{Kind: agreement.Grow, Count: count})
}

func (t *Team) agreeOnSuccessor(ctx context.Context, call agreement.Call) (*Team, error) {
	core, err := t.core.AgreeOnSuccessor(ctx, call)
	if err != nil {
		return nil, wrapError(string(call.Kind), err)
	}
	return t.endpoint.newTeam(core), nil
}

// Generation returns 0 for a job's first team, and 1 more for the result of each [Team.Shrink], [Team.Replace] and [Team.Grow].
// So a process is new if the generation of its world is not 0. A team from [Team.Split] and the like has that of its parent.
func (t *Team) Generation() int { return t.core.Generation() }
