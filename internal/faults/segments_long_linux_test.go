//go:build long

package faults

import "testing"

// Each rank gets a mount namespace of its own, which needs root or unprivileged user namespaces.
func TestLongSegmentsWhateverDevShmIs(t *testing.T) {
	for name, mount := range map[string]string{
		"small":     "-o size=1m none /dev/shm",
		"read-only": "-o ro none /dev/shm",
		"absent":    "none /dev",
	} {
		t.Run(name, func(t *testing.T) {
			wrapper := []string{"unshare", "--map-root-user", "--mount", "sh", "-c", "mount -t tmpfs " + mount + ` && exec "$@"`, "sh"}
			job{ranks: 2, transport: "shm", wrapper: wrapper}.run(t, touchEveryPage(256<<20))
		})
	}
}

func TestLongOpeningAndClosingLeaksNothing(t *testing.T) { checkJobsLeakNothing(t, 1000) }
