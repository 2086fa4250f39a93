package faults

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/weft/weft"
)

// touchEveryPage has each rank fill the other's segment, through a mapping that owes nothing to /dev/shm.
func touchEveryPage(bytes int) rankFunc {
	return func(ctx context.Context, world *weft.Team) error {
		array, err := weft.NewArray[uint64](ctx, world, bytes/8)
		if err != nil {
			return err
		}
		theirs, err := array.At(1 - world.Rank()).Slice(ctx)
		if err != nil {
			return err
		}
		fillPattern(theirs, world.Rank())
		mappings, err := os.ReadFile("/proc/self/maps")
		if strings.Contains(string(mappings), "/dev/shm") {
			return fmt.Errorf("the mappings are\n%s", mappings)
		}
		return cmp.Or(err, world.Barrier(ctx), verifyPattern(array.Local(), 1-world.Rank()), array.Close(ctx))
	}
}

func TestSegmentsDoNotUseDevShm(t *testing.T) {
	job{ranks: 2, transport: "shm"}.run(t, touchEveryPage(32<<20))
}

func TestMemoryThatCannotBeHadIsAnError(t *testing.T) {
	const spare, wanted = 512 << 20, 1 << 30
	for name, resource := range map[string]int{"address space": unix.RLIMIT_AS, "file size": unix.RLIMIT_FSIZE} {
		t.Run(name, func(t *testing.T) {
			job{ranks: 2, transport: "shm"}.run(t, func(ctx context.Context, world *weft.Team) error {
				limit := uint64(8 << 20)
				if resource == unix.RLIMIT_AS {
					status, err := os.ReadFile("/proc/self/statm")
					if _, scanErr := fmt.Sscan(string(status), &limit); scanErr != nil {
						return cmp.Or(err, scanErr)
					}
					limit = limit*uint64(os.Getpagesize()) + spare
				}
				if world.Rank() == 1 {
					if err := unix.Setrlimit(resource, &unix.Rlimit{Cur: limit, Max: limit}); err != nil {
						return err
					}
				}
				_, err := weft.NewArray[byte](ctx, world, world.Rank()*wanted)
				if expected := []string{"rank 1", "memory"}[world.Rank()]; !strings.Contains(fmt.Sprint(err), expected) {
					return fmt.Errorf("NewArray returned %s, which does not mention %q", fmt.Sprint(err), expected)
				}
				return touchEveryPage(1<<20)(ctx, world)
			})
		})
	}
}
