//go:build cluster && linux

package cluster

import (
	"crypto/rand"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"
)

const slurmConfig = `ClusterName=test
SlurmctldHost=node0
SlurmUser=root
AuthInfo=socket=%[1]s/munge
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0
StateSaveLocation=%[1]s
SlurmdSpoolDir=%[1]s/%%n
TmpFS=%[1]s/%%n
SlurmctldPidFile=%[1]s/controller.pid
SlurmdPidFile=%[1]s/%%n.pid
SlurmctldLogFile=%[1]s/controller.log
SlurmdLogFile=%[1]s/%%n.log
NodeName=node[0-%[2]d] CPUs=8
PartitionName=all Nodes=ALL Default=YES State=UP
`

// StartSlurm makes the hosts a Slurm cluster with 8 slots on each, so that srun
// and sbatch work from any of them. It needs Slurm's daemons and MUNGE.
func (c *Cluster) StartSlurm() {
	c.tb.Helper()
	dir := c.tb.TempDir()
	for _, h := range c.Hosts {
		c.tb.Cleanup(h.Kill) // before dir is removed
	}
	joinPath := func(name string) string { return filepath.Join(dir, name) }
	c.requireNoError(os.WriteFile(joinPath("key"), []byte(rand.Text()+rand.Text()), 0o600))
	c.requireNoError(os.WriteFile(joinPath("slurm.conf"), fmt.Appendf(nil, slurmConfig, dir, len(c.Hosts)-1), 0o600))
	for _, h := range c.Hosts {
		h.Run("mount", "--bind", dir, "/etc/slurm")
	}

	head := c.Hosts[0]
	head.Run("munged", "--force", "--key-file", joinPath("key"), "--socket", joinPath("munge"),
		"--pid-file", joinPath("munge.pid"), "--log-file", joinPath("munge.log"), "--seed-file", joinPath("munge.seed"))
	head.Run("slurmctld")
	for _, h := range c.Hosts {
		h.Run("slurmd")
	}
	deadline := time.Now().Add(time.Minute)
	for strings.TrimSpace(head.Run("sinfo", "--noheader", "--format=%t")) != "idle" {
		time.Sleep(100 * time.Millisecond)
		if time.Now().After(deadline) {
			c.tb.Fatalf("Slurm did not start:\n%s", head.Run("sh", "-c", `tail "$0"/*.log`, dir))
		}
	}
}
