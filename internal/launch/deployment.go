package launch

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

// hostConfig is the configuration that the supervisor sends to an agent.
type hostConfig struct {
	Spec                         // without Hosts, and with the launcher's environment in Env
	Batch       rankBatch        // the ranks to start
	Dir         string           // the launcher's working directory, or "" if it has been removed
	Executables []executableName // by program index
}

// executableName tells an agent which file a program runs.
type executableName struct {
	// Path is the file as the supervisor knows it, or "" for weft itself.
	Path string
	// Digest is set for a file that was built for the job. A host that lacks it gets a copy.
	Digest string
}

// deployment holds everything that may be sent to a host.
type deployment struct {
	config   hostConfig
	script   string
	weft     executableImage
	packages map[int]executableImage // the programs that were built, by index
}

// hostVariablePattern matches the variables that describe a host or a login session, which are not forwarded.
const hostVariablePattern = `^(HOST|HOSTNAME|HOME|USER|LOGNAME|SHELL|PWD|OLDPWD|TMPDIR|DISPLAY|XAUTHORITY|KRB5CCNAME|` +
	`DBUS_SESSION_BUS_ADDRESS|XDG_RUNTIME_DIR|XDG_SESSION_\w+|SSH_\w+)=`

// buildDeployment builds the programs that are Go packages. An executable need not exist on this host.
func (s *supervisor) buildDeployment() (*deployment, *failure) {
	d := &deployment{config: hostConfig{Spec: s.Spec}, packages: map[int]executableImage{}}
	d.config.Hosts = nil
	d.config.Env = append(slices.DeleteFunc(listInheritedVariables(), regexp.MustCompile(hostVariablePattern).MatchString), s.Env...)
	d.config.Dir, _ = os.Getwd()

	var err error
	d.weft, err = readImage(getOwnImagePath(s.Executable))
	if err != nil {
		return nil, newFailure(statusFailed, "cannot read the weft executable: %v", err)
	}
	d.script = formatStartScript(s.Executable, d.weft)

	for index, program := range s.Programs {
		executable := executableName{Path: program.getLookupName(d.config.Dir)}
		if _, pkg, _ := program.resolve(); pkg != nil {
			path, failed := s.buildPackage(pkg, index)
			if failed != nil {
				return nil, failed
			}
			if d.packages[index], err = readImage(path); err != nil {
				return nil, newExecFailure(program.Command[0], err)
			}
			executable = executableName{path, d.packages[index].digest}
		} else if executable.Path == s.Executable {
			executable.Path = ""
		} else if strings.Contains(executable.Path, "/") && !filepath.IsAbs(executable.Path) {
			return nil, newFailure(statusNotFound, "cannot run %s: the working directory has been removed", executable.Path)
		}
		d.config.Executables = append(d.config.Executables, executable)
	}
	return d, nil
}
