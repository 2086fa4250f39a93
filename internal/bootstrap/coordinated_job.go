package bootstrap

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"sync/atomic"
	"time"

	"github.com/weft/weft/internal/acceptlimit"
	"github.com/weft/weft/internal/identity"
	"github.com/weft/weft/internal/wire"
)

// A rank sends the coordinator a joinRequest. It gets one joinResponse immediately and, if it is admitted, another
// once all ranks have joined. Both are JSON.
type joinRequest struct {
	Version    int
	Job        string
	Rank, Size int
	Host       string
	Address    []byte `json:"Card"` // PMI's "business card"
}

type joinResponse struct {
	Error    string `json:"Refusal,omitempty"` // why the job cannot start
	OtherJob bool   `json:",omitempty"`        // another job uses the port, or rank 0 has joined a running one

	Secret    []byte   `json:",omitempty"`
	Hosts     []string `json:",omitempty"`
	Addresses [][]byte `json:"Cards,omitempty"`
}

const (
	// connectTimeout bounds one attempt to reach the coordinator.
	connectTimeout = 10 * time.Second
	// responseTimeout bounds the sending of the final response.
	responseTimeout            = time.Minute
	initialBackoff, maxBackoff = 5 * time.Millisecond, 500 * time.Millisecond
)

// coordinatedJob is a Job whose ranks exchange addresses through rank 0. Each rank receives all addresses, so none
// depends on rank 0 afterwards.
type coordinatedJob struct {
	config    coordinatorConfig
	request   joinRequest
	localRank int
	// rankID is the value for markJoined.
	rankID string

	published, closed atomic.Bool
	response          atomic.Pointer[joinResponse]
}

func joinByCoordinator(t task) (Job, error) {
	if !isSet(t.sizeVariable) {
		return nil, t.newUnknownSizeError()
	}
	size, err := parseEnvInt(t.sizeVariable)
	if err != nil {
		return nil, err
	}
	config, configErr := t.buildCoordinatorConfig(size)
	rank, rankErr := parseEnvInt(t.rankVariable)
	host, hostErr := os.Hostname()
	if err := cmp.Or(configErr, rankErr, hostErr); err != nil {
		return nil, err
	}
	if err := checkRank(rank, size); err != nil {
		return nil, fmt.Errorf("%s and %s disagree: %w", t.rankVariable, t.sizeVariable, err)
	}
	request := joinRequest{Version: wire.Version, Job: config.jobID, Rank: rank, Size: size, Host: host}
	j := &coordinatedJob{config: config, request: request, localRank: readLocalRank(rank, t.localRankVariables...)}
	j.rankID = fmt.Sprint(config.address, " ", rank, " ", config.jobID)
	if t.hasPMIxServer { // A child process may have the option that this one lacks.
		j.rankID = formatPMIxRankID()
	}
	if err := checkNotJoined(j.rankID); err != nil {
		return nil, err
	}
	return j, nil
}

func (j *coordinatedJob) Rank() int            { return j.request.Rank }
func (j *coordinatedJob) Size() int            { return j.request.Size }
func (j *coordinatedJob) LocalRank() int       { return j.localRank }
func (j *coordinatedJob) MaySpanHosts() bool   { return !j.config.singleHost }
func (j *coordinatedJob) ReportFailedRank(int) {}

func (j *coordinatedJob) Oversubscribed() bool { return isOversubscribed(j.LocalSize()) }

func (j *coordinatedJob) LocalSize() int {
	localRankCount := 0
	if response := j.response.Load(); response != nil {
		for _, host := range response.Hosts {
			if host == j.request.Host {
				localRankCount++
			}
		}
	}
	return localRankCount
}

func (j *coordinatedJob) Exchange(ctx context.Context, address []byte) ([]byte, error) {
	if err := checkAddressSize(address); err != nil {
		return nil, err
	}
	if j.closed.Load() {
		return nil, errClosed
	}
	if j.published.Swap(true) {
		return nil, errExchanged
	}
	request := j.request
	request.Address = bytes.Clone(address)
	exchange := j.config.joinCoordinator
	if request.Rank == 0 {
		exchange = j.config.runCoordinator
	}
	response, err := exchange(ctx, request)
	if err != nil {
		return nil, fmt.Errorf("rank %d of %d, joining the job at %s: %w", request.Rank, request.Size, j.config.address, err)
	}
	j.response.Store(&response)
	return bytes.Clone(response.Secret), markJoined(j.rankID)
}

