package topology

import (
	"math"
	"os"
	"runtime"
	"slices"
	"testing"
	"testing/fstest"
)

const (
	unifiedMount = "30 23 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw\n"
	// As Docker mounts the first version: the container's group is the top.
	legacyMounts = "40 30 0:31 /docker/abc /sys/fs/cgroup/cpuset ro - cgroup cgroup rw,cpuset\n" +
		"41 30 0:32 /docker/abc /sys/fs/cgroup/cpu,cpuacct ro - cgroup cgroup rw,cpu,cpuacct\n"
)

// newFileTree makes a file system of name, text, name, text.
func newFileTree(files ...string) fstest.MapFS {
	root := fstest.MapFS{}
	for i := 0; i < len(files); i += 2 {
		root[files[i]] = &fstest.MapFile{Data: []byte(files[i+1])}
	}
	return root
}

func TestQuota(t *testing.T) {
	unified := func(parent, own string) fstest.MapFS {
		return newFileTree("proc/self/cgroup", "0::/a/b\n", "proc/self/mountinfo", unifiedMount,
			"sys/fs/cgroup/a/cpu.max", parent, "sys/fs/cgroup/a/b/cpu.max", own)
	}
	legacy := func(group, allowed string) fstest.MapFS {
		return newFileTree("proc/self/cgroup", "0::/\n5:cpuset:/other\n4:cpu,cpuacct:"+group+"\n",
			"proc/self/mountinfo", unifiedMount+legacyMounts,
			"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", allowed, "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000\n")
	}
	none := math.Inf(1)
	for name, c := range map[string]struct {
		root     fstest.MapFS
		expected float64
	}{
		"no files":              {newFileTree(), none},
		"no limit":              {unified("max 100000\n", "max 100000\n"), none},
		"own limit":             {unified("max 100000\n", "150000 100000\n"), 1.5},
		"tighter parent":        {unified("25000 50000\n", "400000 100000\n"), 0.5},
		"version 1":             {legacy("/docker/abc", "300000\n"), 3},
		"version 1, below":      {legacy("/docker/abc/job", "300000\n"), 3},
		"version 1, no limit":   {legacy("/docker/abc", "-1\n"), none},
		"another group's mount": {legacy("/docker/abcd", "300000\n"), none},
	} {
		if got := readQuota(c.root); got != c.expected {
			t.Errorf("%s: got %v, expected %v", name, got, c.expected)
		}
	}
}

func FuzzQuota(f *testing.F) {
	f.Add("0::/a\n", unifiedMount, "150000 100000")
	f.Add("4:cpu:/../..\n", legacyMounts, "0 0")
	f.Fuzz(func(t *testing.T, groups, mounts, limit string) {
		got := readQuota(newFileTree("proc/self/cgroup", groups, "proc/self/mountinfo", mounts, "sys/fs/cgroup/cpu.max", limit))
		if got <= 0 || math.IsNaN(got) {
			t.Errorf("the quota is %v", got)
		}
	})
}

func TestReadCPUsAgreesWithFindDomainOnThisHost(t *testing.T) {
	mask, err := GetAffinity()
	if err != nil {
		t.Fatal(err)
	}
	for _, cpu := range ReadCPUs(os.DirFS("/"), mask) {
		if domain := FindDomain(os.DirFS("/"), []int{cpu.ID}); domain != cpu.Domain || cpu.Core > cpu.ID {
			t.Errorf("ReadCPUs returned %+v, and FindDomain %+v", cpu, domain)
		}
	}
}

func TestBindThread(t *testing.T) {
	runtime.LockOSThread() // the thread ends with the test, and its mask with it
	mask, err := GetAffinity()
	if err != nil || len(mask) != runtime.NumCPU() {
		t.Fatalf("the mask is %v, %v, with %d CPUs", mask, err, runtime.NumCPU())
	}
	last := mask[len(mask)-1:]
	if err := BindThread(last); err != nil {
		t.Fatal(err)
	}
	if got, err := GetAffinity(); err != nil || !slices.Equal(got, last) {
		t.Errorf("the mask is %v, %v; expected %v", got, err, last)
	}
	if err := BindThread(nil); err == nil {
		t.Error("binding to no CPU succeeded")
	}
}
