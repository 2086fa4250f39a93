//go:build cluster && linux

package main

import (
	"crypto/rand"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/weft/weft/internal/cluster"
)

func init() { cluster.Enter() }

// newHostCommand returns a job that starts on a host.
func newHostCommand(t *testing.T, h *cluster.Host, name string, args ...string) *testJob {
	entered := h.Command(name, args...).Args
	return newCommand(t, entered[0], entered[1:]...)
}

// startSSHCluster returns n hosts with sshd, and a way to run weft on one more.
func startSSHCluster(t *testing.T, n int) (*cluster.Cluster, func(flags string, command ...string) *testJob) {
	c := cluster.New(t, n+1)
	c.StartSSH()
	return c, func(flags string, command ...string) *testJob {
		return newHostCommand(t, c.Hosts[n], weftPath, append(strings.Fields(flags), command...)...)
	}
}

func (r jobResult) expectCheckPassed(t *testing.T) {
	t.Helper()
	if r.status != 0 || !strings.HasSuffix(r.stdout, "\npassed\n") {
		t.Fatalf("expected the check to pass, got %v", r)
	}
}

// signalProcesses signals the processes of a host whose command lines start with prefix.
func signalProcesses(t *testing.T, h *cluster.Host, prefix string, sig syscall.Signal) {
	t.Helper()
	found := false
	for pid, line := range h.Processes() {
		if strings.HasPrefix(line, prefix) && syscall.Kill(pid, sig) == nil {
			found = true
		}
	}
	if !found {
		t.Fatalf("%s does not run %q: %v", h.Name, prefix, h.Processes())
	}
}

func TestCheckOverSSH(t *testing.T) {
	c, weft := startSSHCluster(t, 4)
	weft("check --host node[0-3]:2").run().expectCheckPassed(t)
	c.RequireIdle(cleanupTimeout)

	weft("run --map-by node -n 3 --host node4,"+c.Hosts[1].IPv6.String(), "sh", "-c", "echo $PMI_RANK $(hostname)").run().
		expectLines(t, "0 node4", "1 node1", "2 node4")
}

func TestSSHForwardsArgumentsAndHidesVariables(t *testing.T) {
	c, weft := startSSHCluster(t, 2)
	const script = `printf '%s' "$1$VALUE" | cksum; [ $PMI_RANK = 0 ] && cat >/dev/null; true`
	secret := rand.Text()
	job := weft("run --host node0,node1 -x VALUE", "sh", "-c", script, "sh", specialCharacters)
	input, feed := job.newPipe()
	job.Env, job.Stdin = append(job.Env, "VALUE="+specialCharacters+secret), input
	job.startStreaming()
	job.readExpectedLines(2, strings.TrimSpace(c.Hosts[0].Run("sh", "-c", `printf '%s' "$0$0$1" | cksum`, specialCharacters, secret)))

	logins := 0
	for _, h := range c.Hosts {
		for _, line := range h.Processes() {
			if strings.Contains(line, secret) {
				t.Errorf("a variable is on the command line %q", line)
			}
			if strings.HasPrefix(line, "ssh ") && strings.Contains(line, "node0") {
				logins++
			}
		}
	}
	if logins != 1 {
		t.Errorf("node0 has %d logins", logins)
	}
	_ = feed.Close()
	job.wait().expectLines(t, "")
}

func TestHostsWithoutWeftOrThePackage(t *testing.T) {
	c, weft := startSSHCluster(t, 2)
	source := newModule(t, `host, _ := os.Hostname(); os.Stdout.WriteString(host + "\n")`)
	cache := strings.TrimSpace(c.Hosts[0].Run("go", "env", "GOCACHE"))
	for _, dir := range []string{source, cache, filepath.Dir(weftPath)} {
		c.Hosts[1].Run("mount", "-t", "tmpfs", "empty", dir)
	}
	// The copies go in /tmp, which the hosts share with everything else.
	copies := func() []string {
		return append(requireValue(filepath.Glob("/tmp/tmp.*/weft")), requireValue(filepath.Glob("/tmp/weft-build-*/program0"))...)
	}
	before := copies()

	weft("run --host node0,node1", source).run().expectLines(t, "node0", "node1")
	weft("check am --host node0,node1").run().expectCheckPassed(t)
	weft("run --host node0,node1", rankPath).run().expectFailure(t, 127, "on node1: cannot run "+rankPath)

	job := weft("run --host node1", "sh", "-c", "echo ready; sleep 120")
	job.startStreaming()
	job.readExpectedLines(1, "ready")
	if len(copies()) == len(before) {
		t.Error("found no copy of weft while it runs")
	}
	job.signal(syscall.SIGKILL)
	job.wait()
	c.RequireIdle(cleanupTimeout)
	if after := copies(); !slices.Equal(after, before) {
		t.Errorf("copies are left: %v", after)
	}
}

