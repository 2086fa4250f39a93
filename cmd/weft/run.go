package main

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/weft/weft/internal/config"
	"github.com/weft/weft/internal/hostlist"
	"github.com/weft/weft/internal/launch"
	"github.com/weft/weft/internal/wireup"
)

var errNoProgram = errors.New("no program to run")

func newRunCommand() *cobra.Command {
	var flags launchFlags
	cmd := &cobra.Command{
		Use:   "run -n N [flags] PROGRAM [ARGS] [: -n N PROGRAM [ARGS]]...",
		Short: "Run N copies of a program as one job",
		Long: `Run N copies of a program as one job, on this host or over ssh on others.

PROGRAM is an executable, or a Go package that is built once. Everything after
it goes to the program. Output arrives in whole lines, and rank 0 gets standard
input. The first rank to fail ends the job, and its status is weft's.
Send weft SIGUSR1 to see what each rank is waiting for.

The common flags of mpirun and mpiexec work too, and so does their colon syntax.`,
		Example: `  weft run -n 4 ./examples/heat
  weft run -n 8 --tag-output --timeout 5m -x GOGC=400 ./solver -size 4096
  weft run -n 16 --host 'node[01-04]' ./solver
  weft run -n 1 ./manager : -n 8 ./worker`,
		RunE: func(cmd *cobra.Command, args []string) error {
			if len(args) == 0 {
				return usageError{fmt.Errorf("%w, as in: weft run -n 4 ./program", errNoProgram)}
			}
			if !flags.requested() {
				return usageError{errors.New("-n is missing: give the number of ranks before the program's name")}
			}
			programs, err := flags.parsePrograms(args, cmd.ArgsLenAtDash() == 0)
			if err != nil {
				return usageError{err}
			}
			return flags.launch(programs)
		},
	}
	flags.register(cmd)
	cmd.Flags().SetInterspersed(false)
	return cmd
}

// launchFlags are the flags of every command that can start a job.
type launchFlags struct {
	transport               string // from the flag, else the variable, else "auto"
	exports, programExports []string
	signalNames             []string
	hosts                   []string
	hostfile                string
	spec                    launch.Spec
	program                 launch.Program // the first
	isSet                   func(flag string) bool
}

// register adds the flags to cmd.
func (f *launchFlags) register(cmd *cobra.Command) {
	flags := cmd.Flags()
	f.isSet = flags.Changed
	flags.IntVarP(&f.program.Ranks, "ranks", "n", 0, "start `N` ranks (also -np); with hosts, the default fills their slots")
	flags.StringArrayVarP(&f.exports, "env", "x", nil, "set the variable `NAME[=VALUE]` for the ranks; may be repeated")
	flags.StringArrayVar(&f.programExports, "program-env", nil, "set the variable `NAME[=VALUE]` for one program of several")
	flags.StringVar(&f.program.Dir, "wdir", "", "run the ranks in `DIRECTORY`, which must exist on every host")
	flags.StringVar(&f.transport, "transport", cmp.Or(os.Getenv(config.TransportVariable), wireup.Auto),
		"the `NAME` of the transport: auto, shm, ofi, rdma, tcp or tls (also "+config.TransportVariable+")")
	flags.DurationVar(&f.spec.Timeout, "timeout", 0,
		"print a stall report and terminate the job after this duration, such as 90s or 5m")
	flags.DurationVar(&f.spec.GracePeriod, "grace-period", 0,
		"how long ranks have between SIGTERM and SIGKILL (default 3s, or 1s after a rank has failed)")
	flags.StringSliceVar(&f.signalNames, "forward-signal", nil, "send the `SIGNALS`, such as USR1, to the ranks and do nothing else")
	flags.BoolVar(&f.spec.TagOutput, "tag-output", false, "start each line of output with its rank")
	flags.StringVar(&f.spec.Bind, "bind", launch.BindAuto, "the `MODE` of binding ranks to CPUs: auto, core or none")
	flags.BoolVar(&f.spec.KeepGoing, "keep-going", false, "let the other ranks continue when one fails")
	flags.IntVar(&f.spec.MaxRestarts, "max-restarts", 0, "start up to `N` processes for Team.Replace; implies --keep-going")
	flags.StringVar(&f.spec.Trace, "trace", "", "write a timeline of all ranks to `FILE`, for Perfetto")
	flags.StringVar(&f.spec.Report, "report", "", "write an HTML report of the job's traffic and wait times to `FILE`")
	flags.StringArrayVarP(&f.hosts, "host", "H", nil, "run on the hosts in `LIST`, such as a,b:4,node[01-08]")
	flags.StringVar(&f.hostfile, "hostfile", "", "run on the hosts in `FILE`, in Open MPI's, MPICH's or Grid Engine's form")
	flags.IntVar(&f.spec.RanksPerHost, "ranks-per-host", 0, "give each host `N` slots, and no more ranks than that (also -ppn)")
	flags.StringVar(&f.spec.MapBy, "map-by", "",
		"the `MODE` of mapping ranks to hosts: slot (default), node (round robin) or seq (default with --hostfile)")
	flags.StringVar(&f.spec.RemoteShell, "remote-shell", launch.DefaultRemoteShell, "the `COMMAND` that logs in to a host")
	flags.DurationVar(&f.spec.StartTimeout, "start-timeout", time.Minute, "how long hosts may take to become ready")
	flags.DurationVar(&f.spec.HostTimeout, "host-timeout", 30*time.Second,
		"how long a host may be unresponsive before it counts as lost")
	cmd.PreRunE = func(*cobra.Command, []string) error {
		if err := cmp.Or(f.completeJob(), f.completeProgram()); err != nil {
			return usageError{err}
		}
		return nil
	}
}

