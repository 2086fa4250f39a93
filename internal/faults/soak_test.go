package faults

import (
	"fmt"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

func buildProgram(t *testing.T, source string) string {
	program := filepath.Join(t.TempDir(), filepath.Base(source))
	requireSuccess(t, exec.CommandContext(t.Context(), "go", "build", "-buildvcs=false", "-ldflags=-w", "-o", program, source))
	return program
}

func TestSoak(t *testing.T) {
	t.Parallel()
	_, _ = filepath.Glob("soak/*.go") // so that the test cache notices a change
	cmd := exec.CommandContext(t.Context(), buildProgram(t, "./soak"), "-weft", filepath.Join(binaryDirectory, "weft"),
		"-faults", scaled("50", "30"), "-transports", strings.Join(listTransports(), ","))
	expectLines(t, requireSuccess(t, cmd), "passed")

	cmd = exec.CommandContext(t.Context(), cmd.Path, "-weft", filepath.Join(binaryDirectory, "weft"),
		"-replace", "-faults", "5", "-transports", strings.Join(listTransports(), ","))
	expectLines(t, requireSuccess(t, cmd), "passed")
}

func TestTheFarmFinishesAlthoughWorkersAreKilled(t *testing.T) {
	t.Parallel()
	farm := buildProgram(t, "../../examples/farm")
	forEachTransport(t, func(t *testing.T, transport string) {
		for _, crashes := range []int{0, 1, 3} {
			out := requireSuccess(t, newWeftCommand(t, "run", "--keep-going", "-n", "4", "--transport", transport,
				farm, "-limit", "10000000", "-tasks", "200", "-crash", fmt.Sprint(crashes)))
			expectLines(t, out, "there are 664579 primes below 10000000")
			if strings.Count(out, "will be done again") != crashes || strings.Count(out, "killed by SIGKILL") != crashes {
				t.Errorf("expected %d workers lost, but got\n%s", crashes, out)
			}
		}
	})
}
