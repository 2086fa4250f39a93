package bootstrap

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"maps"
	"sync"
	"testing"
)

// fakePMIxServer makes a value visible only to the ranks that have passed a barrier since, and only under its publisher.
type fakePMIxServer struct {
	size int

	mu               sync.Mutex
	pending, visible map[string][]byte
	arrivalCount     int
	released         chan struct{}
}

type fakePMIxStore struct {
	*fakePMIxServer
	rank       int
	closeCount int
}

func (s *fakePMIxStore) Put(_ context.Context, key string, value []byte) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.pending[fmt.Sprint(s.rank, key)] = value
	return nil
}

func (s *fakePMIxStore) Barrier(context.Context) error {
	s.mu.Lock()
	released := s.released
	s.arrivalCount++
	if s.arrivalCount%s.size == 0 {
		s.visible, s.released = maps.Clone(s.pending), make(chan struct{})
		close(released)
	}
	s.mu.Unlock()
	<-released
	return nil
}

func (s *fakePMIxStore) Get(_ context.Context, rank int, key string) ([]byte, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	value, found := s.visible[fmt.Sprint(rank, key)]
	if !found || s.closeCount > 0 {
		return nil, errors.New("not found")
	}
	return value, nil
}

func (s *fakePMIxStore) Close() error {
	s.closeCount++
	return nil
}

func newPMIxConnector(session PMIxSession, err error) PMIxConnector {
	return func(context.Context) (PMIxSession, error) { return session, err }
}

func TestPMIxSessionEndsWithTheExchange(t *testing.T) {
	const size = 3
	server := &fakePMIxServer{size: size, pending: map[string][]byte{}, released: make(chan struct{})}
	getAddress := func(rank int) []byte { return bytes.Repeat([]byte{byte(rank)}, rank*MaxAddressSize/2) }
	var secrets [size][]byte
	var ranks sync.WaitGroup
	for rank := range size {
		setenv(t, fmt.Sprint("PMIX_NAMESPACE=job PMIX_RANK=", rank))
		store := &fakePMIxStore{fakePMIxServer: server, rank: rank}
		connect := newPMIxConnector(PMIxSession{Store: store, Rank: rank, Size: size, LocalRank: -1}, nil)
		job := requireValue(Discover(t.Context(), connect))
		_, err := Discover(t.Context(), connect)
		expectError(t, err, "joins its job once")
		ranks.Go(func() {
			secrets[rank] = requireValue(job.Exchange(t.Context(), getAddress(rank)))
			if store.closeCount != 1 || job.LocalRank() != rank || !job.MaySpanHosts() {
				t.Errorf("rank %d closed its session %d times, and has the local rank %d", rank, store.closeCount, job.LocalRank())
			}
			for peer := range size {
				if got, err := job.LookupAddress(t.Context(), peer); err != nil || !bytes.Equal(got, getAddress(peer)) {
					t.Errorf("rank %d has the address %x, %v", peer, got, err)
				}
			}
			if err := job.Close(); err != nil || store.closeCount != 1 {
				t.Errorf("Close returned %v, after %d closes of the session", err, store.closeCount)
			}
		})
	}
	ranks.Wait()
	if !bytes.Equal(secrets[0], secrets[1]) || !bytes.Equal(secrets[0], secrets[2]) {
		t.Errorf("the ranks have the secrets %x", secrets)
	}
	for key, value := range server.visible {
		if bytes.Contains(value, secrets[0]) {
			t.Errorf("%s has the secret in plaintext", key)
		}
	}
}

func TestWhichTasksUsePMIx(t *testing.T) {
	const underSlurmPMIx = underSrun + "a,b PMIX_RANK=3 PMIX_NAMESPACE=slurm.pmix.10."
	const underPrterun = " PMIX_RANK=3 PMIX_NAMESPACE=prterun-a-1@1"
	for settings, expected := range map[string]bool{
		underSlurmPMIx + "2":                                           true,
		underSlurmPMIx + "2" + withSecret:                              true,
		underPrterun:                                                   true,
		underPrterun + " OMPI_COMM_WORLD_SIZE=4":                       true,
		underPrterun + " SLURM_STEP_NUM_TASKS=1":                       true,
		underPrterun + " PALS_RANKID=3 PMI_RANK=3 PMI_SIZE=4":          true,
		underPrterun + " SLURM_STEP_NUM_TASKS=2 PMI_SIZE=2 PMI_FD=900": true,
		underSlurmPMIx + "1" + withSecret:                              false, // of an outer step
		underSlurmPMIx + "2 " + torchrun + "2" + withSecret:            false,
		underSlurmPMIx + "2 SLURM_STEP_NUM_TASKS=1":                    false,
		underPrterun + " WEFT_SIZE=1":                                  false,
	} {
		setenv(t, settings)
		job, err := Discover(t.Context(), newPMIxConnector(PMIxSession{Rank: 3, Size: 4}, nil))
		if _, usesPMIx := job.(*pmixJob); err != nil || usesPMIx != expected {
			t.Errorf("%s: got a %T, %v", settings, job, err)
		}
	}
}

func TestCoordinatorReplacesPMIxOnlyWithItsSettings(t *testing.T) {
	const settings = underSrun + "a,b PMIX_RANK=3 PMIX_NAMESPACE=slurm.pmix.10.2"
	for cause, connect := range map[string]PMIxConnector{
		"pmix.Bootstrap()": nil,
		"no library":       newPMIxConnector(PMIxSession{}, errors.New("no library")),
	} {
		setenv(t, settings)
		_, err := Discover(t.Context(), connect)
		expectError(t, err, cause, "WEFT_SECRET")
		setenv(t, settings+withSecret)
		if job, err := Discover(t.Context(), connect); err != nil || job.Size() != 4 {
			t.Errorf("%s, with a secret: got %v, %v", cause, job, err)
		}
	}
}

func FuzzParseAddressTable(f *testing.F) {
	f.Add([]byte("\x01\x00a\x00\x00"), 2)
	f.Add([]byte("\x02\x00a"), 1)
	f.Fuzz(func(t *testing.T, table []byte, rankCount int) {
		addresses, err := parseAddressTable(table, rankCount)
		if err == nil && (len(addresses) != rankCount || len(bytes.Join(addresses, nil))+2*rankCount != len(table)) {
			t.Errorf("%x gave %x for %d ranks", table, addresses, rankCount)
		}
	})
}
