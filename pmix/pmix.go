// Package pmix lets a job start with no settings under a launcher that serves PMIx, such as "srun --mpi=pmix", Open MPI's
// mpirun and prterun:
//
//	weft.Main(body, pmix.Bootstrap())
//
// It loads libpmix only under such a launcher, and needs no C toolchain. A program that uses it still runs under
// every other launcher, and on a host with no such library.
package pmix

import (
	"context"

	"github.com/weft/weft"
	"github.com/weft/weft/internal/bootstrap"
	"github.com/weft/weft/internal/config"
	"github.com/weft/weft/pmix/internal/client"
)

// Bootstrap makes [weft.Main] and [weft.Join] exchange the ranks' addresses and the job's secret through the launcher's
// PMIx server, if it has one. If libpmix cannot be loaded or cannot connect, they use the coordinator if that has
// its settings, and otherwise fail with an error that gives the cause.
func Bootstrap() weft.Option {
	return func(c *config.Config) { c.ConnectPMIx = connect }
}

func connect(ctx context.Context) (bootstrap.PMIxSession, error) {
	return client.Connect(ctx, client.GetLibraryName())
}
