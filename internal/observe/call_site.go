package observe

import (
	"fmt"
	"path"
	"reflect"
	"runtime"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
)

// CallSite is a call that a program has made to weft.
type CallSite struct {
	// Call is the name of the public function, such as "Recv" or "Team.Barrier".
	Call string
	// File is empty for a goroutine of weft's own.
	File string
	Line int
}

// Location returns the file's name and the line, or "".
func (s CallSite) Location() string {
	if s.File == "" {
		return ""
	}
	return fmt.Sprintf("%s:%d", path.Base(s.File), s.Line)
}

// Stack is the innermost calls of a goroutine: enough to reach the caller of weft.
type Stack [32]uintptr

// CaptureStack returns the stack of its caller.
func CaptureStack() (s Stack) {
	runtime.Callers(2, s[:])
	return s
}

var modulePath = strings.TrimSuffix(reflect.TypeFor[CallSite]().PkgPath(), "/internal/observe")

// isLibraryFunction recognizes the root package, the internal ones below it, and the drivers that those call.
func isLibraryFunction(function string) bool {
	isIn := func(prefixes ...string) bool {
		return slices.ContainsFunc(prefixes, func(prefix string) bool { return strings.HasPrefix(function, modulePath+prefix) })
	}
	return isIn(".", "/internal/", "/cuda.", "/ofi.", "/ofi/", "/rdma.", "/rdma/") && !isIn("/internal/bench.", "/internal/check.", "/internal/faults")
}

// CallSite returns where the goroutine entered weft.
func (s Stack) CallSite() (site CallSite) {
	depth := slices.Index(append(s[:], 0), 0)
	frames := runtime.CallersFrames(s[:depth])
	for more := depth > 0; more; {
		var frame runtime.Frame
		frame, more = frames.Next()
		name, public := strings.CutPrefix(frame.Function, modulePath+".")
		switch {
		case public && (name != "Main" || site.Call == ""):
			site.Call = receiverPunctuation.Replace(name)
		case isLibraryFunction(frame.Function) || isStandard(frame.Function):
		default:
			site.File, site.Line = frame.File, frame.Line
			return site
		}
	}
	return site
}

var receiverPunctuation = strings.NewReplacer("(*", "", ")", "", "[...]", "")

// listModules returns the paths of the program's modules.
var listModules = sync.OnceValue(func() (paths []string) {
	if info, ok := debug.ReadBuildInfo(); ok {
		for _, module := range append(info.Deps, &info.Main) {
			paths = append(paths, module.Path)
		}
	}
	return paths
})

// isStandard recognizes the standard library by its import paths, whose first element
// has no dot. That of a module which is never published may have none either.
func isStandard(function string) bool {
	first, _, nested := strings.Cut(function, "/")
	if nested && strings.Contains(first, ".") || strings.HasPrefix(function, "main.") {
		return false
	}
	return !slices.ContainsFunc(listModules(), func(module string) bool {
		rest, inside := strings.CutPrefix(function, module)
		return inside && (strings.HasPrefix(rest, "/") || strings.HasPrefix(rest, ".") || strings.HasPrefix(rest, "_test."))
	})
}

// FindUserLocation returns the innermost line of the user's code in the goroutine that
// has a function with this suffix on its stack, or "". It briefly stops the world.
func FindUserLocation(suffix string) string {
	var goroutines []runtime.StackRecord
	for {
		n, ok := runtime.GoroutineProfile(goroutines)
		if ok {
			goroutines = goroutines[:n]
			break
		}
		goroutines = make([]runtime.StackRecord, n+n/4+8)
	}
	for i := range goroutines {
		var userFrame runtime.Frame
		for frames, more := runtime.CallersFrames(goroutines[i].Stack()), true; more; {
			var frame runtime.Frame
			frame, more = frames.Next()
			if userFrame.File == "" && !isLibraryFunction(frame.Function) && !isStandard(frame.Function) {
				userFrame = frame
			}
			if strings.HasSuffix(frame.Function, suffix) {
				return CallSite{File: userFrame.File, Line: userFrame.Line}.Location()
			}
		}
	}
	return ""
}
