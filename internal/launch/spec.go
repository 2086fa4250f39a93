package launch

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/weft/weft/internal/bootstrap"
	"github.com/weft/weft/internal/hostlist"
	"github.com/weft/weft/internal/topology"
)

// Policies for binding ranks to CPUs.
const (
	BindAuto = "auto" // disjoint subsets of the affinity mask, or none if oversubscribed
	BindCore = "core" // one CPU per rank, round robin
	BindNone = "none"
)

// maxRanks is far beyond any job, and keeps arithmetic on counts from overflowing.
const maxRanks = 1 << 20

const minHostTimeout = time.Second

// Program describes consecutive ranks that run one command.
type Program struct {
	Ranks   int
	Command []string        // an executable or a Go package, and its arguments
	Env     []string        // NAME=VALUE, over the job's Env
	Dir     string          // the absolute path of the working directory, or "" for the launcher's
	Hosts   []hostlist.Host // where these ranks run, or empty for the job's Hosts
}

// Spec describes a job.
type Spec struct {
	Programs      []Program     // in rank order
	Env           []string      // NAME=VALUE for the ranks, over this process's environment; later entries take precedence
	Timeout       time.Duration // from the start of the ranks; 0 for no limit
	TagOutput     bool          // start each line of output with its rank
	Bind          string        // BindAuto, BindCore or BindNone
	KeepGoing     bool          // the failure of a rank does not end the others
	MaxRestarts   int           // how many processes Team.Replace may have started; if positive, it implies KeepGoing
	Trace, Report string        // the files to write, or ""

	GracePeriod      time.Duration    // from SIGTERM to SIGKILL; 0 for signalGracePeriod and failureGracePeriod
	ForwardedSignals []syscall.Signal // sent to the ranks, with no other effect
	RanksPerHost     int              // the slot count and the limit of every host; 0 to use those of Hosts

	// Hosts is where the ranks run, or empty for this host. The fields below, and those of a Program, apply only if it is set.
	Hosts        []hostlist.Host
	MapBy        string        // MapBySlot, MapByNode or MapBySequence
	RemoteShell  string        // a shell command, which gets a host and the command to run there
	StartTimeout time.Duration // for a host to become ready
	HostTimeout  time.Duration // how long a host may be unresponsive
}

// countRanks returns the number of ranks that the job starts with.
func (s Spec) countRanks() (count int) {
	for _, program := range s.Programs {
		count += program.Ranks
	}
	return count
}

// getProgramIndex returns the index of the program that rank runs. A rank beyond countRanks runs the last.
func (s Spec) getProgramIndex(rank int) int {
	for index, program := range s.Programs {
		if rank < program.Ranks {
			return index
		}
		rank -= program.Ranks
	}
	return len(s.Programs) - 1
}

// formatCommands returns the programs' commands, separated by colons.
func (s Spec) formatCommands() string {
	var commands []string
	for _, program := range s.Programs {
		commands = append(commands, strings.Join(program.Command, " "))
	}
	return strings.Join(commands, " : ")
}

// Validate reports what is wrong with s, in terms of the flags of weft run.
func (s Spec) Validate() error {
	for _, program := range s.Programs {
		if err := program.validate(); err != nil {
			return err
		}
	}
	switch {
	case s.countRanks() < 1 || s.countRanks() > maxRanks:
		return fmt.Errorf("the programs have %d ranks, but a job has from 1 to %d", s.countRanks(), maxRanks)
	case s.MaxRestarts < 0:
		return fmt.Errorf("--max-restarts is %d, but cannot be negative", s.MaxRestarts)
	case s.MaxRestarts > 0 && s.hasJobAddress():
		return fmt.Errorf("--max-restarts cannot be used with %s: new processes then come only to that address; "+
			"unset it, or use --keep-going", bootstrap.EnvJobAddress)
	case s.Timeout < 0:
		return fmt.Errorf("--timeout is %v, but cannot be negative", s.Timeout)
	case s.Bind != BindAuto && s.Bind != BindCore && s.Bind != BindNone:
		return fmt.Errorf("--bind is %q, but must be auto, core or none", s.Bind)
	case s.Bind == BindCore && !topology.CanBind:
		return errors.New("--bind core needs Linux")
	case s.MapBy != MapBySlot && s.MapBy != MapByNode && s.MapBy != MapBySequence:
		return fmt.Errorf("--map-by is %q, but must be slot, node or seq", s.MapBy)
	case strings.TrimSpace(s.RemoteShell) == "":
		return errors.New("--remote-shell is empty")
	case s.StartTimeout <= 0:
		return fmt.Errorf("--start-timeout is %v, but must be positive", s.StartTimeout)
	case s.HostTimeout < minHostTimeout:
		return fmt.Errorf("--host-timeout is %v, but must be at least %v", s.HostTimeout, minHostTimeout)
	}
	if err := validateVariables(s.Env); err != nil {
		return err
	}
	_, err := s.mapRanksToHosts()
	return err
}

// hasJobAddress reports whether some rank's environment gives the job an address.
func (s Spec) hasJobAddress() bool {
	isJobAddress := func(setting string) bool {
		name, value, _ := strings.Cut(setting, "=")
		return name == bootstrap.EnvJobAddress && value != ""
	}
	return slices.ContainsFunc(s.Programs, func(p Program) bool {
		return slices.ContainsFunc(newEnvironment(listInheritedVariables(), s.Env, p.Env).settings, isJobAddress)
	})
}

func (p Program) validate() error {
	switch {
	case p.Ranks < 1 || p.Ranks > maxRanks:
		return fmt.Errorf("-n is %d, but a job has from 1 to %d ranks", p.Ranks, maxRanks)
	case len(p.Command) == 0 || p.Command[0] == "":
		return errors.New("no program to run")
	}
	return validateVariables(p.Env)
}
