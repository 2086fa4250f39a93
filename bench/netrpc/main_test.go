package main

import (
	"encoding/json"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/weft/weft/internal/bench"
)

// mainVariable makes the test binary run as the command, as the client and as the server that it starts.
const mainVariable = "NETRPC_TEST_MAIN"

func TestMain(m *testing.M) {
	if os.Getenv(mainVariable) != "" {
		main()
		return
	}
	m.Run()
}

func runCommand(t *testing.T, args string) ([]byte, error) {
	cmd := exec.CommandContext(t.Context(), os.Args[0], strings.Fields(args)...)
	cmd.Env = append(os.Environ(), mainVariable+"=1")
	return cmd.CombinedOutput()
}

func TestEveryTransportPrintsOneResult(t *testing.T) {
	for args, expected := range map[string]bench.Case{
		"-transport shm -size 65536":                          {Benchmark: "service", Ranks: 2, Bytes: 65536, Goroutines: 1},
		"-transport tls -goroutines 3":                        {Benchmark: "service", Ranks: 2, Bytes: 64, Goroutines: 3},
		"-transport tcp -case service-cpu-1000 -goroutines 0": {Benchmark: "service-cpu-1000", Ranks: 2, Bytes: 64},
	} {
		output, err := runCommand(t, "-round 0 "+args)
		var result bench.Result
		if err != nil || json.Unmarshal(output, &result) != nil || result.Case != expected || result.Nanoseconds <= 0 {
			t.Errorf("%s: got %s, %v; expected a result for %v", args, output, err, expected)
		}
	}
}

func TestInvalidFlagsAreNamed(t *testing.T) {
	for args, expected := range map[string]string{
		"-transport udp": `unknown transport "udp"`,
		"-case pingpong": `"pingpong" is not a service case`,
		"-size 4":        "invalid size 4",
		"-goroutines 0":  "invalid goroutine count 0",
	} {
		if output, err := runCommand(t, args); err == nil || !strings.Contains(string(output), expected) {
			t.Errorf("%s: got %s, %v; expected %q", args, output, err, expected)
		}
	}
}
