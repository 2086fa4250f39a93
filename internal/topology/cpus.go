// Package topology reports the CPUs that a process may use: its affinity mask, its cgroup's CPU quota, and the cores,
// L3 caches, NUMA nodes and sockets that the CPUs belong to. It also locates PCI devices relative to them.
package topology

import "runtime"

// CountUsableCPUs returns how many CPUs this process can keep busy: the smaller of its
// affinity mask at startup and its quota, rounded down, and at least one.
func CountUsableCPUs() int {
	return max(1, int(min(float64(runtime.NumCPU()), ReadCPUQuota())))
}
