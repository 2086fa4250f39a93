//go:build cluster && linux

package main

import (
	"crypto/rand"
	"encoding/base64"
	"encoding/hex"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/weft/weft/internal/cluster"
)

// getMPIToolPath returns a program that .ci/cluster has installed.
func getMPIToolPath(library, name string) string {
	return filepath.Join(requireValue(os.UserCacheDir()), "weft-peers", library, "bin", name)
}

// runLauncher runs a launcher on the first host, with a secret in its environment in place of the word SECRET.
func runLauncher(t *testing.T, c *cluster.Cluster, line string, command ...string) jobResult {
	t.Helper()
	line = strings.Replace(line, "SECRET", "WEFT_SECRET="+rand.Text(), 1)
	job := newHostCommand(t, c.Hosts[0], "env", append(strings.Fields(line), command...)...)
	job.Env = append(job.Env, "TMPDIR=/run") // short, and exempt from the check that no file is left
	return job.run()
}

func TestSlurm(t *testing.T) {
	c := cluster.New(t, 2)
	c.StartSlurm()
	runLauncher(t, c, "srun --mpi=pmi2 -N 1 -n 2", rankPath, "spans-hosts").expectLines(t, "false", "false")
	runLauncher(t, c, "SECRET srun -N 2 -n 4", weftPath, "check").expectCheckPassed(t)
	runLauncher(t, c, "SECRET srun -N 1 -n 2", rankPath, "spans-hosts").expectLines(t, "false", "false")
	runLauncher(t, c, "srun --mpi=pmi2 -N 2 -n 5 -m cyclic", rankPath, "exchange").expectExchanged(t, 5)
	runLauncher(t, c, "srun --mpi=pmix -N 2 -n 4", weftPath, "check", "am").expectCheckPassed(t)
	runLauncher(t, c, "srun --mpi=pmi2 -n 1 sh -c", `"$0" spans-hosts && "$0" spans-hosts`, rankPath).expectLines(t, "false", "false")
	runLauncher(t, c, "srun --mpi=pmi2 -n 2 sh -c", `"$0" exchange && "$0" exchange`, rankPath).expectFailure(t, 1, "an earlier program")
	// With set -m, the shell runs its commands as an interactive one does.
	inShell := func(command string) jobResult {
		line := fmt.Sprintf(`srun --mpi=pmi2 -n 4 --pty bash -c '[ $SLURM_PROCID != 0 ] || { set -m; %s; true; }'`, command)
		return runLauncher(t, c, "SECRET script -qec", line, os.DevNull)
	}
	if got := inShell(weftPath + " check am"); !strings.Contains(got.stdout, `typed in the shell of "srun --pty"`) {
		t.Errorf("a command in an interactive task gave %v", got)
	}
	if got := inShell(weftPath + " check am -n 4"); !strings.Contains(got.stdout, "\npassed") {
		t.Errorf("a job in an interactive task gave %v", got)
	}
	runLauncher(t, c, "srun -n 4", weftPath, "check").expectFailure(t, 1, "one of 4 tasks", "WEFT_SECRET", "--mpi=pmi2")

	output := filepath.Join(t.TempDir(), "output")
	got := runLauncher(t, c, "sbatch --wait --output "+output, "../../examples/slurm/job.sbatch", weftPath, "check")
	got.stdout = string(requireValue(os.ReadFile(output)))
	got.expectCheckPassed(t)

	got = runLauncher(t, c, "SECRET sbatch --wait --output "+output, "../../examples/slurm/elastic.sbatch", memberPath, "elastic", "kill:0", "exit:1,3")
	expectEveryRank(t, got, string(requireValue(os.ReadFile(output))), 4)
	const laterStep = `export WEFT_JOB_ADDRESS=$SLURM_JOB_NODELIST:7401
		srun --mpi=pmi2 --overlap -n 2 "$@" & WEFT_JOIN=true srun --overlap -n 2 "$@" && wait $!`
	got = runLauncher(t, c, "SECRET salloc -N 2 sh -c", laterStep, "sh", memberPath, "elastic", "grow:2")
	expectEveryRank(t, got, got.stdout, 4)
}

// expectEveryRank checks that the scenario "elastic" has ended with a team of size ranks.
func expectEveryRank(t *testing.T, got jobResult, output string, size int) {
	t.Helper()
	for rank := range size {
		if got.status != 0 || strings.Count(output, fmt.Sprintf("%d/%d ", rank, size)) != 1 {
			t.Fatalf("got %v and the output %q, expected a line from each of %d ranks", got, output, size)
		}
	}
}

