package launch

import (
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
)

// enterWorkingDirectory changes to the launcher's working directory. If that fails, and some rank has no directory of its
// own, it returns a warning: that rank runs in the remote shell's initial directory.
func enterWorkingDirectory(config *hostConfig) (warning string) {
	err := os.Chdir(config.Dir)
	if err == nil {
		_ = os.Setenv("PWD", config.Dir)
		return ""
	}
	for index, program := range config.Programs {
		if program.Dir == "" && config.Batch.runsProgram(index) {
			loginDir, _ := os.Getwd()
			return fmt.Sprintf("%v, so ranks run in %s", unwrapErrno(err), loginDir)
		}
	}
	return ""
}

// prepareHost finds the executables. A host need not have those that none of its ranks runs.
func (a *agent) prepareHost(config *hostConfig) *failure {
	if _, err := reserveDescriptors(len(config.Batch.Slots)); err != nil {
		return newFailure(statusFailed, "%v", err)
	}
	// The launcher's PATH takes precedence over the remote shell's.
	for _, setting := range config.Env {
		if dirs, isPath := strings.CutPrefix(setting, "PATH="); isPath {
			_ = os.Setenv("PATH", dirs+":"+os.Getenv("PATH"))
		}
	}
	paths := make([]string, len(config.Programs))
	for index, program := range config.Programs {
		var err error
		paths[index], err = a.findExecutable(config.Executables[index], index)
		if !config.Batch.runsProgram(index) {
			continue
		}
		if failed := program.checkDir(); failed != nil {
			return failed
		}
		if err != nil {
			return newExecFailure(program.Command[0], err)
		}
	}
	a.backend = newLocalBackend(config.Spec, paths, config.Batch)
	return nil
}

func (a *agent) findExecutable(executable executableName, programIndex int) (string, error) {
	switch {
	case executable.Path == "":
		return a.ownExecutable, nil
	case executable.Digest != "" && computeDigest(executable.Path) != executable.Digest:
		return a.fetchExecutable(executable, programIndex)
	}
	path, err := exec.LookPath(executable.Path)
	if errors.Is(err, exec.ErrNotFound) {
		return "", errNotInPath
	}
	return path, unwrapErrno(err)
}

func (a *agent) fetchExecutable(executable executableName, programIndex int) (string, error) {
	path := filepath.Join(a.tempDir, "program"+strconv.Itoa(programIndex), filepath.Base(executable.Path))
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return "", err
	}
	a.tunnel.send(message{Kind: msgRequestProgram, Count: programIndex})
	contents, _ := io.ReadAll(a.tunnel.getStream(programIndex, programStream)) // a tunnelStream returns only io.EOF
	if err := os.WriteFile(path, contents, 0o700); err != nil {
		return "", err
	}
	if computeDigest(path) != executable.Digest {
		return "", fmt.Errorf("the transferred copy (%d bytes) has the wrong SHA-256 digest", len(contents))
	}
	return path, nil
}
