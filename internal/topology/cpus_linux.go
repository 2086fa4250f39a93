package topology

import (
	"fmt"
	"io/fs"
	"math"
	"os"
	"runtime"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/weft/weft/internal/topology/cgroup"
)

// CanBind reports whether this system lets a process be bound to CPUs.
const CanBind = true

// GetAffinity returns the CPUs on which the calling thread may run, in ascending order.
func GetAffinity() ([]int, error) {
	set := unix.NewCPUSet(maxCPUs)
	if err := unix.SchedGetaffinityDynamic(0, set); err != nil {
		return nil, fmt.Errorf("read the CPU mask: %w", err)
	}
	mask := make([]int, 0, runtime.NumCPU())
	for cpu, count := 0, set.Count(); len(mask) < count; cpu++ {
		if set.IsSet(cpu) {
			mask = append(mask, cpu)
		}
	}
	return mask, nil
}

// BindThread confines the calling thread, and the processes that it will later
// start, to mask. The goroutine must be locked to its thread.
func BindThread(mask []int) error {
	set := unix.NewCPUSet(maxCPUs)
	for _, cpu := range mask {
		set.Set(cpu)
	}
	if err := unix.SchedSetaffinityDynamic(0, set); err != nil {
		return fmt.Errorf("bind to CPUs %v: %w", mask, err)
	}
	return nil
}

// ReadCPUQuota returns the CPU time, in CPUs, that this process's control group and
// its ancestors allow, or +Inf if they set no limit.
func ReadCPUQuota() float64 { return readQuota(os.DirFS("/")) }

// CountParentCPUs returns how many CPUs this process's parent may run on, or 0 if that is unknown.
func CountParentCPUs() int {
	set := unix.NewCPUSet(maxCPUs)
	if unix.SchedGetaffinityDynamic(os.Getppid(), set) != nil {
		return 0
	}
	return set.Count()
}

// readQuota returns the tightest CPU limit from this process's control group up to
// the top of what is mounted under root.
func readQuota(root fs.FS) float64 {
	limit := math.Inf(1)
	dirs, version1 := cgroup.Dirs(root, "cpu")
	for _, dir := range dirs {
		quota, period, _ := strings.Cut(cgroup.ReadText(root, dir+"/cpu.max"), " ")
		if version1 {
			quota, period = cgroup.ReadText(root, dir+"/cpu.cfs_quota_us"), cgroup.ReadText(root, dir+"/cpu.cfs_period_us")
		}
		// No limit is written "max" or "-1"; both parse as zero.
		quotaMicros, _ := strconv.ParseUint(quota, 10, 64)
		periodMicros, _ := strconv.ParseUint(period, 10, 64)
		if quotaMicros != 0 && periodMicros != 0 {
			limit = min(limit, float64(quotaMicros)/float64(periodMicros))
		}
	}
	return limit
}
