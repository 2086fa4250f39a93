package bootstrap

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"strconv"
	"sync/atomic"
	"syscall"

	"github.com/weft/weft/internal/pmi"
)

// pmiJob is a Job under a PMI-1 launcher.
type pmiJob struct {
	storeJob
	client       *pmiClient
	underWeftRun bool
	// isNewcomer is set if weft run has started the process for a running job.
	isNewcomer      bool
	failureReported atomic.Bool
}

func joinByDescriptor(ctx context.Context) (Job, error) {
	fd, fdErr := parseEnvInt(pmi.EnvFD)
	rank, rankErr := parseEnvInt(pmi.EnvRank)
	size, sizeErr := parseEnvInt(pmi.EnvSize)
	if err := cmp.Or(fdErr, rankErr, sizeErr); err != nil {
		return nil, err
	}
	if err := checkRank(rank, size); err != nil {
		return nil, fmt.Errorf("%s and %s disagree: %w", pmi.EnvRank, pmi.EnvSize, err)
	}
	socket, err := claimSocket(fd)
	if err != nil {
		return nil, err
	}
	j := &pmiJob{storeJob: storeJob{rank: rank, size: size}, client: newPMIClient(socket)}
	err = j.initialize(ctx)
	if errors.Is(err, syscall.EPIPE) {
		err = fmt.Errorf("%w: a task joins its job once, and an earlier program may have (for a job of its own, set %s=1)", err, EnvSize)
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("initialize PMI: %w", err), socket.Close())
	}
	if j.underWeftRun {
		return &weftRunJob{pmiJob: j}, nil
	}
	return j, nil
}

func (j *pmiJob) initialize(ctx context.Context) error {
	reply, err := j.client.call(ctx, "response_to_init", "init", "pmi_version", "1", "pmi_subversion", "1")
	if err != nil {
		return err
	}
	j.underWeftRun = reply[pmi.FailedRankCommand] == "1"
	if j.underWeftRun {
		hostCount, _ := strconv.Atoi(reply[pmi.HostCountField])
		j.singleHost = hostCount == 1
		j.localRank = readLocalRank(j.rank, pmi.EnvLocalRank)
		j.localSize = cmp.Or(getEnvIntOrZero(pmi.EnvLocalSize), j.size)
		j.oversubscribed = os.Getenv(pmi.EnvOversubscribed) == "true"
		if jobRank, err := strconv.Atoi(reply[pmi.JobRankField]); err == nil {
			j.rank, j.isNewcomer = jobRank, true
		}
	} else {
		localRankCount := countLocalPMIRanks(j.size)
		hostCount := max(1, getEnvIntOrZero("FLUX_JOB_NNODES"))
		j.singleHost = localRankCount == j.size
		j.localRank = readLocalRank(j.rank, pmiLocalRankVariables...)
		j.localSize = cmp.Or(localRankCount, (j.size-1)/hostCount+1)
		j.oversubscribed = isOversubscribed(j.localSize)
	}
	if reply["kvsname"] == "" { // weft run saves the round trip
		reply, err = j.client.call(ctx, "my_kvsname", "get_my_kvsname")
	}
	j.store = &pmiStore{client: j.client, name: reply["kvsname"]}
	j.storeIsEncrypted = j.underWeftRun
	return err
}

func (j *pmiJob) ReportFailedRank(rank int) {
	if j.underWeftRun && !j.failureReported.Swap(true) {
		// A failing rank cannot act on a write error.
		_, _ = j.client.socket.Write(pmi.Format(pmi.FailedRankCommand, "rank", strconv.Itoa(rank)))
	}
}

// Variables that MPICH's mpiexec -pmi-port sets in place of PMI_FD and the rest.
const (
	envPort   = "PMI_PORT"
	envPortID = "PMI_ID"
)

// joinByPort connects to the launcher, which then assigns the rank.
func joinByPort(ctx context.Context) (Job, error) {
	id, err := parseEnvInt(envPortID)
	if err != nil {
		return nil, err
	}
	name := fmt.Sprint(os.Getenv(envPort), " ", id)
	if err := checkNotJoined(name); err != nil {
		return nil, err
	}
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", resolveOwnHostname(os.Getenv(envPort)))
	if err != nil {
		return nil, fmt.Errorf("reach the launcher at %s: %w", envPort, err)
	}
	j := &pmiJob{client: newPMIClient(conn)}
	if err = j.requestRankAndSize(ctx, id); err == nil {
		err = cmp.Or(markJoined(name), j.initialize(ctx))
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("initialize PMI: %w", err), conn.Close())
	}
	return j, nil
}

func (j *pmiJob) requestRankAndSize(ctx context.Context, id int) error {
	if _, err := j.client.call(ctx, "initack", "initack", "pmiid", strconv.Itoa(id)); err != nil {
		return err
	}
	var size, rank string
	for range 3 { // size, rank and debug, a line each
		setting, err := j.client.receive(ctx)
		if err != nil {
			return err
		}
		size, rank = cmp.Or(setting["size"], size), cmp.Or(setting["rank"], rank)
	}
	if _, err := fmt.Sscan(size+" "+rank, &j.size, &j.rank); err != nil {
		return fmt.Errorf("the launcher sent the invalid size %q or rank %q", size, rank)
	}
	return checkRank(j.rank, j.size)
}
