package launch

import (
	"io/fs"
	"os"
	"slices"
	"time"

	"github.com/weft/weft/internal/topology"
)

// placement divides the launcher's CPUs among the ranks.
type placement struct {
	rankCount  int
	mask       []int
	usableCPUs int // how many CPUs mask and quota together can keep busy
	// shares has the CPU sets that the ranks are bound to in turn. It is nil if they are unbound.
	shares [][]int
}

func newPlacement(ranks int, bind string) (placement, error) {
	mask, err := topology.GetAffinity()
	p := placement{rankCount: ranks, mask: mask, usableCPUs: topology.CountUsableCPUs()}
	if err == nil && topology.CanBind {
		p.assignShares(os.DirFS("/"), bind)
	}
	return p, err
}

// assignShares sets p.shares from the sysfs files under root.
func (p *placement) assignShares(root fs.FS, bind string) {
	switch {
	case bind == BindCore:
		p.shares = slices.Collect(slices.Chunk(topology.InterleaveThreads(topology.ReadCPUs(root, p.mask)), 1))
	case bind != BindAuto || p.isOversubscribed():
	case p.rankCount == 1:
		p.shares = [][]int{p.mask}
	default:
		p.shares = topology.DivideCPUs(topology.ReadCPUs(root, p.mask), p.rankCount)
	}
}

func (p placement) isOversubscribed() bool { return p.rankCount > p.usableCPUs }

// getTimerSlack returns the ranks' timer slack, or 0 for the kernel's default. Each time a Go process wakes, its
// runtime sleeps dozens of times for 20 µs. On oversubscribed CPUs those wakeups take much of the CPU time.
func (p placement) getTimerSlack() time.Duration {
	const slackPerRank, maxSlack = 50 * time.Microsecond, time.Millisecond
	if !p.isOversubscribed() {
		return 0
	}
	return min(slackPerRank*time.Duration(p.rankCount)/time.Duration(p.usableCPUs), maxSlack)
}

// getRankCPUs returns the CPUs to bind a rank to, or nil to leave it unbound.
func (p placement) getRankCPUs(rank int) []int {
	if p.shares == nil {
		return nil
	}
	return p.shares[rank%len(p.shares)]
}

// getMaxProcs returns a rank's GOMAXPROCS: its share of the CPUs, and one more so
// that it can serve its peers while it computes on all of them.
func (p placement) getMaxProcs(rank int) int {
	procs := max(1, p.usableCPUs/p.rankCount)
	// Without a quota, a bound rank has exactly the CPUs of its share.
	if share := p.getRankCPUs(rank); share != nil && (p.usableCPUs == len(p.mask) || len(share) < procs) {
		procs = len(share)
	}
	return procs + 1
}
