package bootstrap

import (
	"cmp"
	"errors"
	"fmt"
	"hash/crc32"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/weft/weft/internal/hostlist"
	"github.com/weft/weft/internal/pmi"
)

// EnvSize gives the number of ranks. The value 1 overrides any launcher.
const EnvSize = "WEFT_SIZE"

// Other variables that the user sets where the launcher serves no PMI.
const (
	envRank         = "WEFT_RANK"
	envCoordinator  = "WEFT_COORDINATOR"
	envSecret       = "WEFT_SECRET"
	envSecretFile   = "WEFT_SECRET_FILE"
	envStartTimeout = "WEFT_START_TIMEOUT"
)

const (
	envOpenMPISize = "OMPI_COMM_WORLD_SIZE"
	envPodIndex    = "JOB_COMPLETION_INDEX"
	envSlurmSize   = "SLURM_STEP_NUM_TASKS"
)

// shellHint is for a command in an interactive shell that is itself a task.
const shellHint = `start a job from an interactive shell with "weft run" or srun, or run one rank with ` + EnvSize + "=1"

// task is what the environment of a launcher without PMI-1 says about this process.
type task struct {
	rankVariable, sizeVariable string
	localRankVariables         []string
	hint                       string // another way to start the job, if there is one

	singleHost, multipleHosts bool   // neither, if the launcher does not specify it
	firstHost                 string // where rank 0 runs, if known
	jobID                     string // distinguishes jobs that share a secret
	portOffset                int    // differs between jobs that are likely to run concurrently
	sessionDir                string // a directory that the launcher made for the job on this host

	isTorch, hasPMIxServer bool
	// isSlurmShellCommand is set if the task is an interactive shell, whose commands the other tasks do not run.
	isSlurmShellCommand bool
}

// findTask describes this process by the user's variables, or else by those of the innermost launcher.
func findTask() (task, bool) {
	launched, found := findLauncherTask()
	if !isSet(EnvSize) && !isSet(envRank) && found {
		return launched, true
	}
	t := task{rankVariable: envRank, sizeVariable: EnvSize, localRankVariables: []string{pmi.EnvLocalRank}}
	switch {
	case isSet(envRank):
	case isSet(envPodIndex):
		t.rankVariable = envPodIndex
	case launched.sizeVariable == EnvSize:
		return launched, true
	}
	return t, isSet(EnvSize) || isSet(envRank) || isSet(envCoordinator)
}

// findLauncherTask tests for inner launchers first. SLURM_NTASKS indicates none: a batch script, which is a single process,
// has it too. For a launcher that gives no size, sizeVariable is EnvSize.
func findLauncherTask() (task, bool) {
	switch {
	case isUnderTorch():
		return readTorchTask(), true
	case isSet(envOpenMPISize):
		return readOpenMPITask(), true
	case isSet("FLUX_TASK_RANK"):
		return newPMITask("FLUX_TASK_RANK", "FLUX_JOB_SIZE", "FLUX_JOB_ID"), true
	case isSet("MV2_COMM_WORLD_RANK"):
		return newPMITask("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", ""), true
	case isSet(pmi.EnvSize) && !isSlurmPMI():
		t := newPMITask(pmi.EnvRank, pmi.EnvSize, "PALS_APID")
		t.hint = "PMI would need no settings, but the task runs without PMI_FD, which a wrapper may have removed"
		return t, true
	case isSet(envPMIxRank) && !isUnderSlurmPMIx():
		return newPMITask(envPMIxRank, EnvSize, envPMIxNamespace), true
	case isSet(envSlurmSize):
		return readSlurmTask(), true
	case isSet(envPodIndex):
		return task{rankVariable: envPodIndex, sizeVariable: EnvSize}, true
	}
	for _, rankVariable := range []string{"PALS_RANKID", "ALPS_APP_PE", envPMIxRank, pmi.EnvRank} {
		if isSet(rankVariable) {
			return newPMITask(rankVariable, EnvSize, "PALS_APID"), true
		}
	}
	return task{}, false
}

