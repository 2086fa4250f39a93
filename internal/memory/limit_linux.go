package memory

import (
	"fmt"
	"io/fs"
	"math"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/weft/weft/internal/raw"
	"github.com/weft/weft/internal/topology/cgroup"
)

func readVMSetting(name string, defaultValue int64) int64 {
	value, err := strconv.ParseInt(cgroup.ReadText(os.DirFS("/"), "proc/sys/vm/"+name), 10, 64)
	if err != nil {
		return defaultValue
	}
	return value
}

func readMaxMapCount() int64 { return readVMSetting("max_map_count", 65530) }

// readViewSpaceLimit returns a quarter of the address space that the process can use.
func readViewSpaceLimit() int {
	const strictOvercommit = 2
	// The kernel places mappings from the top down, so a new one shows the size of the address space.
	probe, err := reserveAddresses(os.Getpagesize())
	if err != nil || Unmap(probe) != nil {
		return 0
	}
	size := uint64(raw.Address(probe))
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_AS, &limit) == nil {
		size = min(size, limit.Cur)
	}
	if readVMSetting("overcommit_memory", 0) == strictOvercommit {
		size = min(size, readAvailable())
	}
	return int(size / 4)
}

// checkDescriptorLimit keeps the last eighth of RLIMIT_NOFILE for connections and for the program.
// The kernel assigns the lowest free number, so that of a new file is a lower bound on the open descriptors.
func checkDescriptorLimit(file *os.File) error {
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_NOFILE, &limit) == nil && uint64(file.Fd()) >= limit.Cur-limit.Cur/8 {
		return fmt.Errorf("%d of %d descriptors (ulimit -n) are in use: %w", file.Fd(), limit.Cur, unix.EMFILE)
	}
	return nil
}

func readAvailable() uint64 { return readAvailableFrom(os.DirFS("/")) }

// readAvailableFrom returns the bytes that the host and this process's cgroups can still allocate, including swap and
// reclaimable caches.
func readAvailableFrom(root fs.FS) uint64 {
	host := readStatFile(root, "proc/meminfo")
	free := uint64(math.MaxInt64)
	if kibibytes, known := host["MemAvailable:"]; known {
		free = kibibytes << 10
	}
	limitFile, usageFile, prefix := "/memory.max", "/memory.current", ""
	dirs, version1 := cgroup.Dirs(root, "memory")
	if version1 {
		limitFile, usageFile, prefix = "/memory.limit_in_bytes", "/memory.usage_in_bytes", "total_"
	}
	for _, dir := range dirs {
		limit, err := strconv.ParseUint(cgroup.ReadText(root, dir+limitFile), 10, 64)
		if err != nil || limit > math.MaxInt64/2 {
			continue // it has no limit
		}
		used, _ := strconv.ParseUint(cgroup.ReadText(root, dir+usageFile), 10, 64)
		stat := readStatFile(root, dir+"/memory.stat")
		limit += stat[prefix+"active_file"] + stat[prefix+"inactive_file"]
		free = min(free, limit-min(used, limit))
	}
	return free + host["SwapFree:"]<<10
}

// readStatFile reads a file whose lines start with a name and a number.
func readStatFile(root fs.FS, name string) map[string]uint64 {
	byName := map[string]uint64{}
	for line := range strings.Lines(cgroup.ReadText(root, name)) {
		if fields := strings.Fields(line); len(fields) > 1 {
			byName[fields[0]], _ = strconv.ParseUint(fields[1], 10, 64)
		}
	}
	return byName
}

// readMemlockLimit returns how many bytes the process may pin. Containers often grant CAP_IPC_LOCK and keep a low RLIMIT_MEMLOCK.
func readMemlockLimit() uint64 {
	var limit unix.Rlimit
	if isExemptFromMemlockLimit(os.DirFS("/")) || unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) != nil {
		return unix.RLIM_INFINITY
	}
	return limit.Cur
}

// isExemptFromMemlockLimit reports whether the process has CAP_IPC_LOCK in the initial user namespace, which maps every user ID.
// The kernel ignores the capabilities of a rootless container.
func isExemptFromMemlockLimit(root fs.FS) bool {
	_, text, _ := strings.Cut(cgroup.ReadText(root, "proc/self/status"), "CapEff:")
	var capabilities uint64
	_, _ = fmt.Sscanf(text, "%x", &capabilities) // an error leaves none
	// A kernel without user namespaces has no map.
	uidMap := strings.Join(strings.Fields(cgroup.ReadText(root, "proc/self/uid_map")), " ")
	return capabilities&(1<<unix.CAP_IPC_LOCK) != 0 && (uidMap == "" || uidMap == "0 0 4294967295")
}
