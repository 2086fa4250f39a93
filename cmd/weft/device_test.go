package main

import (
	"strings"
	"testing"
)

func TestWithNoGPU(t *testing.T) {
	run := func(args ...string) jobResult {
		job := newJob(t, args...)
		job.Env = append(job.Env, "CUDA_VISIBLE_DEVICES=")
		return job.run()
	}
	if got := run("info"); got.status != 0 || !strings.Contains(got.stdout, "Devices\n  none: cuda: ") {
		t.Errorf("info lists a GPU: %v", got)
	}
	for _, command := range []string{"check", "bench"} {
		run(command, "-n", "2", "-D", "cuda").expectFailure(t, 1, "CUDA driver")
	}
}