// checkNotInLargerJob is for a task whose size is 1. If its variables may have leaked into a larger job of another
// launcher, it returns an error: the environment does not say which of the two started the other.
func (t task) checkNotInLargerJob() error {
	inheritedSocket := isSet(pmi.EnvFD) && pmi.Inherited(getEnvIntOrZero(pmi.EnvFD))
	mayHaveLeaked := t.isTorch || t.sizeVariable == pmi.EnvSize && !inheritedSocket
	if !mayHaveLeaked {
		return nil
	}
	// Each variable has at most this value in a job of one task. Some launchers give only a rank.
	for _, other := range []struct {
		variable string
		maxValue int
	}{
		{envOpenMPISize, 1}, {"FLUX_JOB_SIZE", 1}, {"MV2_COMM_WORLD_SIZE", 1}, {pmi.EnvSize, 1}, {envSlurmSize, 1},
		{envPMIxRank, 0}, {"PALS_RANKID", 0}, {"ALPS_APP_PE", 0},
	} {
		if value := getEnvIntOrZero(other.variable); value > other.maxValue {
			return fmt.Errorf("%s=1 says that this task is alone, but %s=%d that it is one of several: "+
				"unset the outer launcher's variables, or set %s=1 for a single-rank job", t.sizeVariable, other.variable, value, EnvSize)
		}
	}
	return nil
}

// newPMITask returns the task of a launcher that is meant for some version of PMI, and says nothing about hosts.
func newPMITask(rankVariable, sizeVariable, jobVariable string) task {
	t := task{rankVariable: rankVariable, sizeVariable: sizeVariable, localRankVariables: pmiLocalRankVariables}
	t.hasPMIxServer = isSet(envPMIxRank) && (rankVariable == envPMIxRank || !isUnderSlurmPMIx())
	t.setJobID(os.Getenv(jobVariable))
	return t
}

// isSlurmPMI reports whether PMI_SIZE was set by a plugin of Slurm, such as pmi2 or cray_shasta, and not by an inner launcher.
func isSlurmPMI() bool {
	return os.Getenv(pmi.EnvSize) == os.Getenv(envSlurmSize) && !isSet(pmi.EnvSocket) && !isSet("MPI_LOCALNRANKS")
}

func isUnderTorch() bool { return isSet("RANK") && isSet("WORLD_SIZE") }

func readTorchTask() task {
	t := task{
		rankVariable: "RANK", sizeVariable: "WORLD_SIZE", localRankVariables: []string{"LOCAL_RANK"},
		firstHost:  os.Getenv("MASTER_ADDR"),
		jobID:      "torch " + os.Getenv("MASTER_PORT") + " " + os.Getenv("TORCHELASTIC_RESTART_COUNT"),
		portOffset: getEnvIntOrZero("MASTER_PORT"),
		isTorch:    true,
	}
	// In a Kubeflow pod that runs no torchrun, RANK counts pods but WORLD_SIZE does not.
	if !isSet("LOCAL_RANK") && getEnvIntOrZero("PET_NNODES") > 0 {
		t.sizeVariable = "PET_NNODES"
	}
	t.setLocality(getEnvIntOrZero("LOCAL_WORLD_SIZE"), getEnvIntOrZero(t.sizeVariable))
	return t
}

func readOpenMPITask() task {
	t := task{
		rankVariable: "OMPI_COMM_WORLD_RANK", sizeVariable: envOpenMPISize, localRankVariables: []string{"OMPI_COMM_WORLD_LOCAL_RANK"},
		hint:       `pass variables with mpirun's -x, or start the program with "weft run"`,
		sessionDir: os.Getenv("PMIX_SERVER_TMPDIR"),

		hasPMIxServer: isSet(envPMIxRank),
	}
	t.setJobID(os.Getenv(envPMIxNamespace))
	t.setLocality(getEnvIntOrZero("OMPI_COMM_WORLD_LOCAL_SIZE"), getEnvIntOrZero(envOpenMPISize))
	return t
}

