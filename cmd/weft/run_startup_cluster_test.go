//go:build cluster && linux

package main

import (
	"fmt"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/weft/weft/internal/cluster"
)

func TestLoginsThroughAJumpHostArePaced(t *testing.T) {
	c, _ := startSSHCluster(t, 2)
	// The names outnumber the MaxStartups of both servers, and all are node1.
	const nameCount = 24
	newHostCommand(t, c.Hosts[2], weftPath, "run", "--remote-shell", "ssh -T -J node0 -o BatchMode=yes -o HostName=node1",
		"--host", fmt.Sprintf("alias[1-%d]", nameCount), "sh", "-c", "echo $(hostname) $WEFT_LOCAL_SIZE").run().
		expectLines(t, slices.Repeat([]string{fmt.Sprint("node1 ", nameCount)}, nameCount)...)
}

func TestHostfilePortReachesSSH(t *testing.T) {
	_, weft := startSSHCluster(t, 1)
	weft("run --hostfile "+writeFiles(t, "hosts", "node0 port=22")+"/hosts", "hostname").run().expectLines(t, "node0")
	weft("run --hostfile "+writeFiles(t, "hosts", "node0 port=2222")+"/hosts", "hostname").run().
		expectFailure(t, 1, "port 2222: Connection refused")
}

func TestRanksCanCheckpointWhenASchedulerSignalsEveryProcess(t *testing.T) {
	c, weft := startSSHCluster(t, 1)
	const script = `trap 'trap "" TERM; sleep 0.5; echo saved; exit' TERM; sleep 120 & echo ready; wait`
	job := weft("run --host node0 --grace-period 1h", "sh", "-c", script)
	job.startStreaming()
	job.readExpectedLines(1, "ready")
	for _, prefix := range []string{"ssh ", "job-supervisor", weftPath} {
		signalProcesses(t, c.Hosts[1], prefix, syscall.SIGTERM)
	}
	job.readExpectedLines(1, "saved")
	job.wait().expectFailure(t, 143, "stopped by SIGTERM")
	c.RequireIdle(cleanupTimeout)
}

func TestOwnHostNeedsNoLoginUnderAnyName(t *testing.T) {
	h := cluster.New(t, 1).Hosts[0]
	h.Run("mount", "--bind", writeFiles(t, "hosts", h.IPv4.String()+" compute-7 node0.cluster.example\n")+"/hosts", "/etc/hosts")
	names := strings.Join([]string{"node0", "compute-7", "NODE0.cluster.example", h.IPv6.String()}, ",")
	newHostCommand(t, h, weftPath, "run", "--remote-shell", "false", "--host", names, "printenv", "WEFT_LOCAL_SIZE").run().
		expectLines(t, "4", "4", "4", "4")
}

func TestCopyOnANoexecFileSystemIsReported(t *testing.T) {
	c, weft := startSSHCluster(t, 1)
	dir := t.TempDir()
	c.Hosts[0].Run("mount", "-t", "tmpfs", "-o", "noexec", "noexec", dir)
	c.Hosts[0].Run("mount", "--bind", "/dev/null", weftPath)
	shell := writeFiles(t, "shell", `exec ssh "$1" env TMPDIR=`+dir+" sh") + "/shell"
	weft("run --host node0", "--remote-shell", "sh "+shell, "true").run().expectFailure(t, 1, "mounted noexec")
}

func TestLauncherRunsWhereAStaticProgramDoes(t *testing.T) {
	build := func(cgoSetting string, packages ...string) (dir string) {
		dir = t.TempDir()
		job := newCommand(t, "go", append([]string{"build", "-buildvcs=false", "-ldflags=-w", "-o", dir}, packages...)...)
		job.Env = append(job.Env, cgoSetting)
		job.run().expectLines(t, "")
		return dir
	}
	staticDir := build("CGO_ENABLED=0", ".", "./testdata/member")
	for name, dir := range map[string]string{"without cgo": staticDir, "with cgo": build("CGO_ENABLED=1", ".")} {
		for _, setup := range []string{
			"ulimit -v 4000000; ulimit -s 1000000", "ulimit -v 1400000", "ulimit -d 1000000; ulimit -s 1000000", "ulimit -f 100",
			"mount -t tmpfs empty /proc", "mount -t tmpfs empty /dev",
		} {
			t.Run(name+", "+setup, func(t *testing.T) {
				newCommand(t, "unshare", "--mount", "sh", "-ec", setup+`; exec "$@"`, "sh",
					dir+"/weft", "run", "-n", "2", staticDir+"/member", "finish").run().expectLines(t, "ready", "ready")
			})
		}
	}
}

func TestHostListNeedsNoProcFileSystem(t *testing.T) {
	runWithoutProc := func(args ...string) jobResult {
		return newCommand(t, "unshare", slices.Concat(
			[]string{"--mount", "sh", "-ec", `mount -t tmpfs empty /proc; exec "$@"`, "sh", weftPath}, args)...).run()
	}
	runWithoutProc(buildMockHostArgs(t, "--host a,localhost", "echo", "started")...).expectLines(t, "started", "started")
	runWithoutProc("check", "--host", "localhost:2", "atomics").expectFailure(t, 0)
}
