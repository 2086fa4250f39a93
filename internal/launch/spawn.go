package launch

import (
	"os"
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/weft/weft/internal/observe"
	"github.com/weft/weft/internal/pmi"
	"github.com/weft/weft/internal/topology"
)

// pmiDescriptor is where a rank finds its PMI socket: a number that every shell
// can name, but that wrapper scripts rarely use for themselves.
const pmiDescriptor = 8

// spawner starts ranks, and holds the settings that they share.
type spawner struct {
	spec          Spec
	paths         []string      // the executables, by program index
	environments  []environment // by program index
	files         []uintptr
	stdinFD       uintptr
	devNull       *os.File
	placement     placement
	monitorConfig observe.MonitorConfig
}

// rankProcess is a started rank and the supervisor's ends of its streams.
type rankProcess struct {
	pid                          int
	stdout, stderr, pmi, monitor *localStream
}

// newSpawner prepares to start batch on this host.
func newSpawner(spec Spec, paths []string, batch rankBatch, stdinFD uintptr) (*spawner, error) {
	placement, err := newPlacement(batch.LocalSize, spec.Bind)
	if err != nil {
		return nil, err
	}
	devNull, err := openEmptyInput()
	if err != nil {
		return nil, err
	}
	sp := &spawner{
		spec: spec, paths: paths, files: listInheritedFiles(pmiDescriptor + 1),
		stdinFD: stdinFD, devNull: devNull, placement: placement, monitorConfig: spec.getMonitorConfig(),
	}
	jobVariables := []string{
		pmi.EnvFD + "=" + strconv.Itoa(pmiDescriptor),
		pmi.EnvSize + "=" + strconv.Itoa(batch.TeamSize),
		pmi.EnvLocalSize + "=" + strconv.Itoa(batch.LocalSize),
		pmi.EnvOversubscribed + "=" + strconv.FormatBool(placement.isOversubscribed()),
	}
	for _, program := range spec.Programs {
		env := newEnvironment(listInheritedVariables(), spec.Env, program.listVariables(), jobVariables)
		sp.environments = append(sp.environments, env)
	}
	setTimerSlack(placement.getTimerSlack())
	return sp, nil
}

// openEmptyInput returns /dev/null, or else a pipe that is at end of file.
func openEmptyInput() (*os.File, error) {
	if devNull, err := os.Open(os.DevNull); err == nil {
		return devNull, nil
	}
	readEnd, writeEnd, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	return readEnd, writeEnd.Close()
}

// close restores the calling thread's affinity mask and timer slack.
func (sp *spawner) close() {
	setTimerSlack(0)
	if sp.placement.getRankCPUs(0) != nil {
		_ = topology.BindThread(sp.placement.mask) // at worst the supervisor is slower
	}
	_ = sp.devNull.Close()
}

func (sp *spawner) spawnRank(slot rankSlot) (child rankProcess, err error) {
	sp.files[0] = sp.devNull.Fd()
	if slot.Rank == 0 {
		sp.files[0] = sp.stdinFD
	}
	for _, stream := range []struct {
		fd        int
		parentEnd **localStream
		create    func() (*localStream, int, error)
	}{
		{1, &child.stdout, newPipe}, {2, &child.stderr, newPipe},
		{pmiDescriptor, &child.pmi, newSocket}, {observe.MonitorDescriptor, &child.monitor, newSocket},
	} {
		var childEnd int
		if *stream.parentEnd, childEnd, err = stream.create(); err != nil {
			return child, err
		}
		defer unix.Close(childEnd) //nolint:errcheck // the rank has its own copy by then
		sp.files[stream.fd] = uintptr(childEnd)
	}

	socketID, err := pmi.SocketID(int(sp.files[pmiDescriptor]), pmiDescriptor)
	if err != nil {
		return child, err
	}
	monitorSocketID, err := pmi.SocketID(int(sp.files[observe.MonitorDescriptor]), observe.MonitorDescriptor)
	if err != nil {
		return child, err
	}
	programIndex, localRank := slot.ProgramIndex, slot.LocalRank
	env := sp.environments[programIndex].listRankVariables(sp.placement.getMaxProcs(localRank),
		pmi.EnvRank+"="+strconv.Itoa(slot.Index), pmi.EnvLocalRank+"="+strconv.Itoa(localRank),
		pmi.EnvSocket+"="+socketID, sp.monitorConfig.FormatVariable(monitorSocketID))
	if cpus := sp.placement.getRankCPUs(localRank); cpus != nil {
		if err := topology.BindThread(cpus); err != nil {
			return child, err
		}
	}
	program := sp.spec.Programs[programIndex]
	child.pid, err = syscall.ForkExec(sp.paths[programIndex], program.Command,
		&syscall.ProcAttr{Dir: program.Dir, Env: env, Files: sp.files, Sys: newChildAttributes()})
	return child, err
}
