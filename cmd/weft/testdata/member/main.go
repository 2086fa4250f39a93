// Command member is a weft program for the launcher's tests. After a first
// barrier, its last rank does what the argument says while the others wait for it.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"syscall"
	"time"

	"github.com/weft/weft"
)

func main() {
	weft.Main(func(ctx context.Context, world *weft.Team) error {
		if scenario := scenarios[os.Args[1]]; scenario != nil {
			return scenario(ctx, world)
		}
		if err := world.Barrier(ctx); err != nil {
			return err
		}
		fmt.Println("ready")
		if world.Rank() < world.Size()-1 {
			return world.Barrier(ctx)
		}
		switch os.Args[1] {
		case "exit":
			os.Exit(3)
		case "exit-zero":
			os.Exit(0)
		case "panic":
			panic("injected failure")
		case "error":
			return errors.New("injected failure")
		case "kill":
			return errors.Join(syscall.Kill(os.Getpid(), syscall.SIGKILL), world.Barrier(ctx))
		case "sleep":
			time.Sleep(2 * time.Minute)
		}
		return world.Barrier(ctx)
	})
}
