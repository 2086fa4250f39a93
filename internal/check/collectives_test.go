package check

import (
	"context"
	"fmt"
	"io"
	"runtime"
	"strings"
	"testing"

	"github.com/weft/weft"
	"github.com/weft/weft/internal/config"
	"github.com/weft/weft/wefttest"
)

// everyThirdOnTCP lets the other ranks share memory, so that the ranks that do are not consecutive.
func everyThirdOnTCP(c *config.Config) { c.Transport = []string{"auto", "tcp", "auto"}[c.Job.Rank()%3] }

var collectiveTransports = []struct {
	name   string
	option weft.Option
}{{"shm", weft.WithTransport("shm")}, {"tcp", weft.WithTransport("tcp")}, {"mixed", everyThirdOnTCP}}

func requireCollectivesPass(t *testing.T, transport, ranks int) {
	on := collectiveTransports[transport]
	if on.name == "shm" && runtime.GOOS != "linux" {
		return
	}
	t.Run(fmt.Sprintf("%s/%d", on.name, ranks), func(t *testing.T) {
		lines := runJob(t, ranks, func(int) Config { return Config{Program: "collectives", Seed: uint64(ranks)} }, nil, on.option)
		if len(lines) != len(collectiveCases)+2 {
			t.Errorf("the report is\n%s", strings.Join(lines, "\n"))
		}
	})
}

// The transport rotates with the rank count. The build tag long tests every combination.
func TestCollectives(t *testing.T) {
	for _, ranks := range []int{1, 2, 3, 4, 5, 9} {
		requireCollectivesPass(t, ranks%len(collectiveTransports), ranks)
	}
}

// Different seeds on the ranks simulate data corruption in the library.
func TestCollectivesDetectWrongData(t *testing.T) {
	for _, c := range collectiveCases {
		t.Run(c.title, func(t *testing.T) {
			wefttest.Run(t, 2, func(ctx context.Context, world *weft.Team) error {
				run := &caseRun{out: io.Discard, pattern: newRandomPattern(uint64(world.Rank()))}
				if got := fmt.Sprint(run.run(ctx, world, c)); !strings.Contains(got, ": element ") && !strings.Contains(got, ": byte ") {
					return fmt.Errorf("the case returned %s", got)
				}
				return nil
			})
		})
	}
}