func (j *coordinatedJob) LookupAddress(ctx context.Context, rank int) ([]byte, error) {
	response := j.response.Load()
	switch err := cmp.Or(checkRank(rank, j.Size()), ctx.Err()); {
	case err != nil:
		return nil, err
	case j.closed.Load():
		return nil, errClosed
	case response == nil:
		return nil, errNotExchanged
	}
	return bytes.Clone(response.Addresses[rank]), nil
}

func (j *coordinatedJob) Close() error {
	j.closed.Store(true)
	return nil
}

// joinCoordinator sends request to the coordinator, retrying with exponential backoff until that listens.
func (r coordinatorConfig) joinCoordinator(ctx context.Context, request joinRequest) (joinResponse, error) {
	deadline := time.Now().Add(r.timeout)
	var lastErr error
	for backoff := initialBackoff; time.Now().Before(deadline); backoff = min(2*backoff, maxBackoff) {
		response, final, err := r.tryJoin(ctx, request, min(connectTimeout, time.Until(deadline)), deadline)
		if final && (err == nil || ctx.Err() == nil) {
			return response, err
		}
		if lastErr == nil || !os.IsTimeout(err) { // the deadline may have truncated the last attempt
			lastErr = err
		}
		select {
		case <-ctx.Done():
			return joinResponse{}, ctx.Err()
		case <-time.After(min(backoff, time.Until(deadline))):
		}
	}
	return joinResponse{}, fmt.Errorf("rank 0 was not reached within %v (%s): %w", r.timeout, envStartTimeout, lastErr)
}

// tryJoin makes one connection. An error that is not final may be transient. timeout ends with the handshake, and deadline applies
// from then on: a slow coordinator may still admit a request that has been sent, and would take the next for another process's.
func (r coordinatorConfig) tryJoin(
	ctx context.Context, request joinRequest, timeout time.Duration, deadline time.Time,
) (_ joinResponse, final bool, _ error) {
	var response joinResponse
	dialer := net.Dialer{Deadline: time.Now().Add(timeout)}
	conn, err := dialer.DialContext(ctx, r.network, resolveOwnHostname(r.address))
	if err != nil {
		return response, false, err
	}
	defer acceptlimit.CloseWith(ctx, conn)()
	_ = conn.SetDeadline(dialer.Deadline)
	session := conn
	if r.tls != nil {
		client := tls.Client(conn, r.tls)
		if err := client.HandshakeContext(ctx); errors.Is(err, identity.ErrWrongSecret) {
			return response, true, fmt.Errorf("the coordinator has a different secret: %s must be the same for all ranks", envSecret)
		} else if err != nil {
			return response, false, err
		}
		session = client
	}
	_ = conn.SetDeadline(deadline)
	if err := json.NewEncoder(session).Encode(request); err != nil {
		return response, false, err
	}
	decoder := json.NewDecoder(session)
	if err := decoder.Decode(&response); err != nil {
		return response, false, err
	}
	if response.Error == "" && !response.OtherJob {
		// The coordinator times out before this deadline, and reports which ranks are missing.
		_ = conn.SetDeadline(time.Now().Add(r.timeout + responseTimeout))
		if err := decoder.Decode(&response); err != nil {
			return response, true, fmt.Errorf("rank 0 was lost before all had joined: %w", err)
		}
	}
	if response.OtherJob {
		return response, false, errors.New("another job's coordinator is listening on that port")
	}
	if response.Error != "" {
		return response, true, errors.New(response.Error)
	}
	if len(response.Addresses) != request.Size || len(response.Secret) != SecretSize {
		return response, true, fmt.Errorf("rank 0 sent %d addresses and a secret of %d bytes, expected %d and %d",
			len(response.Addresses), len(response.Secret), request.Size, SecretSize)
	}
	return response, true, nil
}