func TestLoginsThatFail(t *testing.T) {
	c, weft := startSSHCluster(t, 2)
	c.Hosts[1].Partition()
	for hosts, expected := range map[string]string{
		"node0,nowhere":            "on nowhere: the remote shell exited with status 255: ssh: Could not resolve",
		"node0,nobody@node0":       "on nobody@node0: the remote shell exited with status 255: nobody@node0: Permission denied",
		"node1 --start-timeout 1s": "on node1: the host was not ready within 1s",
	} {
		weft("run --host "+hosts, "sleep", "120").run().expectFailure(t, 1, expected)
		c.RequireIdle(cleanupTimeout)
	}
}

func TestNothingOutlivesAJobOverSSH(t *testing.T) {
	for name, fault := range map[string]struct {
		inject   func(*testing.T, *cluster.Cluster, *testJob)
		status   int
		expected string
	}{
		"interrupt": {func(_ *testing.T, _ *cluster.Cluster, j *testJob) { j.signal(syscall.SIGINT) }, 130, "stopped by SIGINT"},
		"launcher":  {func(_ *testing.T, _ *cluster.Cluster, j *testJob) { j.signal(syscall.SIGKILL) }, -1, ""},
		"supervisor": {func(t *testing.T, c *cluster.Cluster, _ *testJob) {
			signalProcesses(t, c.Hosts[2], "job-supervisor", syscall.SIGKILL)
		}, 137, "supervisor was killed"},
		"ssh": {func(t *testing.T, c *cluster.Cluster, _ *testJob) {
			signalProcesses(t, c.Hosts[2], "ssh -T -o BatchMode=yes node1", syscall.SIGKILL)
		}, 1, "on node1 was lost with its host: the remote shell was killed by SIGKILL"},
		"rank": {func(t *testing.T, c *cluster.Cluster, _ *testJob) {
			signalProcesses(t, c.Hosts[1], memberPath, syscall.SIGKILL)
		}, 137, "rank 1 on node1 was killed by SIGKILL"},
		"host": {func(_ *testing.T, c *cluster.Cluster, _ *testJob) { c.Hosts[1].Kill() }, 0, "rank 1 on node1 was "},
		"partition": {func(_ *testing.T, c *cluster.Cluster, _ *testJob) {
			c.Hosts[1].Partition()
		}, 1, "on node1 was lost with its host: no heartbeat for 2s"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c, weft := startSSHCluster(t, 2)
			job := weft("run --host node0,node1 --host-timeout 2s", "sh", "-c", `setsid sleep 120 & exec "$0" sleep`, memberPath)
			job.startStreaming()
			job.readExpectedLines(2, "ready")
			fault.inject(t, c, job)
			got := job.wait()
			if name == "host" { // the rank or its agent may be the first to die
				fault.status = max(1, got.status)
			}
			got.expectFailure(t, fault.status, fault.expected)
			if name == "partition" { // sshd cannot tell that its client is unreachable
				signalProcesses(t, c.Hosts[1], "sshd: root", syscall.SIGKILL)
			}
			c.RequireIdle(cleanupTimeout)
		})
	}
}

func TestKeepGoingOverSSH(t *testing.T) {
	for name, injectFault := range map[string]func(*cluster.Host){
		"killed": (*cluster.Host).Kill, "partitioned": (*cluster.Host).Partition,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c, weft := startSSHCluster(t, 3)
			job := weft("run --keep-going --host node0,node[1-2]:2 --host-timeout 2s -x WEFT_KEEPALIVE=3s", memberPath, "survive")
			job.startStreaming()
			job.readExpectedLines(5, "ready")
			injectFault(c.Hosts[0])
			job.readExpectedLines(4, "survived")
			job.wait().expectFailure(t, 0, "weft: rank 0 on node0 was ")
			for _, line := range c.Hosts[0].Processes() {
				if !strings.HasPrefix(line, "sshd") {
					t.Errorf("the lost host still runs %q", line)
				}
			}
		})
	}
}

func TestALostHostIsReplacedOverSSH(t *testing.T) {
	_, weft := startSSHCluster(t, 3)
	got := weft("run --max-restarts 2 -n 4 --host node[0-2]:2", memberPath, "elastic", "lose:0,1").run()
	expectEveryRank(t, got, got.stdout, 4)
	if strings.Count(got.stderr, ") on node2\n") != 2 {
		t.Errorf("expected both replacements on the spare host, got %v", got)
	}
}

func TestMPICHProgramUnderWeftRun(t *testing.T) {
	program := filepath.Join(t.TempDir(), "sum")
	_, weft := startSSHCluster(t, 2)
	newCommand(t, "env", "MPICH_CC=cc", getMPIToolPath("mpich", "mpicc"), "-o", program,
		"-Wl,-rpath,"+getMPIToolPath("mpich", "../lib"), "testdata/mpi_sum.c").run().expectLines(t, "")

	weft("run -n 3", program).run().expectLines(t, "0 3 3", "1 3 3", "2 3 3")
	var expected []string
	for rank := range 5 {
		expected = append(expected, fmt.Sprint(rank, 10, 3-rank%2))
	}
	// UCX would take the hosts for one, since they share a kernel.
	weft("run -n 5 --host node0,node1 --map-by node -x UCX_TLS=tcp,self", program).run().expectLines(t, expected...)
}
