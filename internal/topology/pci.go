package topology

import (
	"fmt"
	"io/fs"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/weft/weft/internal/topology/cgroup"
)

// PCIDevice locates a PCI function.
type PCIDevice struct {
	// Path has its host bridge, the bridges below that, and last its own address, such as "0000:3b:00.0".
	Path []string
	// Node is the number of its NUMA node, or Unknown. CPUs are those of that node, if there are any.
	Node int
	CPUs []int
}

// Distance is how far a device is from a set of CPUs.
type Distance int

// The distances, nearest first.
const (
	SameNode Distance = iota
	SameSocket
	OtherSocket
)

func (d Distance) String() string {
	return [...]string{"same NUMA node", "same socket", "other socket"}[d]
}

var pciComponent = regexp.MustCompile(`^(pci[0-9a-f]+:[0-9a-f]{2}|[0-9a-f]+:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7])$`)

// FindPCIDevice returns the PCI function behind link, which is a symbolic link under root such as
// "sys/class/net/eth0". For a bond, a VLAN or a bridge, it is that of the first lower interface that has one.
func FindPCIDevice(root fs.FS, link string) (device PCIDevice, found bool) {
	target, err := fs.ReadLink(root, link)
	if err != nil {
		return device, false
	}
	directory := path.Join(path.Dir(link), target)
	var prefix, functionDirectory string
	for component := range strings.SplitSeq(directory, "/") {
		prefix = path.Join(prefix, component)
		if pciComponent.MatchString(component) {
			device.Path, functionDirectory = append(device.Path, component), prefix
		}
	}
	if device.Path != nil {
		if device.Node, err = strconv.Atoi(cgroup.ReadText(root, functionDirectory+"/numa_node")); err != nil {
			device.Node = Unknown
		}
		device.CPUs = readCPUList(root, fmt.Sprintf("sys/devices/system/node/node%d/cpulist", device.Node))
		return device, true
	}
	// The kernel allows no cycle among these links.
	entries, _ := fs.ReadDir(root, directory)
	for _, entry := range entries {
		if !found && strings.HasPrefix(entry.Name(), "lower_") {
			device, found = FindPCIDevice(root, directory+"/"+entry.Name())
		}
	}
	return device, found
}

// MeasureDistance returns the distance from d to the nearest of cpus. It is SameNode if either location is unknown.
func (d PCIDevice) MeasureDistance(root fs.FS, cpus []int) Distance {
	intersects := func(unit []int) bool {
		return slices.ContainsFunc(cpus, func(cpu int) bool { return slices.Contains(unit, cpu) })
	}
	switch {
	case len(d.CPUs) == 0 || len(cpus) == 0 || intersects(d.CPUs):
		return SameNode
	case intersects(listSocket(root, d.CPUs[0])):
		return SameSocket
	}
	return OtherSocket
}

// CountSharedBridges returns how many bridges lie above both d and other. It is highest for two devices on one PCIe switch.
func (d PCIDevice) CountSharedBridges(other PCIDevice) (count int) {
	for count < min(len(d.Path), len(other.Path)) && d.Path[count] == other.Path[count] {
		count++
	}
	return count
}
