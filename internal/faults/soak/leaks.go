package main

import (
	"errors"
	"fmt"
	"os"
	"regexp"
	"runtime"
	"runtime/pprof"
	"slices"
	"time"
)

var sharedMapping = regexp.MustCompile(`(?m)^\S+ ...s .*`)

// listResources describes each descriptor and shared mapping of the process, and the number of its goroutines.
func listResources() ([]string, error) {
	// The first timer makes the runtime open its poller.
	time.Sleep(time.Millisecond)
	resources := []string{fmt.Sprint(runtime.NumGoroutine(), " goroutines")}
	if runtime.GOOS != "linux" {
		return resources, nil
	}
	descriptors, listErr := os.ReadDir("/proc/self/fd")
	for _, d := range descriptors {
		// The one that listed them is closed by now.
		if target, err := os.Readlink("/proc/self/fd/" + d.Name()); err == nil {
			resources = append(resources, fmt.Sprintf("descriptor %s: %s", d.Name(), target))
		}
	}
	maps, err := os.ReadFile("/proc/self/maps")
	return append(resources, sharedMapping.FindAllString(string(maps), -1)...), errors.Join(listErr, err)
}

// checkLeaks polls until the process has no resource that is not in before, since goroutines take time to exit.
func checkLeaks(before []string) (err error) {
	var leaked []string
	for start := time.Now(); time.Since(start) < hangTimeout/4; {
		runtime.GC()
		leaked, err = listResources()
		leaked = slices.DeleteFunc(leaked, func(s string) bool { return slices.Contains(before, s) })
		if err != nil || len(leaked) == 0 {
			return err
		}
	}
	return errors.Join(fmt.Errorf("leak: after Close the rank has %q", leaked), pprof.Lookup("goroutine").WriteTo(os.Stderr, 1))
}
