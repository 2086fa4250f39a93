package weft_test

import (
	"os/exec"
	"slices"
	"strings"
	"testing"
)

const module = "github.com/weft/weft"

// layers lists the packages from the top down. A name also covers its subdirectories.
var layers = []string{
	"bench", "cmd", "examples", "rdma", "ofi", "pmix", "cuda", "internal/faults", "internal/simulator", "internal/inlining", "internal/cluster",
	"internal/bench", "internal/check", "internal/launch", "internal/explain",
	"wefttest", "weftnet", "rpc", "cartesian",
	".",
	"internal/wireup", "internal/config", "internal/bootstrap", "internal/hostlist",
	"internal/collective", "internal/collective/networktest", "internal/collective/shmem", "internal/collective/algorithm",
	"internal/exchange", "internal/engine",
	"internal/agreement", "internal/admission", "internal/observe", "internal/pmi",
	"internal/transport/transporttest", "internal/transport/multipath", "internal/transport/shm", "internal/transport/tcp", "internal/transport",
	"internal/ccall", "internal/nic", "internal/device", "internal/memory", "internal/arith", "internal/match", "internal/poller",
	"internal/backoff", "internal/flowcontrol", "internal/goroutine", "internal/identity", "internal/acceptlimit", "internal/inflight", "internal/socketpair", "internal/topology", "internal/layout", "internal/cacheline", "internal/wire", "internal/list", "internal/ordered", "internal/raw",
}

func findLayer(t *testing.T, path string) int {
	name := strings.TrimPrefix(strings.Replace(path, module, ".", 1), "./")
	i := slices.Index(layers, name)
	if i < 0 {
		i = slices.IndexFunc(layers, func(layer string) bool { return strings.HasPrefix(name, layer+"/") })
	}
	if i < 0 {
		t.Errorf("package %s is not in the list of layers", name)
	}
	return i
}

func runGoList(t *testing.T, args ...string) []string {
	out, err := exec.CommandContext(t.Context(), "go", append([]string{"list"}, args...)...).Output()
	if err != nil {
		t.Fatalf("go list: %v", err)
	}
	return strings.Split(strings.TrimSpace(string(out)), "\n")
}

func TestImportsPointDown(t *testing.T) {
	for _, line := range runGoList(t, "-f", `{{if .GoFiles}}{{.ImportPath}} {{join .Imports " "}}{{end}}`, "./...") {
		paths := strings.Fields(line)
		own := findLayer(t, paths[0])
		for _, imported := range paths[1:] {
			if strings.HasPrefix(imported, module) && findLayer(t, imported) < own {
				t.Errorf("%s imports %s, which is above it", paths[0], imported)
			}
		}
	}
}

func TestLibraryHasOnlyAllowedDependencies(t *testing.T) {
	for _, used := range runGoList(t, "-deps", "-f", "{{with .Module}}{{.Path}}{{end}}", ".", "./wefttest", "./rpc", "./cartesian") {
		if used != module && used != "golang.org/x/sys" && used != "golang.org/x/sync" && used != "github.com/x448/float16" {
			t.Errorf("the library depends on %q", used)
		}
	}
}