// completeJob checks and converts the flags that apply to the whole job.
func (f *launchFlags) completeJob() error {
	if f.isSet("grace-period") && f.spec.GracePeriod <= 0 {
		return fmt.Errorf("--grace-period is %v, but must be positive", f.spec.GracePeriod)
	}
	if count := f.spec.RanksPerHost; f.isSet("ranks-per-host") && (count < 1 || count > hostlist.MaxSlots) {
		return fmt.Errorf("--ranks-per-host is %d, but must be from 1 to %d", count, hostlist.MaxSlots)
	}
	for _, name := range f.signalNames {
		sig, err := launch.ParseForwardedSignal(name)
		if err != nil {
			return fmt.Errorf("--forward-signal: %w", err)
		}
		f.spec.ForwardedSignals = append(f.spec.ForwardedSignals, sig)
	}
	if !f.isSet("map-by") {
		f.spec.MapBy = launch.MapBySlot
		if f.isSet("hostfile") {
			f.spec.MapBy = launch.MapBySequence
		}
	}
	return nil
}

// completeProgram checks and converts the flags that can apply to one program.
func (f *launchFlags) completeProgram() (err error) {
	if f.program.Env, err = expandExports(f.programExports); err != nil {
		return err
	}
	if f.isSet("wdir") {
		if f.program.Dir == "" {
			return errors.New("--wdir is empty")
		}
		workingDir, err := os.Getwd()
		if err != nil && !filepath.IsAbs(f.program.Dir) {
			return fmt.Errorf("--wdir %s: %w", f.program.Dir, err)
		}
		f.program.Dir = launch.JoinPath(workingDir, f.program.Dir)
	}
	return f.readHosts()
}

// readHosts fills in the hosts, and the number of ranks if -n is not given.
func (f *launchFlags) readHosts() (err error) {
	switch {
	case f.isSet("host") && f.isSet("hostfile"):
		return errors.New("give either --host or --hostfile, not both")
	case f.isSet("host"):
		if f.spec.Hosts, err = hostlist.Parse(strings.Join(f.hosts, ",")); err != nil {
			return fmt.Errorf("--host: %w", err)
		}
	case f.isSet("hostfile"):
		file, err := os.Open(f.hostfile)
		if err != nil {
			return fmt.Errorf("--hostfile: %w", err)
		}
		defer file.Close() //nolint:errcheck // only read from
		if f.spec.Hosts, err = hostlist.ReadFile(file); err != nil {
			return fmt.Errorf("--hostfile %s: %w", f.hostfile, err)
		}
	}
	launch.MarkLocalHosts(f.spec.Hosts)
	if !f.isSet("ranks") {
		f.program.Ranks = f.spec.CountSlots(f.spec.Hosts)
	}
	return nil
}

// requested reports whether the user asked for a job, by giving -n, hosts or --ranks-per-host.
func (f *launchFlags) requested() bool { return f.isSet("ranks") || f.program.Ranks > 0 }

// launchSelf runs this executable with args as the job.
func (f *launchFlags) launchSelf(_ *cobra.Command, args []string) error {
	self, err := launch.FindOwnExecutable()
	if err != nil {
		return err
	}
	program := f.program
	program.Command = append([]string{self}, args...)
	return f.launch([]launch.Program{program})
}

func (f *launchFlags) launch(programs []launch.Program) error {
	spec := f.spec
	spec.Programs = programs
	if len(spec.Hosts) == 0 && slices.ContainsFunc(programs, func(p launch.Program) bool { return len(p.Hosts) > 0 }) {
		spec.Hosts = []hostlist.Host{{Name: "localhost", IsLocal: true}}
	}
	var err error
	spec.Env, err = f.buildEnvironment()
	if err := cmp.Or(err, spec.Validate()); err != nil {
		return usageError{err}
	}
	return launch.Run(spec)
}

// expandExports returns NAME=VALUE for each of exports, which may be just a name.
func expandExports(exports []string) (env []string, err error) {
	for _, export := range exports {
		if !strings.Contains(export, "=") {
			inherited, isSet := os.LookupEnv(export)
			if !isSet {
				return nil, fmt.Errorf("-x %s: no such variable is set; to give it a value, write -x NAME=VALUE", export)
			}
			export += "=" + inherited
		}
		env = append(env, export)
	}
	return env, nil
}

// buildEnvironment returns the variables that the flags set for all ranks.
func (f *launchFlags) buildEnvironment() ([]string, error) {
	env, err := expandExports(f.exports)
	if err != nil {
		return nil, err
	}
	transport, source := f.transport, config.TransportVariable
	for _, setting := range env {
		if value, isTransport := strings.CutPrefix(setting, config.TransportVariable+"="); isTransport {
			transport = cmp.Or(value, wireup.Auto)
		}
	}
	if f.isSet("transport") {
		transport, source = f.transport, "--transport"
	}
	if err := wireup.CheckTransport(transport); err != nil {
		return nil, fmt.Errorf("%s: %w", source, err)
	}
	return append(env, config.TransportVariable+"="+transport), nil
}
