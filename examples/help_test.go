package examples

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

func TestEveryHelpHasAnExample(t *testing.T) {
	directory := t.TempDir()
	if out, err := exec.Command("go", "build", "-buildvcs=false", "-ldflags=-s", "-o", directory, "./...").CombinedOutput(); err != nil {
		t.Fatalf("go build: %v\n%s", err, out)
	}
	// Reading the directories also makes go test see that an example has changed.
	sources, _ := filepath.Glob("*/main.go")
	if len(sources) == 0 {
		t.Fatal("there are no examples")
	}
	for _, source := range sources {
		name := filepath.Dir(source)
		if _, err := os.Stat(filepath.Join(name, "go.mod")); err == nil {
			continue // It is another module, with its own dependencies.
		}
		out, err := exec.Command(filepath.Join(directory, name), "--help").CombinedOutput()
		if _, example, _ := strings.Cut(string(out), "Example: "); err != nil || !strings.Contains(example, name) {
			t.Errorf("%s --help shows no example: %v\n%s", name, err, out)
		}
	}
}
