package bootstrap

import (
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"strings"
	"sync/atomic"
)

const (
	envPMIxRank      = "PMIX_RANK"
	envPMIxNamespace = "PMIX_NAMESPACE"
	// slurmNamespacePrefix is followed by "JOB.STEP".
	slurmNamespacePrefix = "slurm.pmix."
	// addressTableKey is where rank 0 publishes the addresses of all ranks, each after its size in 2 bytes.
	addressTableKey = "weft-addresses"
)

// PMIxSession is a connection to the launcher's PMIx server, and what that says about this process.
type PMIxSession struct {
	Store
	Rank, Size int
	// LocalRank is -1, and LocalSize 0, if the server does not give it.
	LocalRank, LocalSize int
}

// PMIxConnector opens a PMIxSession. Package pmix has one, since it needs a C library.
type PMIxConnector func(context.Context) (PMIxSession, error)

// pmixJob is a Job under a PMIx launcher. Each rank receives all addresses and then ends its session, because
// Slurm kills every task of a step when one exits with a session open.
type pmixJob struct {
	storeJob
	addresses atomic.Pointer[[][]byte]
	hasLeft   atomic.Bool
}

// isUnderSlurmPMIx reports whether the PMIx variables are Slurm's. They may be those of an outer step.
func isUnderSlurmPMIx() bool {
	return strings.HasPrefix(os.Getenv(envPMIxNamespace), slurmNamespacePrefix)
}

func formatPMIxRankID() string {
	return os.Getenv(envPMIxNamespace) + " " + os.Getenv(envPMIxRank)
}

func joinByPMIx(ctx context.Context, connect PMIxConnector) (Job, error) {
	session, err := connect(ctx)
	if err != nil {
		return nil, fmt.Errorf("connect to the launcher's PMIx server: %w", err)
	}
	if err := cmp.Or(checkRank(session.Rank, session.Size), markJoined(formatPMIxRankID())); err != nil {
		return nil, errors.Join(err, session.Close())
	}
	j := &pmixJob{storeJob: storeJob{
		store: session.Store, rank: session.Rank, size: session.Size, localRank: session.LocalRank,
		localSize: max(session.LocalSize, 1), singleHost: session.LocalSize == session.Size,
	}}
	if j.localRank < 0 {
		j.localRank = j.rank
	}
	j.oversubscribed = isOversubscribed(j.localSize)
	return j, nil
}

func (j *pmixJob) Exchange(ctx context.Context, address []byte) ([]byte, error) {
	secret, err := j.storeJob.Exchange(ctx, address)
	if err == nil && j.rank == 0 {
		err = j.publishAddressTable(ctx)
	}
	if err == nil {
		err = j.waitForBarrier(ctx)
	}
	if err != nil {
		return nil, err
	}
	table, err := j.get(ctx, 0, addressTableKey)
	if err != nil {
		return nil, err
	}
	addresses, err := parseAddressTable(table, j.size)
	if err != nil {
		return nil, err
	}
	j.addresses.Store(&addresses)
	return secret, j.storeJob.Close()
}

// publishAddressTable saves each rank a request to its server for each other rank.
func (j *pmixJob) publishAddressTable(ctx context.Context) error {
	var table []byte
	for rank := range j.size {
		address, err := j.storeJob.LookupAddress(ctx, rank)
		if err := cmp.Or(err, checkAddressSize(address)); err != nil {
			return err
		}
		table = binary.LittleEndian.AppendUint16(table, uint16(len(address)))
		table = append(table, address...)
	}
	return j.put(ctx, addressTableKey, table)
}

func parseAddressTable(table []byte, rankCount int) (addresses [][]byte, err error) {
	for len(table) >= 2 {
		end := 2 + int(binary.LittleEndian.Uint16(table))
		if end > len(table) {
			break
		}
		addresses, table = append(addresses, table[2:end]), table[end:]
	}
	if len(addresses) != rankCount || len(table) != 0 {
		return nil, fmt.Errorf("rank 0 published %d addresses and %d more bytes, expected %d addresses", len(addresses), len(table), rankCount)
	}
	return addresses, nil
}

func (j *pmixJob) LookupAddress(ctx context.Context, rank int) ([]byte, error) {
	addresses := j.addresses.Load()
	switch err := cmp.Or(checkRank(rank, j.size), ctx.Err()); {
	case err != nil:
		return nil, err
	case j.hasLeft.Load():
		return nil, errClosed
	case addresses == nil:
		return nil, errNotExchanged
	}
	return bytes.Clone((*addresses)[rank]), nil
}

func (j *pmixJob) Close() error {
	j.hasLeft.Store(true)
	return j.storeJob.Close()
}
