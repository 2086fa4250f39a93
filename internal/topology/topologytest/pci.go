package topologytest

import (
	"fmt"
	"io/fs"
	"path"
	"strings"
	"testing/fstest"
)

// AddPCIDevice adds a device to root, which is from GenerateSysfs. It is behind the PCIe switch of that index on that NUMA
// node, and slot distinguishes it from the others there. It gets the symbolic link, such as "sys/class/infiniband/mlx5_0".
func AddPCIDevice(root fstest.MapFS, link string, node, switchIndex, slot int) {
	directory := fmt.Sprintf("devices/pci%04x:00/%04[1]x:00:%02x.0/%04[1]x:%02[3]x:00.0/%04[1]x:%02[4]x:%02[5]x.0/%04[1]x:%02[6]x:00.0",
		node, switchIndex, 32*switchIndex+1, 32*switchIndex+2, slot, 32*switchIndex+3+slot)
	root["sys/"+directory+"/numa_node"] = &fstest.MapFile{Data: fmt.Appendln(nil, node)}
	if class, isClass := strings.CutPrefix(link, "sys/class/"); isClass {
		directory = path.Join(directory, class)
		root["sys/"+directory] = &fstest.MapFile{Mode: fs.ModeDir}
	}
	target := strings.Repeat("../", strings.Count(link, "/")-1) + directory
	root[link] = &fstest.MapFile{Mode: fs.ModeSymlink, Data: []byte(target)}
}
