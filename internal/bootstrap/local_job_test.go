package bootstrap

import (
	"bytes"
	"context"
	"errors"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/goleak"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func expectError(t *testing.T, err error, phrases ...string) {
	t.Helper()
	for _, phrase := range phrases {
		if err == nil || !strings.Contains(err.Error(), phrase) {
			t.Errorf("got %v, expected an error with %q", err, phrase)
		}
	}
}

func TestLocalRanksExchangeAddresses(t *testing.T) {
	jobs := NewLocalJobs(5)
	secrets := make([][]byte, len(jobs))
	var ranks sync.WaitGroup
	for _, job := range jobs {
		ranks.Go(func() {
			secrets[job.Rank()], _ = job.Exchange(t.Context(), []byte{byte(job.Rank())})
			for peer := range job.Size() {
				if address, err := job.LookupAddress(t.Context(), peer); err != nil || !bytes.Equal(address, []byte{byte(peer)}) {
					t.Errorf("rank %d has the address %v, %v", peer, address, err)
				}
			}
			if err := job.Close(); err != nil {
				t.Error(err)
			}
		})
	}
	ranks.Wait()
	for rank, secret := range secrets {
		if len(secret) != SecretSize || !bytes.Equal(secret, secrets[0]) {
			t.Errorf("rank %d has the secret %x, and rank 0 %x", rank, secret, secrets[0])
		}
	}
}

func TestLocalExchangeDoesNotWaitForever(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		jobs := NewLocalJobs(3)
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		if _, err := jobs[0].Exchange(ctx, nil); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("got %v, expected the context's error", err)
		}

		time.AfterFunc(time.Second, func() { _ = jobs[2].Close() })
		_, err := jobs[1].Exchange(t.Context(), nil)
		expectError(t, err, "rank 2 left without joining")
	})
}

func TestMisuse(t *testing.T) {
	for _, job := range []Job{NewLocalJobs(1)[0], startLauncher(t).discover(), startCoordinatedPair(t)} {
		ctx := t.Context()
		_, err := job.LookupAddress(ctx, 0)
		expectError(t, err, errNotExchanged.Error())
		_, err = job.Exchange(ctx, make([]byte, MaxAddressSize+1))
		expectError(t, err, "1025 bytes")

		if _, err := job.Exchange(ctx, nil); err != nil {
			t.Fatal(err)
		}
		if address, err := job.LookupAddress(ctx, 0); err != nil || len(address) != 0 {
			t.Errorf("an empty address was returned as %v, %v", address, err)
		}
		_, err = job.Exchange(ctx, nil)
		expectError(t, err, errExchanged.Error())
		_, err = job.LookupAddress(ctx, 9)
		expectError(t, err, "rank 9 is not in a job")

		if err := errors.Join(job.Close(), job.Close()); err != nil {
			t.Error(err)
		}
		_, err = job.LookupAddress(ctx, 0)
		expectError(t, err, errClosed.Error())
	}
}
