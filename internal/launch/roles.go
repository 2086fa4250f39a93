package launch

import (
	"bufio"
	"crypto/rand"
	"encoding/gob"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"
)

// supervisorName omits "weft", so that killing the launcher by name does not kill the process that cleans up after it.
const supervisorName = "job-supervisor"

// The first argument selects the role of this executable.
const (
	supervisorFlag = "-supervise"  // followed by the control pipe's descriptor
	agentFlag      = "-job-agent"  // optionally followed by a temporary directory to remove
	digestFlag     = "-job-digest" // print the executable's SHA-256
)

// launchConfig is the first message on the control pipe. On a command line, all users could read it.
type launchConfig struct {
	Spec
	Executable string // the result of FindOwnExecutable, which needs the launcher's os.Args
	Agent      bool   // act as an agent for the supervisor at the other end of stdin and stdout
	TempDir    string // a directory to create if there is something to build or to copy
}

func newTempDirPath() string { return filepath.Join(os.TempDir(), "weft-build-"+rand.Text()) }

// FindOwnExecutable is os.Executable, but also works if /proc is not mounted.
func FindOwnExecutable() (string, error) {
	if path, err := os.Executable(); err == nil {
		return path, nil
	}
	path, err := exec.LookPath(os.Args[0])
	if err != nil {
		return "", fmt.Errorf("find the weft executable: %w", err)
	}
	return filepath.Abs(path)
}

// getOwnImagePath returns a path of this program that stays valid if its file is replaced or removed, or else executable.
func getOwnImagePath(executable string) string {
	const link = "/proc/self/exe"
	if _, err := os.Stat(link); err != nil {
		return executable
	}
	return link
}

// Supervise returns at once unless a launcher started this process, as a job's
// supervisor or a host's agent. If so, it runs that role and exits.
func Supervise() {
	var err error
	switch args := append(os.Args[1:], "", ""); args[0] {
	case supervisorFlag:
		err = runRole(args[1])
	case agentFlag:
		config := launchConfig{Agent: true, TempDir: args[1]}
		if config.TempDir == "" {
			config.TempDir = newTempDirPath()
		}
		err = runSupervisorProcess(config, 0)
	case digestFlag:
		var self string
		self, err = FindOwnExecutable()
		fmt.Println(computeDigest(getOwnImagePath(self)))
	default:
		return
	}
	if failed, ok := errors.AsType[*ExitError](err); ok {
		os.Exit(failed.Status)
	} else if err != nil {
		fmt.Fprintln(os.Stderr, "weft:", err)
		os.Exit(statusFailed)
	}
	os.Exit(0)
}

func runRole(descriptor string) error {
	fd, err := strconv.Atoi(descriptor)
	if err != nil {
		return err
	}
	unix.CloseOnExec(fd)
	controlPipe := bufio.NewReader(os.NewFile(uintptr(fd), "control pipe"))
	var config launchConfig
	if err := gob.NewDecoder(controlPipe).Decode(&config); err != nil {
		return fmt.Errorf("read the launch configuration: %w", err)
	}
	setProcessName(supervisorName)
	signals := receiveSignals(controlPipe)
	if config.Agent {
		return &ExitError{runAgent(config, signals)}
	}
	return &ExitError{newSupervisor(config, signals).run()}
}

// receiveSignals returns the signals that the launcher or this process receives. SIGKILL means that the launcher died.
func receiveSignals(controlPipe io.ByteReader) <-chan syscall.Signal {
	signals := make(chan syscall.Signal, 16)
	go func() {
		for {
			number, err := controlPipe.ReadByte()
			if err != nil {
				signals <- unix.SIGKILL
				return
			}
			signals <- syscall.Signal(number)
		}
	}()
	direct := make(chan os.Signal, 1)
	notifyTerminationSignals(direct)
	go func() {
		for sig := range direct {
			signals <- sig.(syscall.Signal)
		}
	}()
	// A write to a closed pipe must return EPIPE. If SIGPIPE were ignored instead, the ranks would inherit that.
	signal.Notify(make(chan os.Signal, 1), unix.SIGPIPE)
	return signals
}
