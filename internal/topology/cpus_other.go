//go:build !linux

package topology

import (
	"errors"
	"math"
	"runtime"
)

// CanBind reports whether this system lets a process be bound to CPUs.
const CanBind = false

// GetAffinity returns every CPU, in ascending order.
func GetAffinity() ([]int, error) {
	mask := make([]int, runtime.NumCPU())
	for cpu := range mask {
		mask[cpu] = cpu
	}
	return mask, nil
}

// BindThread fails: only Linux has affinity masks.
func BindThread([]int) error { return errors.ErrUnsupported }

// ReadCPUQuota returns +Inf: only Linux has control groups.
func ReadCPUQuota() float64 { return math.Inf(1) }

// CountParentCPUs returns 0: only Linux has affinity masks.
func CountParentCPUs() int { return 0 }
