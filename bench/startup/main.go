// Startup joins, passes one barrier and exits, as c/mpi_startup.c does. Its time is taken around the launcher.
package main

import (
	"context"

	"github.com/weft/weft"
)

func main() {
	weft.Main(func(ctx context.Context, world *weft.Team) error { return world.Barrier(ctx) })
}