func TestMPICHLauncher(t *testing.T) {
	c := cluster.New(t, 2)
	c.StartSSH()
	mpiexec := getMPIToolPath("mpich", "mpiexec")
	runLauncher(t, c, mpiexec+" -n 4 -hosts node0:2,node1:2", weftPath, "check").expectCheckPassed(t)
	runLauncher(t, c, mpiexec+" -n 2", rankPath, "spans-hosts").expectLines(t, "false", "false")
	runLauncher(t, c, mpiexec+" -pmi-port -n 3", rankPath, "exchange").expectExchanged(t, 3)
	runLauncher(t, c, mpiexec+" -pmi-port -n 3 -hosts node0,node1", rankPath, "exchange").expectExchanged(t, 3)
	if got := runLauncher(t, c, mpiexec+" -n 2 -bind-to hwthread", rankPath, "placement"); strings.Count(got.stdout, "false") != 2 {
		t.Errorf("two ranks with a CPU each report that they are oversubscribed: %v", got)
	}
}

func TestTheSecretIsSealedInAnotherLaunchersStore(t *testing.T) {
	c := cluster.New(t, 2)
	c.StartSSH()
	file := filepath.Join(t.TempDir(), "packets")
	capture := newCommand(t, "sh", "-c", `exec tcpdump -Z root --immediate-mode -i "$0" -w "$1" 2>&1`, c.Bridge, file)
	capture.startStreaming()
	capture.lines.Scan() // it is listening
	got := runLauncher(t, c, getMPIToolPath("mpich", "mpiexec")+" -n 2 -hosts node0,node1", rankPath, "exchange")
	secret := requireValue(hex.DecodeString(got.expectExchanged(t, 2)))
	capture.signal(os.Interrupt)
	capture.wait()

	packets := string(requireValue(os.ReadFile(file)))
	if !strings.Contains(packets, "weft-secret-1") {
		t.Error("the capture missed the launcher's store")
	}
	if strings.Contains(packets, string(secret)) || strings.Contains(packets, base64.RawURLEncoding.EncodeToString(secret)) {
		t.Error("the secret crossed the network in plaintext")
	}
}

func TestOpenMPILauncher(t *testing.T) {
	c := cluster.New(t, 2)
	c.StartSSH()
	mpirun := getMPIToolPath("openmpi", "mpirun") + " --allow-run-as-root"
	runLauncher(t, c, mpirun+" -n 3 --oversubscribe", rankPath, "exchange").expectExchanged(t, 3)
	mpirunOnTwoHosts := mpirun + " -n 4 --host node0:2,node1:2"
	runLauncher(t, c, "SECRET "+mpirunOnTwoHosts+" -x WEFT_SECRET -x WEFT_COORDINATOR=node0", rankPath, "exchange").expectExchanged(t, 4)
	runLauncher(t, c, mpirunOnTwoHosts, rankPath, "exchange").expectFailure(t, 1, "pmix.Bootstrap()", "WEFT_COORDINATOR", "WEFT_SECRET")
	runLauncher(t, c, mpirunOnTwoHosts, weftPath, "check").expectCheckPassed(t)
}

// gVisor cannot punch holes in files, and its older versions have no namespace files.
func TestGVisor(t *testing.T) {
	runLauncher(t, cluster.New(t, 1), "runsc --root /run/runsc --ignore-cgroups --network=none do", weftPath, "check", "segment", "-n", "2").
		expectCheckPassed(t)
}

// startTasks starts a program on each host in turn, with the variables for its rank.
func startTasks(t *testing.T, hosts []*cluster.Host, variables func(rank int) []string, command ...string) (tasks []*testJob) {
	for rank, h := range hosts {
		task := newHostCommand(t, h, command[0], command[1:]...)
		task.Env = append(task.Env, variables(rank)...)
		task.startStreaming()
		tasks = append(tasks, task)
	}
	return tasks
}

// waitForTasks waits for tasks to succeed, and returns the first one's result.
func waitForTasks(t *testing.T, tasks []*testJob) jobResult {
	t.Helper()
	var output strings.Builder
	for tasks[0].lines.Scan() {
		fmt.Fprintln(&output, tasks[0].lines.Text())
	}
	for _, task := range tasks {
		task.wait().expectLines(t, "")
	}
	return jobResult{stdout: output.String()}
}

func addHostsEntry(t *testing.T, h *cluster.Host, line string) {
	if err := os.WriteFile(h.HostsFile, append([]byte(line+"\n"), requireValue(os.ReadFile(h.HostsFile))...), 0); err != nil {
		t.Fatal(err)
	}
}

