package weftgrpc_test

import (
	"os"
	"regexp"
	"strings"
	"testing"
)

// The manual's own tests cannot compile code that imports gRPC.
func TestManualCodeIsInExample(t *testing.T) {
	page, err := os.ReadFile("../docs/grpc.md")
	requireNoError(t, err)
	example, err := os.ReadFile("example_test.go")
	requireNoError(t, err)
	lines := regexp.MustCompile(`(?m)^[+ ](\w.*)$`).FindAllSubmatch(page, -1)
	if len(lines) == 0 {
		t.Fatal("the page has no diff")
	}
	for _, line := range lines {
		if !strings.Contains(string(example), "\t"+string(line[1])) {
			t.Errorf("the example does not have the line %q", line[1])
		}
	}
}
