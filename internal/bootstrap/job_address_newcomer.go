package bootstrap

import (
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/weft/weft/internal/acceptlimit"
	"github.com/weft/weft/internal/identity"
	"github.com/weft/weft/internal/pmi"
	"github.com/weft/weft/internal/wire"
)

var errRefused = errors.New("the running job refused this process")

// newcomerJob is the Job of a process that joins a running job at its address.
type newcomerJob struct {
	address          jobAddress
	index, localRank int
	response         admissionResponse
}

func newNewcomerJob(address jobAddress, index int) *newcomerJob {
	variables := slices.Concat([]string{pmi.EnvLocalRank, "LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"}, pmiLocalRankVariables)
	return &newcomerJob{address: address, index: index, localRank: readLocalRank(max(index, 0), variables...)}
}

func (j *newcomerJob) Rank() int            { return j.response.JobRank }
func (j *newcomerJob) LocalRank() int       { return j.localRank }
func (j *newcomerJob) LocalSize() int       { return j.response.LocalSize }
func (j *newcomerJob) Oversubscribed() bool { return isOversubscribed(j.LocalSize()) }
func (j *newcomerJob) MaySpanHosts() bool   { return !j.address.isLoopback }
func (j *newcomerJob) ReportFailedRank(int) {}
func (j *newcomerJob) Close() error         { return nil }

func (j *newcomerJob) Size() int {
	if j.response.Welcome == nil {
		return 1
	}
	return len(j.response.Welcome.Members)
}

func (j *newcomerJob) LookupAddress(_ context.Context, rank int) ([]byte, error) {
	address, found := j.response.Addresses[rank]
	if !found {
		return nil, fmt.Errorf("rank %d was not in the job when this process joined it", rank)
	}
	return slices.Clone(address), nil
}

func (j *newcomerJob) Exchange(parent context.Context, address []byte) ([]byte, error) {
	if err := checkAddressSize(address); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(parent, j.address.timeout)
	defer cancel()
	s := &admissionSearch{jobAddress: j.address, request: admissionRequest{wire.Version, address, j.index}, stop: cancel}
	for _, host := range j.address.hosts {
		s.attempts.Go(func() { s.searchHost(ctx, host) })
	}
	s.attempts.Wait()
	switch {
	case s.response != nil:
		j.response = *s.response
		return slices.Clone(j.response.Secret), markJoined(envJoin)
	case s.refusal != nil:
		return nil, s.refusal
	case parent.Err() != nil:
		return nil, parent.Err()
	}
	err := fmt.Errorf("%w at %s within %v (%s)", ErrNotAdmitted, j.address.text, j.address.timeout, envStartTimeout)
	if s.lastErr != nil {
		err = fmt.Errorf("%w; a job listens there only during Replace and Grow: %w", err, s.lastErr)
	}
	return nil, err
}

// admissionSearch is the state of one call of Exchange. It holds a connection to every leader that listens, since any may admit it.
type admissionSearch struct {
	jobAddress
	request  admissionRequest
	stop     context.CancelFunc
	attempts sync.WaitGroup
	// activeAddresses holds the IP addresses that are being tried.
	activeAddresses sync.Map

	mu               sync.Mutex
	response         *admissionResponse
	refusal, lastErr error
}

// searchHost resolves host for each attempt, since the addresses of a Kubernetes service change as pods restart.
func (s *admissionSearch) searchHost(ctx context.Context, host string) {
	// A leader closes the connection between recruiting and admitting.
	wasDisconnected := make(chan struct{}, 1)
	longestBackoff := max(maxBackoff, time.Duration(len(s.hosts))*initialBackoff)
	for backoff := initialBackoff; ctx.Err() == nil; backoff = min(2*backoff, longestBackoff) {
		ips, err := net.DefaultResolver.LookupHost(ctx, host)
		s.recordFailure(ctx, err)
		for _, ip := range ips {
			if _, isActive := s.activeAddresses.LoadOrStore(ip, nil); !isActive {
				s.attempts.Go(func() { s.runAttempt(ctx, ip, wasDisconnected) })
			}
		}
		select {
		case <-time.After(backoff):
		case <-wasDisconnected:
			backoff = initialBackoff / 2
		case <-ctx.Done():
		}
	}
}

func (s *admissionSearch) runAttempt(ctx context.Context, ip string, wasDisconnected chan<- struct{}) {
	address := net.JoinHostPort(ip, s.port)
	response, wasConnected, err := s.requestAdmission(ctx, address)
	s.activeAddresses.Delete(ip)
	switch {
	case errors.Is(err, identity.ErrWrongSecret):
		s.finish(nil, fmt.Errorf("%w: the listener at %s has a different secret (%s)", errRefused, address, envSecret))
	case err != nil:
		s.recordFailure(ctx, err)
		if wasConnected {
			select {
			case wasDisconnected <- struct{}{}:
			default:
			}
		}
	case response.Error != "":
		s.finish(nil, fmt.Errorf("%w at %s: %s", errRefused, address, response.Error))
	case len(response.Secret) != SecretSize || !response.Welcome.Includes(response.JobRank):
		s.finish(nil, fmt.Errorf("%w: the response from %s is malformed", errRefused, address))
	default:
		s.finish(&response, nil)
	}
}

func (s *admissionSearch) requestAdmission(ctx context.Context, address string) (response admissionResponse, wasConnected bool, err error) {
	dialer := tls.Dialer{NetDialer: &net.Dialer{Timeout: connectTimeout}, Config: s.tls}
	conn, err := dialer.DialContext(ctx, "tcp", address)
	if err != nil {
		return response, false, err
	}
	defer acceptlimit.CloseWith(ctx, conn.(*tls.Conn).NetConn())()
	if err = json.NewEncoder(conn).Encode(s.request); err == nil {
		err = json.NewDecoder(conn).Decode(&response)
	}
	return response, true, err
}

func (s *admissionSearch) recordFailure(ctx context.Context, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err != nil && ctx.Err() == nil {
		s.lastErr = err
	}
}

// finish keeps the first outcome. To another team that admits this process too, it is a failed member.
func (s *admissionSearch) finish(response *admissionResponse, refusal error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.response == nil && s.refusal == nil {
		s.response, s.refusal = response, refusal
	}
	s.stop()
}
