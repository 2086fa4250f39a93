package client

import (
	"fmt"
	"os"
	"regexp"
	"runtime"
)

// GetLibraryName returns the name under which the dynamic linker finds libpmix.
func GetLibraryName() string {
	if runtime.GOOS == "darwin" {
		return "libpmix.2.dylib"
	}
	return "libpmix.so.2"
}

var (
	mappedLibraryPattern = regexp.MustCompile(`(?m)^[^/\n]*(/.*/libpmix\.so[.0-9]*)$`)
	parentPattern        = regexp.MustCompile(`(?m)^PPid:\s*([1-9]\d*)$`)
)

// findLauncherLibrary returns the path of the libpmix that the nearest ancestor process has mapped, or "". Open MPI often
// has its own copy, outside the dynamic linker's path. The mappings of another user's process cannot be read.
func findLauncherLibrary() string {
	const maxAncestorCount = 16
	processID := fmt.Sprint(os.Getppid())
	for range maxAncestorCount {
		if path := findInProcFile(processID, "maps", mappedLibraryPattern); path != "" {
			return path
		}
		processID = findInProcFile(processID, "status", parentPattern)
		if processID == "" {
			break
		}
	}
	return ""
}

// findInProcFile returns the first submatch of pattern in a file of a process, or "".
func findInProcFile(processID, name string, pattern *regexp.Regexp) string {
	text, _ := os.ReadFile("/proc/" + processID + "/" + name)
	if match := pattern.FindSubmatch(text); match != nil {
		return string(match[1])
	}
	return ""
}
