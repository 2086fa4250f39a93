// Package cgroup finds the Linux control groups that limit this process.
package cgroup

import (
	"io/fs"
	"path"
	"slices"
	"strings"
)

// Dirs returns the directories, under root, of this process's group for a
// controller and of the groups above it. Both versions of cgroups are read.
func Dirs(root fs.FS, controller string) (dirs []string, version1 bool) {
	group, version1 := findOwnGroup(ReadText(root, "proc/self/cgroup"), controller)
	for line := range strings.Lines(ReadText(root, "proc/self/mountinfo")) {
		top, mountPoint, ok := parseMount(line, controller, version1)
		if !ok {
			continue
		}
		below, ok := strings.CutPrefix(group+"/", strings.TrimSuffix(top, "/")+"/")
		if !ok {
			continue
		}
		for dir := path.Clean("/" + below); ; dir = path.Dir(dir) {
			dirs = append(dirs, path.Join(".", mountPoint, dir))
			if dir == "/" {
				break
			}
		}
	}
	return dirs, version1
}

// findOwnGroup finds the group that has a controller in the text of /proc/self/cgroup.
func findOwnGroup(text, controller string) (group string, version1 bool) {
	for line := range strings.SplitSeq(text, "\n") {
		switch fields := strings.SplitN(line, ":", 3); {
		case len(fields) < 3:
		case containsController(fields[1], controller):
			return fields[2], true
		case fields[0] == "0":
			group = fields[2]
		}
	}
	return group, false
}

// parseMount reports whether a line of /proc/self/mountinfo mounts a controller,
// and if so the root group of the mount and its mount point.
func parseMount(line, controller string, version1 bool) (top, mountPoint string, ok bool) {
	before, after, _ := strings.Cut(line, " - ")
	mount, filesystem := strings.Fields(before), strings.Fields(after)
	if len(mount) < 5 || len(filesystem) < 3 {
		return "", "", false
	}
	if version1 {
		return mount[3], mount[4], filesystem[0] == "cgroup" && containsController(filesystem[2], controller)
	}
	return mount[3], mount[4], filesystem[0] == "cgroup2"
}

func containsController(controllers, controller string) bool {
	return slices.Contains(strings.Split(controllers, ","), controller)
}

// ReadText returns a file's trimmed text, or "" if it cannot be read.
func ReadText(root fs.FS, name string) string {
	text, _ := fs.ReadFile(root, name)
	return strings.TrimSpace(string(text))
}