// startPods starts the pods of a manifest in examples/kubernetes, and returns a function that restarts one.
func startPods(t *testing.T, name string, command ...string) (tasks []*testJob, restart func(index int)) {
	manifest := string(requireValue(os.ReadFile("../../examples/kubernetes/" + name)))
	field := func(pattern string) []string { return regexp.MustCompile(pattern).FindStringSubmatch(manifest)[1:] }
	variables := []string{field(`- name: (\w+)\s+valueFrom:\s+secretKeyRef`)[0] + "=" + rand.Text() + "\n"}
	for _, setting := range regexp.MustCompile(`- name: (\w+)\s+value: "(.*)"`).FindAllStringSubmatch(manifest, -1) {
		variables = append(variables, setting[1]+"="+setting[2])
	}
	job, subdomain := field(`kind: Job\s+metadata:\s+name: (\S+)`)[0], field(`subdomain: (\S+)`)[0]
	pods := cluster.New(t, requireValue(strconv.Atoi(field(`parallelism: (\d+)`)[0]))).Hosts
	tasks = make([]*testJob, len(pods))
	start := func(index int) {
		environment := append(slices.Clip(variables), fmt.Sprint("JOB_COMPLETION_INDEX=", index))
		tasks[index] = startTasks(t, pods[index:index+1], func(int) []string { return environment }, command...)[0]
	}
	for index, pod := range pods {
		pod.Run("hostname", fmt.Sprint(job, "-", index))
		start(index)
	}
	// A pod's name reaches the DNS only after it has started.
	for _, pod := range pods {
		entries := fmt.Sprintf("%s %s-0.%s", pods[0].IPv4, job, subdomain)
		for _, other := range pods {
			entries += fmt.Sprintf("\n%s %s", other.IPv4, subdomain)
		}
		addHostsEntry(t, pod, entries)
	}
	return tasks, start
}

func TestKubernetesManifest(t *testing.T) {
	tasks, _ := startPods(t, "job.yaml", weftPath, "check")
	waitForTasks(t, tasks).expectCheckPassed(t)
}

func TestKubernetesRestartsPodsOfARunningJob(t *testing.T) {
	tasks, restart := startPods(t, "elastic.yaml", "env", "HOST=", memberPath, "elastic", "kill:0,3")
	for _, index := range []int{3, 0} {
		tasks[index].wait()
		restart(index)
	}
	for index, task := range tasks {
		task.readExpectedLines(1, fmt.Sprintf("%d/4 :", index))
		task.wait().expectLines(t, "")
	}
}

func TestTorchrunEnvironment(t *testing.T) {
	hosts, secret := cluster.New(t, 2).Hosts, rand.Text()
	waitForTasks(t, startTasks(t, []*cluster.Host{hosts[0], hosts[0], hosts[1], hosts[1]}, func(rank int) []string {
		const common = "WORLD_SIZE=4 LOCAL_WORLD_SIZE=2 MASTER_ADDR=node0 MASTER_PORT=29500"
		return strings.Fields(fmt.Sprintf("RANK=%d LOCAL_RANK=%d WEFT_SECRET=%s %s", rank, rank%2, secret, common))
	}, weftPath, "check", "am")).expectCheckPassed(t)
}

func newManualEnvironment(size, first int, more string) func(int) []string {
	return func(i int) []string {
		return strings.Fields(fmt.Sprintf("WEFT_RANK=%d WEFT_SIZE=%d WEFT_COORDINATOR=node0:7400 WEFT_SECRET=0123456789abcdef %s",
			first+i, size, more))
	}
}

func TestUnusableOwnHostnameAndLateCoordinator(t *testing.T) {
	for name, own := range map[string]string{"loopback": "127.0.1.1 %s\n", "unknown": "# %s\n"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			hosts := cluster.New(t, 2).Hosts
			for _, h := range hosts {
				if err := os.WriteFile(h.HostsFile, fmt.Appendf(nil, own, h.Name), 0); err != nil {
					t.Fatal(err)
				}
			}
			addHostsEntry(t, hosts[1], hosts[0].IPv4.String()+" node0")
			early := startTasks(t, hosts, newManualEnvironment(3, 1, ""), weftPath, "check", "am")
			time.Sleep(5 * time.Second)
			coordinator := startTasks(t, hosts[:1], newManualEnvironment(3, 0, ""), weftPath, "check", "am")
			waitForTasks(t, append(coordinator, early...)).expectCheckPassed(t)
		})
	}
}

func TestWrongSecretIsReportedOnBothSides(t *testing.T) {
	c := cluster.New(t, 2)
	unauthorized := startTasks(t, c.Hosts[1:], newManualEnvironment(2, 1, "WEFT_SECRET=fedcba9876543210"), memberPath, "finish")[0]
	coordinator := startTasks(t, c.Hosts[:1], newManualEnvironment(2, 0, "WEFT_START_TIMEOUT=2s"), memberPath, "finish")[0]
	unauthorized.wait().expectFailure(t, 1, "node0:7400", "has a different secret")
	coordinator.wait().expectFailure(t, 1, "did not join within 2s", "had a different secret")
	c.RequireIdle(0)
}

func TestRanksOutliveTheCoordinator(t *testing.T) {
	hosts := cluster.New(t, 5).Hosts
	tasks := startTasks(t, hosts, newManualEnvironment(5, 0, ""), memberPath, "survive")
	for _, task := range tasks {
		task.readExpectedLines(1, "ready")
	}
	hosts[0].Kill()
	tasks[0].wait().expectFailure(t, -1)
	if got := waitForTasks(t, tasks[1:]); got.stdout != "survived\n" {
		t.Errorf("got %v", got)
	}
}
