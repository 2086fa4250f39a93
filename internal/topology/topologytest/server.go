// Package topologytest generates sysfs trees in the shape of real servers.
package topologytest

import (
	"fmt"
	"io/fs"
	"strconv"
	"strings"
	"testing/fstest"
)

// Server describes a host. The first hardware threads of all its cores are numbered before the second ones.
type Server struct {
	Name                                                           string
	SocketCount, CoresPerSocket, CoresPerNode, CoresPerL3, Threads int
	// Interleaved is set if consecutive CPU numbers alternate between the sockets.
	Interleaved bool
}

// The servers. NPS is AMD's setting for the NUMA nodes per socket, and SNC is Intel's sub-NUMA clustering.
var (
	EPYC7763        = Server{"2 × EPYC 7763, NPS1", 2, 64, 64, 8, 2, false}
	EPYC7763NPS4    = Server{"2 × EPYC 7763, NPS4", 2, 64, 16, 8, 2, false}
	XeonInterleaved = Server{"2 × Xeon 8358, interleaved CPU numbers", 2, 32, 32, 32, 2, true}
	XeonSNC4        = Server{"2 × Xeon 8480+, SNC4", 2, 56, 14, 56, 2, false}
	Graviton3       = Server{"Graviton3", 1, 64, 64, 64, 1, false}

	Servers = []Server{EPYC7763, EPYC7763NPS4, XeonInterleaved, XeonSNC4, Graviton3}
)

// ListCPUs returns the numbers of all its hardware threads.
func (s Server) ListCPUs() []int {
	cpus := make([]int, s.SocketCount*s.CoresPerSocket*s.Threads)
	for cpu := range cpus {
		cpus[cpu] = cpu
	}
	return cpus
}

// GetCore returns the index of a CPU's core. The cores of a socket, a node or an L3 cache have consecutive indexes.
func (s Server) GetCore(cpu int) int {
	core := cpu % (s.SocketCount * s.CoresPerSocket)
	if s.Interleaved {
		return core%s.SocketCount*s.CoresPerSocket + core/s.SocketCount
	}
	return core
}

// GenerateSysfs returns the root of a file system that has the server's sysfs files.
func (s Server) GenerateSysfs() fstest.MapFS {
	root := fstest.MapFS{}
	addFile := func(name, text string) { root["sys/devices/system/"+name] = &fstest.MapFile{Data: []byte(text + "\n")} }
	for _, cpu := range s.ListCPUs() {
		directory, node := fmt.Sprintf("cpu/cpu%d/", cpu), fmt.Sprintf("node%d", s.GetCore(cpu)/s.CoresPerNode)
		addFile(directory+"topology/thread_siblings_list", s.formatUnit(cpu, 1))
		addFile(directory+"topology/core_siblings_list", s.formatUnit(cpu, s.CoresPerSocket))
		for index, cache := range []struct{ level, coreCount int }{{1, 1}, {1, 1}, {2, 1}, {3, s.CoresPerL3}} {
			addFile(fmt.Sprintf("%scache/index%d/level", directory, index), strconv.Itoa(cache.level))
			addFile(fmt.Sprintf("%scache/index%d/shared_cpu_list", directory, index), s.formatUnit(cpu, cache.coreCount))
		}
		root["sys/devices/system/"+directory+node] = &fstest.MapFile{Mode: fs.ModeSymlink, Data: []byte("../../node/" + node)}
		addFile("node/"+node+"/cpulist", s.formatUnit(cpu, s.CoresPerNode))
	}
	return root
}

// formatUnit lists, in the kernel's format, the CPUs of the unit of coreCount cores that contains cpu.
func (s Server) formatUnit(cpu, coreCount int) string {
	cpuCount := s.SocketCount * s.CoresPerSocket * s.Threads
	isMember := func(other int) bool {
		return other < cpuCount && s.GetCore(other)/coreCount == s.GetCore(cpu)/coreCount
	}
	var ranges []string
	for last := 0; last < cpuCount; last++ {
		if !isMember(last) {
			continue
		}
		text := strconv.Itoa(last)
		if isMember(last + 1) {
			for isMember(last + 1) {
				last++
			}
			text += "-" + strconv.Itoa(last)
		}
		ranges = append(ranges, text)
	}
	return strings.Join(ranges, ",")
}
