package launch

import (
	"cmp"
	"errors"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
)

// goPackage is a package or a source file that the go command can run.
type goPackage struct {
	dir  string // where to run the go command; "" for the working directory
	name string
}

// resolve returns either the path of p's executable or its Go package. A relative path starts at p.Dir.
func (p Program) resolve() (string, *goPackage, *failure) {
	name := p.Command[0]
	file := JoinPath(p.Dir, name)
	info, statErr := os.Stat(file)
	exists := statErr == nil
	isBareName := !strings.Contains(name, "/")
	if exists && !info.IsDir() && strings.HasSuffix(name, ".go") {
		return "", &goPackage{filepath.Dir(file), "./" + filepath.Base(file)}, nil
	}
	path, err := exec.LookPath(p.getLookupName(""))
	switch {
	case err == nil:
		return path, nil, nil
	case exists && info.IsDir():
		return "", &goPackage{file, "."}, nil
	case exists && isBareName:
		return "", nil, newFailure(statusNotFound, "cannot run %s: not in PATH; for the file in this directory, write ./%[1]s", name)
	case isBareName:
		return "", nil, newFailure(statusNotFound, "cannot run %s: no such program in PATH, and no such directory", name)
	case errors.Is(statErr, fs.ErrNotExist) && !strings.ContainsAny(name[:1], "./-"):
		return "", &goPackage{name: name}, nil
	}
	return "", nil, newExecFailure(file, unwrapErrno(err))
}

// getLookupName returns the argument for exec.LookPath. A relative path starts at p.Dir, or else at defaultDir.
func (p Program) getLookupName(defaultDir string) string {
	if !strings.Contains(p.Command[0], "/") {
		return p.Command[0]
	}
	return JoinPath(cmp.Or(p.Dir, defaultDir), p.Command[0])
}

// JoinPath returns path if it is absolute or dir is "", and otherwise path within dir. Unlike filepath.Join it does
// not clean the result, since ".." may follow a symbolic link.
func JoinPath(dir, path string) string {
	if dir == "" || filepath.IsAbs(path) {
		return path
	}
	return strings.TrimSuffix(dir, "/") + "/" + strings.TrimPrefix(path, "./")
}

// checkDir reports a p.Dir that a rank could not enter, which exec would attribute to the executable.
func (p Program) checkDir() *failure {
	if p.Dir == "" {
		return nil
	}
	if _, err := os.Stat(p.Dir + "/."); err != nil {
		return newFailure(statusFailed, "cannot use the working directory %s: %v", p.Dir, unwrapErrno(err))
	}
	return nil
}

var errNotInPath = errors.New("no such program in PATH")

// unwrapErrno returns the errno in err, if there is one. Its wrappers only repeat the file name.
func unwrapErrno(err error) error {
	if errno, ok := errors.AsType[syscall.Errno](err); ok {
		return errno
	}
	return err
}

// newExecFailure reports a program that did not start, with the status a shell would give.
func newExecFailure(program string, err error) *failure {
	status := statusCannotRun
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, errNotInPath) {
		status = statusNotFound
	}
	return newFailure(status, "cannot run %s: %v", program, err)
}

// findExecutables returns the file that each program's ranks run, building it if necessary.
func (s *supervisor) findExecutables() (paths []string, failed *failure) {
	for index, program := range s.Programs {
		if failed := program.checkDir(); failed != nil {
			return nil, failed
		}
		path, pkg, failed := program.resolve()
		if pkg != nil {
			path, failed = s.buildPackage(pkg, index)
		}
		if failed != nil {
			return nil, failed
		}
		paths = append(paths, path)
	}
	return paths, nil
}

func (s *supervisor) buildPackage(pkg *goPackage, programIndex int) (path string, failed *failure) {
	name := s.Programs[programIndex].Command[0]
	tempDir, err := filepath.Abs(filepath.Join(s.TempDir, strconv.Itoa(programIndex)))
	if err == nil {
		err = os.MkdirAll(tempDir, 0o700)
	}
	if err != nil {
		return "", newFailure(statusFailed, "cannot build %s: %v", name, err)
	}

	// go run keeps executables in the build cache, where they need no cleanup and serve later jobs too. The run that links
	// one prints a temporary path, so a second run is needed to get the cached path.
	for range 2 {
		output, failed := s.runGoCommand(pkg, name, tempDir, "run", "-exec", "echo")
		if failed != nil {
			return "", failed
		}
		path = strings.TrimSuffix(output, "\n")
		if _, err := os.Stat(path); err == nil {
			_ = os.RemoveAll(tempDir) // removed again when the job ends
			_ = os.Remove(s.TempDir)  // fails if it holds another program
			return path, nil
		}
	}
	// This cache does not keep executables.
	path = filepath.Join(tempDir, filepath.Base(path))
	_, failed = s.runGoCommand(pkg, name, tempDir, "build", "-o", path)
	return path, failed
}

// runGoCommand runs the go command on pkg and returns its stdout. Compiler errors go to stderr. A termination signal
// aborts it.
func (s *supervisor) runGoCommand(pkg *goPackage, name, tempDir string, args ...string) (string, *failure) {
	if failed := s.waitUntilStartAllowed(); failed != nil {
		return "", failed
	}
	var output strings.Builder
	cmd := exec.Command("go", append(args, pkg.name)...)
	cmd.Dir = pkg.dir
	cmd.Env = append(cmd.Environ(), "GOTMPDIR="+tempDir, "TMPDIR="+tempDir)
	cmd.Stdout, cmd.Stderr = &output, os.Stderr
	cmd.SysProcAttr = newChildAttributes()

	err := cmd.Start()
	done := make(chan error, 1)
	if err == nil {
		go func() { done <- cmd.Wait() }()
	}
	for err == nil {
		select {
		case err = <-done:
			if err == nil {
				return output.String(), nil
			}
		case sig := <-s.signals:
			if failed := s.handleStartupSignal(sig, "building "+name); failed != nil {
				_ = syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL)
				killSession(os.Getpid())
				return "", failed
			}
			if isJobControlSignal(sig) {
				signalGroups(listSessionGroups(os.Getpid()), sig)
			}
		}
	}
	if pkg.dir == "" {
		return "", newFailure(statusNotFound, "cannot run %s: no such file, and building it as a Go package failed: %v",
			pkg.name, err)
	}
	return "", newFailure(statusFailed, "cannot build the Go package %s: %v", name, err)
}
