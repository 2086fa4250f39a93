package main

import (
	"fmt"
	"net"
	"slices"
	"strings"
	"testing"
)

func runElasticJob(t *testing.T, flags, actions string) jobResult {
	job := newJob(t, buildMockHostArgs(t, flags, append([]string{memberPath, "elastic"}, strings.Fields(actions)...)...)...)
	job.Env = append(job.Env, "HOST=here")
	return job.run()
}

// expectOutput checks the status and stdout, and that stderr has each of messages.
func (r jobResult) expectOutput(t *testing.T, status int, lines []string, messages ...string) {
	t.Helper()
	isExpected := r.status == status && slices.Equal(r.getSortedLines(), lines)
	for _, message := range messages {
		isExpected = isExpected && strings.Contains(r.stderr, message)
	}
	if !isExpected {
		t.Errorf("got %v, expected status %d, the lines %q and the messages %q", r, status, lines, messages)
	}
}

func TestReplacedRanksDoNotFailTheJob(t *testing.T) {
	t.Parallel()
	runElasticJob(t, "-n 3 --max-restarts 4 --tag-output", "kill:0 exit:0,2 kill:1").expectOutput(t, 0,
		[]string{"[0] 0/3 here:0", "[1] 1/3 here:1", "[2] 2/3 here:2"}, "starting rank 0 (job rank 3) on ", "exited with status 3")
}

func TestSurvivorsShareTheErrorWhenNoRestartIsLeft(t *testing.T) {
	t.Parallel()
	const refusal = "weft: Replace: no new process is available: 2 ranks need a restart, and weft run --max-restarts 2 has 1 left"
	result := runElasticJob(t, "-n 4 --max-restarts 2", "kill:3 exit:0,1")
	result.expectOutput(t, 3, []string{"0/2 here:2", "1/2 here:3", refusal, refusal})
	if strings.Count(result.stderr, "starting rank") != 1 {
		t.Errorf("expected one new process, got %v", result)
	}
}

func TestGrowStartsProcessesOnTheEmptiestHosts(t *testing.T) {
	t.Parallel()
	runElasticJob(t, "-n 1", "grow:2").expectOutput(t, 0, []string{"0/3 here:0", "1/3 here:1", "2/3 here:2"})
	runElasticJob(t, "-n 2 --host a,b,refusing,c:2", "grow:2").expectOutput(t, 0,
		[]string{"0/4 a:0", "1/4 b:0", "2/4 c:0", "3/4 c:1"}, "cannot start ranks on refusing")
	const refusal = "weft: Grow: no new process is available: no listed host can take another rank: " +
		"a has its limit of 1 ranks; b has its limit of 1 ranks"
	runElasticJob(t, "-ppn 1 --host a,b", "grow:1").expectOutput(t, 0, []string{"0/2 a:0", "1/2 b:0", refusal, refusal})
}

func TestAReplacementMovesOnlyIfItsHostIsLost(t *testing.T) {
	t.Parallel()
	runElasticJob(t, "-n 3 --host a,b:2,c --max-restarts 2", "kill:1 lose:0").expectOutput(t, 0,
		[]string{"0/3 c:0", "1/3 b:0", "2/3 b:1"}, "rank 0 on a was lost with its host")
}

func TestANewcomerThatFailsAtOnceIsAnErrorOfGrow(t *testing.T) {
	t.Parallel()
	script := fmt.Sprintf(`[ $PMI_RANK = 1 ] && exit 9; exec %s elastic grow:1`, memberPath)
	result := runWeft(t, "run", "-n", "1", "sh", "-c", script)
	if result.status != 0 || !strings.Contains(result.stdout, "Grow: no new process is available: rank 1 (job rank 1) on ") ||
		!strings.Contains(result.stdout, "exited with status 9") {
		t.Errorf("got %v, expected status 0 and an error from Grow that gives the newcomer's status", result)
	}
}

func TestAnExecErrorOfANewcomerDoesNotEndTheJob(t *testing.T) {
	t.Parallel()
	script := fmt.Sprintf("#!/bin/sh\nprintf '\\0' >$0.new; chmod +x $0.new; mv $0.new $0; exec %s elastic grow:1\n", memberPath)
	path := writeFiles(t, "program", script) + "/program"
	makeExecutable(t, path)
	result := runWeft(t, buildMockHostArgs(t, "-n 1 --host a", path)...)
	if result.status != 0 || !strings.Contains(result.stdout, "no listed host can take another rank: rank 1 (job rank 1) on a was not started: ") {
		t.Errorf("got %v, expected status 0 and an error from Grow that names the host", result)
	}
}

func TestMaxRestartsWithAJobAddressIsRejected(t *testing.T) {
	t.Parallel()
	const setting, expected = "WEFT_JOB_ADDRESS=127.0.0.1:1", "--max-restarts cannot be used with WEFT_JOB_ADDRESS"
	runWeft(t, "run", "-n", "1", "--max-restarts", "1", "-x", setting, "true").expectFailure(t, 2, expected)
	job := newJob(t, "run", "-n", "1", "--max-restarts", "1", "true")
	job.Env = append(job.Env, setting)
	job.run().expectFailure(t, 2, expected)
}

