package main

import (
	"strings"
	"testing"
)

func TestFlagsThatSelectNoWorkAreUsageErrors(t *testing.T) {
	for args, expected := range map[string]string{
		"check am-alltoall --max-size 0":         "--max-size is 0",
		"check am-alltoall --iters 0":            "--iters is 0",
		"check atomics --iters 0":                "--iters is 0",
		"check atomics -o bxor -z float":         "--op bxor is not defined for --type float",
		"check atomics --op=":                    `--op is ""`,
		"bench --sizes 0":                        "size 0",
		"bench --cells stream --sizes 16777216":  "at most 1048576 bytes",
		"bench --round -1ms":                     "--round is -1ms",
		"bench --cells startup --cpuprofile out": "--cpuprofile would write nothing",
	} {
		if got := runWeft(t, strings.Fields(args)...); got.status != 2 || !strings.Contains(got.stderr, expected) {
			t.Errorf("%s: expected status 2 and %q, got %v", args, expected, got)
		}
	}
}