func readSlurmTask() task {
	const portsPerJob = 101
	t := task{
		rankVariable: "SLURM_PROCID", sizeVariable: envSlurmSize, localRankVariables: []string{"SLURM_LOCALID"},
		hint:       `or use "srun --mpi=pmi2", which needs no settings`,
		jobID:      "slurm " + os.Getenv("SLURM_JOB_ID") + "." + os.Getenv("SLURM_STEP_ID"),
		portOffset: getEnvIntOrZero("SLURM_JOB_ID")*portsPerJob + getEnvIntOrZero("SLURM_STEP_ID"),
	}
	t.hasPMIxServer = isSet(envPMIxRank) && strings.HasSuffix(os.Getenv(envPMIxNamespace), "."+os.Getenv("SLURM_STEP_ID"))
	if isSet("SLURM_PTY_PORT") {
		t.hint += "; " + shellHint
		// The task leads the terminal's session, and a shell with job control gives each command a process group.
		session, _ := unix.Getsid(0)
		t.isSlurmShellCommand = session == getEnvIntOrZero("SLURM_TASK_PID") && session != unix.Getpgrp() && !isSet(envPort)
	}
	if hosts, err := hostlist.Parse(os.Getenv("SLURM_STEP_NODELIST")); err == nil {
		t.firstHost = hosts[0].Name
		t.singleHost, t.multipleHosts = len(hosts) == 1, len(hosts) > 1
	}
	return t
}

func (t *task) setJobID(id string) {
	t.jobID, t.portOffset = id, int(crc32.ChecksumIEEE([]byte(id))%portCount)
}

func (t *task) setLocality(localRankCount, size int) {
	t.singleHost, t.multipleHosts = localRankCount == size, localRankCount > 0 && localRankCount < size
}

func (t task) newUnknownSizeError() error {
	text := "this process is part of a job of unknown size"
	if isSet(t.rankVariable) {
		text += fmt.Sprintf(" (%s=%s)", t.rankVariable, os.Getenv(t.rankVariable))
	}
	return fmt.Errorf("%s: set %s to the number of ranks, or %s=1 for a single-rank job", text, t.sizeVariable, EnvSize)
}

// newMissingSettingsError names the variables that the user must set.
func (t task) newMissingSettingsError(size int, missing []string) error {
	text := fmt.Sprintf("%s says that this is one of %d tasks, but they cannot exchange addresses: set %s",
		t.sizeVariable, size, strings.Join(missing, " and "))
	if t.hint != "" {
		text += "; " + t.hint
	}
	return errors.New(text)
}

// countLocalPMIRanks returns how many ranks of a job under another PMI launcher are
// on this host, or 0 if that is unknown.
func countLocalPMIRanks(size int) int {
	if count := getEnvIntOrZero("MPI_LOCALNRANKS"); count > 0 {
		return count
	}
	if size == 1 || getEnvIntOrZero("FLUX_JOB_NNODES") == 1 {
		return size
	}
	if isSet("FLUX_JOB_NNODES") {
		return 0
	}
	// Slurm writes 2, 2, 2 and 1 tasks as "2(x3),1".
	node := getEnvIntOrZero("SLURM_NODEID")
	for run := range strings.SplitSeq(os.Getenv("SLURM_STEP_TASKS_PER_NODE"), ",") {
		tasks, repeats, _ := strings.Cut(strings.TrimSuffix(run, ")"), "(x")
		nodes, _ := strconv.Atoi(cmp.Or(repeats, "1"))
		node -= nodes
		if node < 0 {
			count, _ := strconv.Atoi(tasks)
			return count
		}
	}
	return 0
}

// pmiLocalRankVariables are those of Hydra, Flux, MVAPICH, PALS and Slurm. Slurm's is last, since srun may have started the others.
var pmiLocalRankVariables = []string{
	"MPI_LOCALRANKID", "FLUX_TASK_LOCAL_ID", "MV2_COMM_WORLD_LOCAL_RANK", "PALS_LOCAL_RANKID", "SLURM_LOCALID",
}

// readLocalRank returns the first of variables that holds a number. Otherwise it returns rank, which
// spreads a host's ranks over its NICs too if they are consecutive.
func readLocalRank(rank int, variables ...string) int {
	for _, variable := range variables {
		if localRank, err := parseEnvInt(variable); err == nil {
			return localRank
		}
	}
	return rank
}
