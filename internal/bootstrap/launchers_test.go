package bootstrap

import (
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"testing"
)

const (
	withSecret       = " WEFT_SECRET=0123456789abcdef"
	underSrun        = "SLURM_JOB_ID=10 SLURM_STEP_ID=2 SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=3 SLURM_STEP_NODELIST="
	torchrun         = "RANK=2 WORLD_SIZE=4 LOCAL_RANK=0 MASTER_ADDR=head MASTER_PORT=29500 LOCAL_WORLD_SIZE="
	openMPIOnOneHost = "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_SIZE=2 PMIX_SERVER_TMPDIR="
)

func TestLaunchersWithoutPMI(t *testing.T) {
	session := t.TempDir()
	for settings, expected := range map[string]string{
		underSrun + "n[07-08]" + withSecret:                                               "3/4 n07:21012 true",
		underSrun + "n07" + withSecret:                                                    "3/4 127.0.0.1:21012 false",
		underSrun + "a,b WEFT_COORDINATOR=[fd00::1]:7" + withSecret:                       "3/4 [fd00::1]:7 true",
		underSrun + "a,b WEFT_COORDINATOR=fd00::1" + withSecret:                           "3/4 [fd00::1]:21012 true",
		underSrun + "a,b PMI_RANK=3 PMI_SIZE=4 PALS_RANKID=3" + withSecret:                "3/4 a:21012 true",
		"PALS_RANKID=3 WEFT_SIZE=4 WEFT_COORDINATOR=a:7" + withSecret:                     "3/4 a:7 true",
		"FLUX_TASK_RANK=1 FLUX_JOB_SIZE=2 WEFT_COORDINATOR=a:7 " + underSrun + withSecret: "1/2 a:7 true",
		torchrun + "2" + withSecret:                                                       "2/4 head:22500 true",
		torchrun + "4" + withSecret:                                                       "2/4 127.0.0.1:22500 false",
		torchrun + "2 PMI_FD=900 PMI_SIZE=2 " + underSrun + "a,b" + withSecret:            "2/4 head:22500 true",
		"RANK=1 WORLD_SIZE=8 PET_NNODES=2 MASTER_ADDR=pod" + withSecret:                   "1/2 pod:20000 true",
		"JOB_COMPLETION_INDEX=5 WEFT_SIZE=6 WEFT_COORDINATOR=job-0.job:7" + withSecret:    "5/6 job-0.job:7 true",
		"WEFT_RANK=1 WEFT_SIZE=2 WEFT_COORDINATOR=localhost:7" + withSecret:               "1/2 127.0.0.1:7 false",
		openMPIOnOneHost + session:                                                        "1/2 " + session + "/weft/socket false",
	} {
		setenv(t, settings)
		job, err := Discover(t.Context(), nil)
		if err != nil {
			t.Errorf("%s: %v", settings, err)
			continue
		}
		got := fmt.Sprint(job.Rank(), "/", job.Size(), " ", job.(*coordinatedJob).config.address, " ", job.MaySpanHosts())
		if got != expected {
			t.Errorf("%s: got %s, expected %s", settings, got, expected)
		}
	}
}

func TestLocalRankIsThatOfTheInnermostLauncher(t *testing.T) {
	const underOuterSrun = " SLURM_LOCALID=7 WEFT_COORDINATOR=a" + withSecret
	for settings, expected := range map[string]int{
		underSrun + "a,b SLURM_STEP_NUM_TASKS=16": 7,
		torchrun + "2": 0,
		openMPIOnOneHost + " OMPI_COMM_WORLD_LOCAL_RANK=0": 0,
		"PMI_RANK=5 PMI_SIZE=8 MPI_LOCALRANKID=1":          1,
		"PMI_RANK=5 PMI_SIZE=8 FLUX_TASK_LOCAL_ID=2":       2,
		"WEFT_RANK=5 WEFT_SIZE=8 WEFT_LOCAL_RANK=1":        1,
		"WEFT_RANK=5 WEFT_SIZE=8":                          5,
	} {
		setenv(t, settings+underOuterSrun)
		if job, err := Discover(t.Context(), nil); err != nil {
			t.Errorf("%s: %v", settings, err)
		} else if job.LocalRank() != expected {
			t.Errorf("%s: got %d, expected %d", settings, job.LocalRank(), expected)
		}
	}
}

func TestSingleRankJobs(t *testing.T) {
	for _, settings := range []string{
		"", "SLURM_NTASKS=4 SLURM_PROCID=0 WORLD_SIZE=4", "SLURM_STEP_NUM_TASKS=1",
		"JOB_COMPLETION_INDEX=3 WEFT_SIZE=1", "PMI_FD=900 PMI_SIZE=2 WEFT_SIZE=1", "PMI_FD=900 PMI_RANK=0 PMI_SIZE=1",
		"RANK=0 WORLD_SIZE=1 JOB_COMPLETION_INDEX=3 SLURM_STEP_NUM_TASKS=1", "RANK=0 WORLD_SIZE=1 OMPI_COMM_WORLD_SIZE=4 WEFT_SIZE=1",
		"OMPI_COMM_WORLD_SIZE=1 " + underSrun, "PMI_FD=2 PMI_RANK=0 PMI_SIZE=1 " + underSrun,
	} {
		setenv(t, settings)
		job, err := Discover(t.Context(), nil)
		if err != nil || job.Size() != 1 || job.Rank() != 0 || job.Oversubscribed() || job.MaySpanHosts() {
			t.Errorf("%q: got %v, %v; expected a job of one", settings, job, err)
		}
	}
}

