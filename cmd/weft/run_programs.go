package main

import (
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/weft/weft/internal/launch"
)

// The colon syntax of mpirun runs several programs as one job: -n 1 ./manager : -n 8 ./worker.

// programFlags may follow a colon. They then apply to one program.
var programFlags = []string{"ranks", "host", "hostfile", "env", "program-env", "wdir"}

// cutCommand splits args at the first colon that starts another program. A colon that neither a rank count nor hosts
// follow is an argument, as in "cut -d : -f 1", and so is any colon if isLiteral.
func cutCommand(args []string, isLiteral bool) (command, rest []string) {
	for i := 1; i < len(args) && !isLiteral; i++ {
		if args[i] == ":" && startsProgram(args[i+1:]) {
			return args[:i], args[i+1:]
		}
	}
	return args, nil
}

// startsProgram reports whether args start with a flag, and give a rank count or hosts before the next colon.
func startsProgram(args []string) bool {
	if end := slices.Index(args, ":"); end >= 0 {
		args = args[:end]
	}
	if len(args) == 0 || !strings.HasPrefix(args[0], "-") {
		return false
	}
	for i, arg := range args {
		name, value, hasValue := strings.Cut(strings.TrimLeft(arg, "-"), "=")
		if !hasValue && i+1 < len(args) {
			value = args[i+1]
		}
		isCount := name == "np" || slices.Contains([]string{"n", "ranks"}, name) && isNumber(value) ||
			strings.HasPrefix(name, "n") && isNumber(name[1:])
		isHosts := slices.Contains([]string{"H", "host", "hosts", "hostfile", "machinefile"}, name) && value != ""
		if strings.HasPrefix(arg, "-") && (isCount || isHosts) {
			return true
		}
	}
	return false
}

// parsePrograms returns the job's programs. args are those that follow the job's own flags.
func (f *launchFlags) parsePrograms(args []string, isLiteral bool) ([]launch.Program, error) {
	programs := []launch.Program{f.program}
	programs[0].Command, args = cutCommand(args, isLiteral)
	for len(args) > 0 {
		program, rest, err := f.parseNextProgram(args)
		if err != nil {
			return nil, fmt.Errorf(`after ":", %w; if the colon is an argument, write -- before the program's name`, err)
		}
		programs = append(programs, program)
		args = rest
	}
	return programs, nil
}

// parseNextProgram parses the flags and the command that follow a colon.
func (f *launchFlags) parseNextProgram(args []string) (program launch.Program, rest []string, err error) {
	var own launchFlags
	cmd := &cobra.Command{}
	own.register(cmd)
	own.spec.RanksPerHost = f.spec.RanksPerHost
	flags := cmd.Flags()
	flags.SetInterspersed(false)
	translator := newFlagTranslator(cmd)
	if args, err = translator.translate(args, true); err != nil {
		return program, nil, err
	}
	if err := flags.Parse(args); err != nil {
		return program, nil, translator.explain(err)
	}
	if name := findJobFlag(flags, translator); name != "" {
		return program, nil, translator.explain(fmt.Errorf("%s applies to the whole job, so it goes before the first program", name))
	}
	own.programExports = append(own.exports, own.programExports...)
	if err := own.completeProgram(); err != nil {
		return program, nil, translator.explain(err)
	}
	program = own.program
	program.Hosts = own.spec.Hosts
	if program.Dir == "" {
		program.Dir = f.program.Dir
	}
	program.Command, rest = cutCommand(flags.Args(), flags.ArgsLenAtDash() == 0)
	if len(program.Command) == 0 || program.Command[0] == ":" {
		return program, nil, errNoProgram
	}
	return program, rest, nil
}

// findJobFlag returns a flag that was given and cannot apply to one program, or "".
func findJobFlag(flags *pflag.FlagSet, translator *flagTranslator) (name string) {
	flags.Visit(func(flag *pflag.Flag) {
		if !slices.Contains(programFlags, flag.Name) {
			name = "--" + flag.Name
		}
	})
	for typed, flag := range translator.replaced {
		if flag.Name == "env" { // MPICH's -genv and -iface
			name = typed
		}
	}
	return name
}
