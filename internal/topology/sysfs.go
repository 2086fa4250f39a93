package topology

import (
	"cmp"
	"fmt"
	"io/fs"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/weft/weft/internal/topology/cgroup"
)

// Unknown stands for a unit of the host that sysfs does not describe, or for several of them.
const Unknown = -1

// maxCPUs is the largest CPU count that a kernel can be configured for.
const maxCPUs = 8192

// Domain locates a set of CPUs. Each field is the lowest CPU number of the unit that contains them all, or Unknown.
// With sub-NUMA clustering (SNC), several nodes share one L3 cache.
type Domain struct{ Socket, Node, L3 int }

// CPU is a hardware thread. Core is the lowest CPU number among its SMT siblings.
type CPU struct {
	Domain
	ID, Core int
}

// FindDomain returns the domain of the CPUs in mask. root is the root of the file system.
func FindDomain(root fs.FS, mask []int) Domain {
	findUnit := func(listUnit func(root fs.FS, cpu int) []int) int {
		if len(mask) == 0 {
			return Unknown
		}
		unit := listUnit(root, mask[0])
		if slices.ContainsFunc(mask, func(cpu int) bool { return !slices.Contains(unit, cpu) }) {
			return Unknown
		}
		return unit[0]
	}
	return Domain{findUnit(listSocket), findUnit(listNode), findUnit(listL3)}
}

// ReadCPUs describes the CPUs in mask, sorted so that those of each socket, node, L3 cache and core are adjacent.
func ReadCPUs(root fs.FS, mask []int) []CPU {
	findUnits := func(listUnit func(root fs.FS, cpu int) []int) map[int]int {
		units := map[int]int{}
		for _, cpu := range mask {
			if _, found := units[cpu]; !found {
				units[cpu] = Unknown
				unit := listUnit(root, cpu)
				for _, member := range unit {
					units[member] = unit[0]
				}
			}
		}
		return units
	}
	sockets, nodes, caches, cores := findUnits(listSocket), findUnits(listNode), findUnits(listL3), findUnits(listCore)
	cpus := make([]CPU, len(mask))
	for i, id := range mask {
		cpus[i] = CPU{Domain{sockets[id], nodes[id], caches[id]}, id, cores[id]}
		if cores[id] == Unknown {
			cpus[i].Core = id
		}
	}
	slices.SortFunc(cpus, func(a, b CPU) int {
		return cmp.Or(a.Socket-b.Socket, a.Node-b.Node, a.L3-b.L3, a.Core-b.Core, a.ID-b.ID)
	})
	return cpus
}

func getCPUDirectory(cpu int) string { return fmt.Sprintf("sys/devices/system/cpu/cpu%d", cpu) }

// These two files have newer names, core_cpus_list and package_cpus_list, which old kernels lack.
func listCore(root fs.FS, cpu int) []int {
	return readCPUList(root, getCPUDirectory(cpu)+"/topology/thread_siblings_list")
}

func listSocket(root fs.FS, cpu int) []int {
	return readCPUList(root, getCPUDirectory(cpu)+"/topology/core_siblings_list")
}

func listNode(root fs.FS, cpu int) []int {
	links, _ := fs.Glob(root, getCPUDirectory(cpu)+"/node[0-9]*") // The pattern is valid.
	if len(links) == 0 {
		return nil
	}
	return readCPUList(root, "sys/devices/system/node/"+path.Base(links[0])+"/cpulist")
}

func listL3(root fs.FS, cpu int) []int {
	caches, _ := fs.Glob(root, getCPUDirectory(cpu)+"/cache/index[0-9]*") // The pattern is valid.
	for _, cache := range slices.Backward(caches) {
		if cgroup.ReadText(root, cache+"/level") == "3" {
			return readCPUList(root, cache+"/shared_cpu_list")
		}
	}
	return nil
}

// readCPUList reads a list such as "0-3,8". It returns nil if the file is missing or malformed.
func readCPUList(root fs.FS, name string) (cpus []int) {
	for item := range strings.SplitSeq(cgroup.ReadText(root, name), ",") {
		firstText, lastText, isRange := strings.Cut(item, "-")
		if !isRange {
			lastText = firstText
		}
		first, firstErr := strconv.Atoi(firstText)
		last, lastErr := strconv.Atoi(lastText)
		if firstErr != nil || lastErr != nil || last >= maxCPUs {
			return nil
		}
		for cpu := first; cpu <= last; cpu++ {
			cpus = append(cpus, cpu)
		}
	}
	return cpus
}