func TestOuterJobOfOneDoesNotHideALargerJob(t *testing.T) {
	for settings, expected := range map[string][]string{
		"RANK=0 WORLD_SIZE=1 " + openMPIOnOneHost:       {"WORLD_SIZE=1", "OMPI_COMM_WORLD_SIZE=2", "WEFT_SIZE=1"},
		"RANK=0 WORLD_SIZE=1 PMIX_RANK=2":               {"WORLD_SIZE=1", "PMIX_RANK=2"},
		"RANK=0 WORLD_SIZE=1 " + underSrun:              {"WORLD_SIZE=1", "SLURM_STEP_NUM_TASKS=4"},
		"PMI_FD=900 PMI_RANK=0 PMI_SIZE=1 " + underSrun: {"PMI_SIZE=1", "SLURM_STEP_NUM_TASKS=4"},
	} {
		setenv(t, settings)
		_, err := Discover(t.Context(), nil)
		expectError(t, err, expected...)
	}
}

func TestInvalidSettingsAreReported(t *testing.T) {
	publicDir := t.TempDir()
	if err := os.Mkdir(filepath.Join(publicDir, "weft"), 0o755); err != nil {
		t.Fatal(err)
	}
	const pair = "WEFT_RANK=0 WEFT_SIZE=2 WEFT_COORDINATOR=a"
	for settings, expected := range map[string][]string{
		underSrun + "a,b":                                         {"one of 4 tasks", "set WEFT_SECRET", "--mpi=pmi2"},
		"OMPI_COMM_WORLD_SIZE=4":                                  {"set WEFT_COORDINATOR", "and WEFT_SECRET", "-x"},
		openMPIOnOneHost + publicDir:                              {"not a private directory"},
		underSrun + "a,b WEFT_COORDINATOR=127.0.0.1" + withSecret: {"where all can reach rank 0"},
		"PMI_SIZE=4":                                              {"without PMI_FD"},
		"JOB_COMPLETION_INDEX=0":                                  {"set WEFT_SIZE"},
		"WEFT_COORDINATOR=a:1" + withSecret:                       {"set WEFT_SIZE"},
		pair + " WEFT_RANK=" + withSecret:                         {`WEFT_RANK is ""`},
		pair + " WEFT_RANK=2" + withSecret:                        {"rank 2 is not in a job of 2"},
		pair + ":0" + withSecret:                                  {"port from 1 to 65535"},
		pair + " WEFT_SECRET=short":                               {"has 5 bytes"},
		pair + " WEFT_SECRET_FILE=/missing":                       {"WEFT_SECRET_FILE", "no such file"},
		pair + " WEFT_SECRET_FILE=/dev/zero":                      {"more than 65536 bytes"},
		pair + " WEFT_SECRET_FILE=/a" + withSecret:                {"both set"},
		pair + " WEFT_START_TIMEOUT=5" + withSecret:               {`WEFT_START_TIMEOUT is "5"`},
		"PMIX_RANK=0 PMIX_NAMESPACE=job":                          {"pmix.Bootstrap()", "PMIX_RANK=0", "WEFT_SIZE=1"},
		"PALS_RANKID=3 PALS_LOCAL_SIZE=12":                        {"unknown size (PALS_RANKID=3)", "set WEFT_SIZE"},
		"ALPS_APP_PE=0":                                           {"unknown size (ALPS_APP_PE=0)"},
		"PMI_RANK=1":                                              {"unknown size (PMI_RANK=1)"},
		"FLUX_TASK_RANK=3 FLUX_JOB_SIZE=8":                        {"one of 8 tasks", "WEFT_SECRET"},
		"MV2_COMM_WORLD_RANK=3 MV2_COMM_WORLD_SIZE=8":             {"one of 8 tasks"},
		underSrun + "a SLURM_PTY_PORT=1":                          {`"weft run"`, "WEFT_SIZE=1"},
		"PMI_FD=900 PMI_RANK=0 PMI_SIZE=2":                        {"a wrapper", "has closed"},
		"PMI_PORT=localhost:1":                                    {`PMI_ID is ""`},
		"PMI_FD=x PMI_RANK=0 PMI_SIZE=2":                          {`PMI_FD is "x"`},
		"PMI_FD=900 PMI_SIZE=2":                                   {`PMI_RANK is ""`},
		"PMI_FD=900 PMI_RANK=2 PMI_SIZE=2":                        {"rank 2 is not in a job of 2"},
	} {
		setenv(t, settings)
		_, err := Discover(t.Context(), nil)
		expectError(t, err, expected...)
	}
}

func TestCountLocalPMIRanks(t *testing.T) {
	for settings, expected := range map[string]int{
		"":                  0,
		"FLUX_JOB_NNODES=1": 7,
		"MPI_LOCALNRANKS=3 SLURM_STEP_TASKS_PER_NODE=1":    3,
		"SLURM_STEP_TASKS_PER_NODE=2(x3),1 SLURM_NODEID=2": 2,
		"SLURM_STEP_TASKS_PER_NODE=2(x3),1 SLURM_NODEID=3": 1,
	} {
		setenv(t, settings)
		if countLocalPMIRanks(7) != expected {
			t.Errorf("%q: got %d, expected %d", settings, countLocalPMIRanks(7), expected)
		}
	}
}

func TestOnlyLocalRanksCountTowardOversubscription(t *testing.T) {
	setenv(t, "SLURM_CPUS_ON_NODE=1")
	hosts := make([]string, runtime.NumCPU()+2)
	hosts[0] = "other"
	for host, expected := range map[string]bool{"other": false, "": true} {
		job := &coordinatedJob{request: joinRequest{Host: host}}
		job.response.Store(&joinResponse{Hosts: hosts})
		if job.Oversubscribed() != expected {
			t.Errorf("on host %q, Oversubscribed is %v", host, !expected)
		}
	}
}
