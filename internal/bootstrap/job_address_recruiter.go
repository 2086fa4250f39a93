package bootstrap

import (
	"bytes"
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/weft/weft/internal/acceptlimit"
	"github.com/weft/weft/internal/admission"
	"github.com/weft/weft/internal/wire"
)

// Recruit waits until enough processes are connected at once.
func (j *addressedJob) Recruit(ctx context.Context, request admission.Request) ([]admission.Process, error) {
	ctx, cancel := context.WithTimeout(ctx, j.address.timeout)
	defer cancel()
	var mu sync.Mutex
	// waiting has an entry for each connection, and a process can have several.
	var waiting, selected []*admissionRequest
	err := j.address.serve(ctx, func(conn net.Conn, r *admissionRequest) {
		mu.Lock()
		waiting = append(waiting, r)
		if processes := listDistinct(waiting); selected == nil && len(processes) >= len(request.Vacancies) {
			selected = assignVacancies(processes, request.Vacancies)
			cancel()
		}
		mu.Unlock()
		_, _ = io.Copy(io.Discard, conn) // until either end closes it
		mu.Lock()
		defer mu.Unlock()
		if ctx.Err() == nil {
			waiting = slices.DeleteFunc(waiting, func(other *admissionRequest) bool { return other == r })
		}
	})
	if err != nil {
		return nil, err
	}
	if selected == nil {
		return nil, fmt.Errorf("%d of %d came to %s within %v (%s)",
			len(listDistinct(waiting)), len(request.Vacancies), j.address.text, j.address.timeout, envStartTimeout)
	}
	// Leaders do not know each other's choices, so the low half of a job rank is random.
	first := (request.HighestJobRank>>32+1)<<32 + int(rand.Int32())
	processes := make([]admission.Process, len(selected))
	for i, r := range selected {
		processes[i] = admission.Process{JobRank: first + i, Address: r.Address}
	}
	return processes, nil
}

func listDistinct(requests []*admissionRequest) (distinct []*admissionRequest) {
	seen := make(map[string]bool, len(requests))
	for _, r := range requests {
		if !seen[string(r.Address)] {
			seen[string(r.Address)] = true
			distinct = append(distinct, r)
		}
	}
	return distinct
}

// assignVacancies gives a restarted process its own index if that is vacant, and the rest to those that came first.
func assignVacancies(processes []*admissionRequest, vacancies []admission.Vacancy) []*admissionRequest {
	assigned := make([]*admissionRequest, len(vacancies))
	var others []*admissionRequest
	for _, r := range processes {
		i, isVacant := slices.BinarySearchFunc(vacancies, r.Index, func(v admission.Vacancy, index int) int { return v.Index - index })
		if isVacant && assigned[i] == nil {
			assigned[i] = r
		} else {
			others = append(others, r)
		}
	}
	for i := range assigned {
		if assigned[i] == nil {
			assigned[i], others = others[0], others[1:]
		}
	}
	return assigned
}

// Admit serves the welcome until ctx ends. The processes keep dialing, also after the leader that recruited them has failed.
func (j *addressedJob) Admit(ctx context.Context, processes []admission.Process, welcome admission.Welcome) error {
	response := admissionResponse{Secret: j.secret, LocalSize: j.LocalSize(), Welcome: &welcome, Addresses: map[int][]byte{}}
	if !j.MaySpanHosts() {
		response.LocalSize = len(welcome.FirstRanks) + len(welcome.Newcomers)
	}
	for _, rank := range welcome.FirstRanks {
		address, err := j.LookupAddress(ctx, rank)
		if err != nil {
			return err
		}
		response.Addresses[rank] = address
	}
	return j.address.serve(ctx, func(conn net.Conn, r *admissionRequest) {
		if i := slices.IndexFunc(processes, func(p admission.Process) bool { return bytes.Equal(p.Address, r.Address) }); i >= 0 {
			own := response
			own.JobRank = processes[i].JobRank
			_ = json.NewEncoder(conn).Encode(own) // if that fails, the process dials again
		}
		_, _ = io.Copy(io.Discard, conn)
	})
}

// serve passes each valid request of a holder of the secret to handle, until ctx ends.
func (a jobAddress) serve(ctx context.Context, handle func(net.Conn, *admissionRequest)) error {
	listener, err := a.listen(ctx)
	if err != nil {
		return fmt.Errorf("%s: %w", EnvJobAddress, err)
	}
	acceptlimit.Serve(ctx, listener, func(conn net.Conn, markAuthenticated func()) {
		session, r := tls.Server(conn, a.tls), new(admissionRequest)
		if json.NewDecoder(io.LimitReader(session, maxRequestSize)).Decode(r) != nil {
			return
		}
		markAuthenticated()
		err := checkAddressSize(r.Address)
		if r.Version != wire.Version {
			err = fmt.Errorf("its wire version %d differs from the job's %d: build both with one version of weft", r.Version, wire.Version)
		}
		if err != nil {
			_ = json.NewEncoder(session).Encode(admissionResponse{Error: err.Error()})
			return
		}
		handle(session, r)
	})
	return nil
}

// listen waits while the port is in use, as it is by the leader of another team on this host.
func (a jobAddress) listen(ctx context.Context) (net.Listener, error) {
	host := ""
	if a.isLoopback {
		host = a.hosts[0]
	}
	for backoff := initialBackoff; ; backoff = min(2*backoff, maxBackoff) {
		listener, err := net.Listen("tcp", net.JoinHostPort(host, a.port))
		if !errors.Is(err, syscall.EADDRINUSE) {
			return listener, err
		}
		select {
		case <-time.After(backoff):
		case <-ctx.Done():
			return nil, err
		}
	}
}
