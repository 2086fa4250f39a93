package faults

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"

	"go.uber.org/goleak"

	"github.com/weft/weft"
	"github.com/weft/weft/internal/memory"
	"github.com/weft/weft/wefttest"
)

func TestOpeningAndClosingLeaksNothing(t *testing.T) { checkJobsLeakNothing(t, 200) }

// checkJobsLeakNothing counts what the whole process holds, so it must not run in parallel with another test.
func checkJobsLeakNothing(t *testing.T, jobs int) {
	forEachTransport(t, func(t *testing.T, transport string) {
		// The first job makes the runtime open its poller.
		wefttest.Run(t, 2, exerciseAllPairs, weft.WithTransport(transport))
		goroutines, before := goleak.IgnoreCurrent(), countResources(t)
		for i := 0; i < jobs && !t.Failed(); i++ {
			wefttest.Run(t, 2, exerciseAllPairs, weft.WithTransport(transport))
		}
		goleak.VerifyNone(t, goroutines)

		// The runtime adds some private mappings of its own, but not one for every job.
		memory.RunFinalizers() // Slices from Make and Array.Local stay mapped until they are collected.
		after := countResources(t)
		if after.descriptors > before.descriptors || after.sharedMappings > before.sharedMappings || after.mappings >= before.mappings+jobs {
			t.Errorf("the process held %+v before %d jobs, and %+v after", before, jobs, after)
		}
	})
}

type resourceCounts struct{ descriptors, mappings, sharedMappings int }

var sharedMapping = regexp.MustCompile(`(?m)^\S+ ...s `)

func countResources(t *testing.T) resourceCounts {
	descriptors, err := os.ReadDir("/proc/self/fd")
	if err != nil {
		t.Fatal(err)
	}
	maps, err := os.ReadFile("/proc/self/maps")
	if err != nil {
		t.Fatal(err)
	}
	return resourceCounts{len(descriptors), strings.Count(string(maps), "\n"), len(sharedMapping.FindAll(maps, -1))}
}

func TestChildProcessesInheritNothing(t *testing.T) {
	t.Parallel()
	weftDescriptor := regexp.MustCompile(`socket:|memfd:|anon_inode:`)
	runPair(t, func(ctx context.Context, world *weft.Team, _ *weft.Peer) error {
		if err := exerciseAllPairs(ctx, world); err != nil {
			return err
		}
		listing, err := exec.CommandContext(ctx, "ls", "-l", "/proc/self/fd/").Output()
		if err != nil {
			return err
		}
		if weftDescriptor.Match(listing) || !strings.Contains(string(listing), "1 -> pipe:") {
			return fmt.Errorf("a child has these descriptors:\n%s", listing)
		}
		// The child's exit must not have affected the connections.
		return runRingRounds(ctx, world, 1)
	})
}
