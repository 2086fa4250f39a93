package launch

import (
	"bufio"
	"debug/elf"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

// explainExecError adds the cause to an error of fork or exec whose errno alone would mislead. path is the executable.
func explainExecError(path string, err error) error {
	var cause string
	switch {
	case errors.Is(err, unix.ENOENT):
		if interpreter := readInterpreter(path); interpreter != "" {
			cause = fmt.Sprintf("its interpreter %q cannot be run", interpreter)
		}
	case errors.Is(err, unix.ENOEXEC):
		cause = `it is neither an executable for ` + platform + ` nor a script that starts with "#!"`
	case errors.Is(err, unix.EAGAIN):
		cause = "the limit on processes has been reached (ulimit -u, or the cgroup's pids.max)"
	}
	if cause == "" {
		return err
	}
	return fmt.Errorf("%s: %w", cause, err)
}

// readInterpreter returns the interpreter of a script or the dynamic linker of an ELF file, or "" if there is none.
func readInterpreter(path string) string {
	const maxPathSize = 4096
	file, err := os.Open(path)
	if err != nil {
		return ""
	}
	defer file.Close() //nolint:errcheck // only read from
	firstLine, _ := bufio.NewReader(io.LimitReader(file, maxPathSize)).ReadString('\n')
	if command, isScript := strings.CutPrefix(firstLine, "#!"); isScript {
		command = strings.TrimLeft(command, " \t") + "\n"
		return command[:strings.IndexAny(command, " \t\n")] // a carriage return is part of the name
	}
	executable, err := elf.NewFile(file)
	if err != nil {
		return ""
	}
	for _, segment := range executable.Progs {
		if segment.Type == elf.PT_INTERP {
			name, _ := io.ReadAll(io.LimitReader(segment.Open(), maxPathSize))
			return strings.TrimRight(string(name), "\x00")
		}
	}
	return ""
}
