package nic

import (
	"cmp"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strconv"

	"github.com/weft/weft/internal/topology"
	"github.com/weft/weft/internal/topology/cgroup"
)

// Policy holds a rank's settings and position. The zero value allows every device, for an unbound first rank.
type Policy struct {
	Filter Filter
	QoS
	// Root is the root of the file system. If it is nil, the host's is used.
	Root fs.FS
	// CPUs is the rank's affinity mask.
	CPUs []int
	// LocalRank is the rank's index among the ranks of its host.
	LocalRank int
	// IsAutomatic says that the user has named no transport, and IsSingleHost that all the job's ranks are on this host.
	IsAutomatic, IsSingleHost bool
	// HasDevices says that the endpoint may have device memory.
	HasDevices bool
	// IsGPUDirect says that the NICs to select can access a GPU's memory, so that its data is not staged in host memory.
	IsGPUDirect bool
	// LocateGPU, if not nil, returns the PCI address of the rank's GPU, or "". It may load the GPU's
	// driver, so it is called only if the result can matter.
	LocateGPU func(localRank int) string
	// Observe, if not nil, receives each result of Select.
	Observe func(Selection)
}

func (p Policy) getRoot() fs.FS {
	if p.Root == nil {
		return os.DirFS("/")
	}
	return p.Root
}

// ReadInterfaceSpeed returns a network interface's speed in Mb/s, or 0 if its driver reports none.
func (p Policy) ReadInterfaceSpeed(name string) int {
	speed, _ := strconv.Atoi(cgroup.ReadText(p.getRoot(), InterfaceLink(name)+"/speed"))
	return max(speed, 0)
}

// Select chooses at most limit of devices, or any number if limit is 0. It prefers, in this order: a lower Priority, a
// physical device to a virtual one, a higher speed, one nearer to the rank's CPUs, and one nearer to its GPU. IsGPUDirect
// exchanges the last two. The ranks of a host start at different ones of equal devices. The result does not depend on the
// order of devices with distinct names.
func (p Policy) Select(devices []Device, limit int) (s Selection) {
	for index, device := range devices {
		c := Choice{Device: device, Index: index}
		if !p.Filter.Allows(c.Name, c.Addresses...) {
			c.Unusable = p.Filter.newExclusionError()
		}
		if c.Unusable != nil {
			s.Unused = append(s.Unused, c)
			continue
		}
		c.Location, _ = topology.FindPCIDevice(p.getRoot(), c.SysfsLink)
		c.Distance = c.Location.MeasureDistance(p.getRoot(), p.CPUs)
		s.Used = append(s.Used, c)
	}
	p.sortByPreference(s.Used)
	if limit > 0 && len(s.Used) > limit {
		for _, c := range s.Used[limit:] {
			c.Unusable = fmt.Errorf("the limit of %d devices for a rank is reached", limit)
			s.Unused = append(s.Unused, c)
		}
		s.Used = s.Used[:limit]
		slices.SortFunc(s.Unused, func(a, b Choice) int { return a.Index - b.Index })
	}
	if p.Observe != nil {
		p.Observe(s)
	}
	return s
}

func (p Policy) sortByPreference(choices []Choice) {
	sort := func() {
		slices.SortStableFunc(choices, func(a, b Choice) int {
			return cmp.Or(p.comparePreference(a, b), slices.Compare(a.Location.Path, b.Location.Path), cmp.Compare(a.Name, b.Name))
		})
	}
	sort()
	if p.LocateGPU != nil && len(choices) > 1 && p.canGPUDecide(choices[0], choices[1]) {
		p.measureGPUDistances(choices)
		sort()
	}
	for _, class := range topology.SplitRuns(choices, func(a, b Choice) bool { return compareClass(a, b) == 0 }) {
		for _, equal := range topology.SplitRuns(class, func(a, b Choice) bool { return p.comparePreference(a, b) == 0 }) {
			groupCount := (len(class) + len(equal) - 1) / len(equal)
			first := spreadRank(p.LocalRank, groupCount, len(equal))
			copy(equal, slices.Concat(equal[first:], equal[:first]))
		}
	}
}

// canGPUDecide reports whether the position of the GPU may change the order of two choices.
func (p Policy) canGPUDecide(a, b Choice) bool {
	return a.Location.Path != nil && compareClass(a, b) == 0 && (p.IsGPUDirect || a.Distance == b.Distance)
}

func (p Policy) measureGPUDistances(choices []Choice) {
	gpu, _ := topology.FindPCIDevice(p.getRoot(), PCILink(p.LocateGPU(p.LocalRank)))
	for i := range choices {
		c := &choices[i]
		c.gpuDistance, c.gpuSharedBridges = c.Location.MeasureDistance(p.getRoot(), gpu.CPUs), c.Location.CountSharedBridges(gpu)
	}
}

// compareClass compares what is the same for all ranks. A container bridge reports 10 Gb/s, but reaches no other host.
func compareClass(a, b Choice) int {
	isPhysical := func(c Choice) int { return min(len(c.Location.Path), 1) }
	return cmp.Or(cmp.Compare(a.Priority, b.Priority), isPhysical(b)-isPhysical(a), cmp.Compare(b.Speed, a.Speed))
}

func (p Policy) comparePreference(a, b Choice) int {
	byCPUs, byGPU := int(a.Distance-b.Distance), cmp.Or(int(a.gpuDistance-b.gpuDistance), b.gpuSharedBridges-a.gpuSharedBridges)
	if p.IsGPUDirect {
		return cmp.Or(compareClass(a, b), byGPU, byCPUs)
	}
	return cmp.Or(compareClass(a, b), byCPUs, byGPU)
}

// spreadRank returns the index of a rank's first device in its group of groupSize equal ones, on a host with groupCount groups.
//
// A launcher gives each NUMA node either consecutive ranks or every groupCount-th rank. localRank modulo groupSize would
// put ranks 0, 2, 4 and 6 on two of four devices. Skipping a device each time that pattern repeats suits both layouts.
func spreadRank(localRank, groupCount, groupSize int) int {
	period := groupSize
	for period%groupCount != 0 {
		period += groupSize
	}
	return (localRank + localRank/period) % groupSize
}
