package inlining

import (
	"maps"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
)

// hotFunctions lists, by package directory, the functions that an 8-byte send, receive, active message,
// put or barrier relies on being inlined. A method is Type.method. Update the list when you rename one.
// A generic function counts only if one of these packages instantiates it.
var hotFunctions = map[string][]string{
	".":                         {"Team.Handle", "Team.HandleInto", "wrapError", "newStatus", "sizeOf", "keepAlive", "region.orInvalid", "region.getMapping", "region.getBytes"},
	"internal/collective":       {"Group.tryLockForBlockingCall", "Group.getResult", "newTag"},
	"internal/collective/shmem": {"Workspace.AdvanceRound", "Workspace.getRow", "Workspace.IsSynchronized"},
	"internal/engine": {
		"lock.tryLock", "lock.lock", "lock.unlock", "lock.isContended",
		"Succeeded", "Request.Started", "Request.Take", "Request.isInState", "requestPool.newRequest", "requestPool.take",
		"Member.maySendDirect", "Engine.releaseCredit", "Engine.getSender", "Engine.enterFastPath", "linkSet.next", "linkSet.markReceived",
		"Source.awaitsNextFrame", "Member.isShortMessage", "Source.getPattern", "Element.accepts", "Element.size",
		"NewAMWord", "Team.getHandler",
		"Team.Err", "Team.HasPendingRMA",
	},
	"internal/transport/shm": {
		"wordAt", "publishSlot", "publishHeader", "readHeader", "slotBody", "frameOffsets",
		"writer.hasSpace", "writer.onIdle", "prefetcher.advance", "prefetcher.restart",
	},
	"internal/match": {
		"Pattern.Matches", "Messages.Empty", "Receives.Empty", "Receives.Add", "Receives.Oldest", "Receives.RemoveOldest",
	},
	"internal/list":      {"List.Empty", "List.Front", "List.PushBack", "List.RemoveFront"},
	"internal/wire":      {"Meta", "AMWord", "Header.Kind", "Header.Channel", "Header.Aux", "Header.Size", "Header.WithSize"},
	"internal/ordered":   {"LoadAcquire", "StoreRelease", "Fence", "AnnotateAcquire", "AnnotateRelease"},
	"internal/observe":   {"Traffic.CountSent", "Traffic.CountReceived", "AccessCounters.TryCount", "CollectiveCount.Count"},
	"internal/memory":    {"Control.IsOpenWithoutSleeper"},
	"internal/cacheline": {"CopyShort"},
	"internal/raw":       {"Bytes"},
}

const moduleRoot = "../.."

var (
	typeArguments    = regexp.MustCompile(`\[.*\]`)
	genericQualifier = regexp.MustCompile(`^\w+\.[^[]*\[`)
	receiverSyntax   = strings.NewReplacer("(*", "", ")", "")
)

// parseInlinable returns the inlinable functions in the output of -gcflags=-m, as package.Type.method.
func parseInlinable(output string) map[string]bool {
	inlinable := map[string]bool{}
	var packageName string
	for line := range strings.SplitSeq(output, "\n") {
		if importPath, found := strings.CutPrefix(line, "# "); found {
			packageName = path.Base(importPath)
		}
		_, name, found := strings.Cut(line, ": can inline ")
		// An instantiation with concrete types is only a wrapper: the one with GC shapes has the function's body.
		if !found || strings.Contains(name, "[") && !strings.Contains(name, "[go.shape.") {
			continue
		}
		if !genericQualifier.MatchString(name) {
			name = packageName + "." + name
		}
		inlinable[receiverSyntax.Replace(typeArguments.ReplaceAllString(name, ""))] = true
	}
	return inlinable
}

func TestHotPathIsInlinable(t *testing.T) {
	directories := slices.Sorted(maps.Keys(hotFunctions))
	cmd := exec.CommandContext(t.Context(), "go", "build", "-gcflags=-m")
	cmd.Dir = moduleRoot
	cmd.Env = append(os.Environ(), "GOOS=linux", "GOARCH=amd64", "GOFLAGS=")
	for _, directory := range directories {
		cmd.Args = append(cmd.Args, "./"+directory)
		// The test cache tracks only what the test opens, and must notice a change in the sources.
		if _, err := os.ReadDir(filepath.Join(moduleRoot, directory)); err != nil {
			t.Fatal(err)
		}
	}
	output, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%v: %v\n%s", cmd, err, output)
	}
	inlinable := parseInlinable(string(output))
	for _, directory := range directories {
		for _, function := range hotFunctions[directory] {
			if name := path.Base(path.Join("weft", directory)) + "." + function; !inlinable[name] {
				t.Errorf("%s is not inlinable, or does not exist; go build -gcflags=-m=2 gives the reason", name)
			}
		}
	}
}

func TestParseInlinable(t *testing.T) {
	actual := slices.Sorted(maps.Keys(parseInlinable(`# example.com/engine
lock.go:1:6: can inline (*lock).unlock
lock.go:2:6: can inline Request.Take
lock.go:3:9: inlining call to other
pool.go:4:6: can inline (*pool[int]).wrapperOnly
pool.go:5:6: can inline (*pool[go.shape.[]uint8]).take
list.go:6:6: can inline list.(*List[go.shape.int]).Front`)))
	expected := []string{"engine.Request.Take", "engine.lock.unlock", "engine.pool.take", "list.List.Front"}
	if !slices.Equal(actual, expected) {
		t.Errorf("got %q, expected %q", actual, expected)
	}
}
