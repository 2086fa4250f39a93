package memory

import (
	"math"
	"testing"
	"testing/fstest"
)

func TestAvailableMemory(t *testing.T) {
	const host = "MemTotal: 9000 kB\nMemAvailable: 1000 kB\nSwapFree: 0 kB\n"
	for name, c := range map[string]struct {
		files    map[string]string
		expected uint64
	}{
		"nothing known": {nil, math.MaxInt64},
		"host and swap": {map[string]string{"proc/meminfo": "MemAvailable: 1000 kB\nSwapFree: 24 kB\n"}, 1 << 20},
		"a limit on the group above": {map[string]string{
			"proc/meminfo": host, "proc/self/cgroup": "0::/job/step\n",
			"proc/self/mountinfo":    "1 2 0:3 / /cg rw - cgroup2 cgroup2 rw\n",
			"cg/job/step/memory.max": "max\n", "cg/job/memory.max": "5000\n", "cg/job/memory.current": "3000\n",
			"cg/job/memory.stat": "anon 2000\nfile 1000\nshmem 700\nactive_file 100\ninactive_file 200\n",
		}, 2300},
		"version 1, over its limit": {map[string]string{
			"proc/meminfo": host, "proc/self/cgroup": "4:memory:/job\n0::/\n",
			"proc/self/mountinfo":      "1 2 0:3 / /cg rw - cgroup cgroup rw,memory\n",
			"cg/memory.limit_in_bytes": "9223372036854771712\n", "cg/job/memory.limit_in_bytes": "5000\n",
			"cg/job/memory.usage_in_bytes": "5200\n", "cg/job/memory.stat": "inactive_file 900\ntotal_inactive_file 100\n",
		}, 0},
	} {
		root := fstest.MapFS{}
		for path, text := range c.files {
			root[path] = &fstest.MapFile{Data: []byte(text)}
		}
		if got := readAvailableFrom(root); got != c.expected {
			t.Errorf("%s: got %d bytes, expected %d", name, got, c.expected)
		}
	}
}

func TestMemlockExemptionNeedsTheInitialUserNamespace(t *testing.T) {
	const initialMap = "         0          0 4294967295\n"
	for _, c := range []struct {
		capabilities, uidMap string
		expected             bool
	}{
		{"0000000000004000", initialMap, true},
		{"000001ffffffffff", "", true},
		{"000001ffffffbfff", initialMap, false},
		{"000001ffffffffff", "         0       1000          1\n", false},
	} {
		root := fstest.MapFS{
			"proc/self/status":  {Data: []byte("CapPrm:\t000001ffffffffff\nCapEff:\t" + c.capabilities + "\nCapBnd:\t0\n")},
			"proc/self/uid_map": {Data: []byte(c.uidMap)},
		}
		if actual := isExemptFromMemlockLimit(root); actual != c.expected {
			t.Errorf("with CapEff %s and uid_map %q, got %t, expected %t", c.capabilities, c.uidMap, actual, c.expected)
		}
	}
}