// pod starts processes as an indexed Kubernetes Job does.
type pod struct {
	t   *testing.T
	env []string
}

func newPodTemplate(t *testing.T, size int) pod {
	var addresses []string
	for range 2 {
		listener := requireValue(net.Listen("tcp", "127.0.0.1:0"))
		defer listener.Close() //nolint:errcheck // it only reserves a port
		addresses = append(addresses, listener.Addr().String())
	}
	return pod{t, []string{
		fmt.Sprint("WEFT_SIZE=", size), "WEFT_COORDINATOR=" + addresses[0], "WEFT_JOB_ADDRESS=" + addresses[1],
		"WEFT_SECRET=a secret of the test's own", "HOST=",
	}}
}

func (p pod) start(actions string, env ...string) *testJob {
	job := newCommand(p.t, memberPath, append([]string{"elastic"}, strings.Fields(actions)...)...)
	job.Env = slices.Concat(job.Env, p.env, env)
	job.start()
	return job
}

func TestRestartedPodsTakeTheirOwnIndexes(t *testing.T) {
	t.Parallel()
	const actions = "kill:0,2"
	template := newPodTemplate(t, 4)
	var pods []*testJob
	for index := range 4 {
		pods = append(pods, template.start(actions, fmt.Sprint("JOB_COMPLETION_INDEX=", index)))
	}
	for _, index := range []int{2, 0} {
		pods[index].wait()
		pods[index] = template.start(actions, fmt.Sprint("JOB_COMPLETION_INDEX=", index))
	}
	for index, pod := range pods {
		pod.wait().expectLines(t, fmt.Sprintf("%d/4 :", index))
	}
}

func TestRestartedSlurmTasksTakeTheirOwnIndexes(t *testing.T) {
	t.Parallel()
	const size, actions = 5, "kill:1,2,3,4"
	template := newPodTemplate(t, size)
	var tasks []*testJob
	for index := range size {
		tasks = append(tasks, template.start(actions, fmt.Sprint("WEFT_RANK=", index)))
	}
	for index := size - 1; index > 0; index-- {
		tasks[index].wait()
		tasks[index] = template.start(actions, "WEFT_JOIN=true", "WEFT_SIZE=", "SLURM_STEP_NUM_TASKS=5", fmt.Sprint("SLURM_PROCID=", index))
	}
	for index, task := range tasks {
		task.wait().expectLines(t, fmt.Sprintf("%d/%d :", index, size))
	}
}

func TestAProcessThatJoinsElsewhereReportsItsOwnStall(t *testing.T) {
	t.Parallel()
	template := newPodTemplate(t, 1)
	first := template.start("grow:1 report:1")
	job := newJob(t, "run", "-n", "1", memberPath, "elastic", "grow:1", "report:1")
	job.Env = slices.Concat(job.Env, template.env[2:], []string{"WEFT_JOIN=true"})
	if result := job.run(); result.status != 0 || !strings.Contains(result.stdout, "is not waiting in weft") {
		t.Errorf("got %v, expected the state of the process", result)
	}
	first.wait().expectLines(t, "0/2 :")
}

func TestAProcessJoinsWithTheAddressAndTheSecret(t *testing.T) {
	t.Parallel()
	template := newPodTemplate(t, 1)
	first := template.start("grow:2")
	template.start("grow:2", "WEFT_JOIN=true", "WEFT_SECRET=another secret, as long").wait().expectFailure(t, 1, "has a different secret")
	second, third := template.start("grow:2", "WEFT_JOIN=true"), template.start("grow:2", "WEFT_JOIN=true")
	first.wait().expectLines(t, "0/3 :")
	if output := second.wait().stdout + third.wait().stdout; output != "1/3 :\n2/3 :\n" && output != "2/3 :\n1/3 :\n" {
		t.Errorf("the new processes printed %q, expected ranks 1 and 2", output)
	}
}

func TestSurvivorsShareTheErrorWhenNoProcessComes(t *testing.T) {
	t.Parallel()
	template := newPodTemplate(t, 1)
	job := newJob(t, "run", "-n", "3", "--keep-going", memberPath, "elastic", "kill:0")
	job.Env = slices.Concat(job.Env, template.env[2:], []string{"WEFT_START_TIMEOUT=100ms"})
	_, address, _ := strings.Cut(template.env[2], "=")
	refusal := "weft: Replace: no new process is available: 0 of 1 came to " + address + " within 100ms (WEFT_START_TIMEOUT)"
	job.run().expectOutput(t, 0, []string{"0/2 :1", "1/2 :2", refusal, refusal})

	late := template.start("", "WEFT_JOIN=true", "WEFT_START_TIMEOUT=50ms")
	late.wait().expectFailure(t, 1, "no team admitted this process at "+address)
}
