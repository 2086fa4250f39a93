package bootstrap

import (
	"context"
	"crypto/ecdh"
	"crypto/hpke"
	"fmt"
	"strconv"
	"sync/atomic"
)

// Store is a launcher's key-value store, as PMI-1 and PMIx provide one. Its methods are safe from any goroutine.
type Store interface {
	// Put publishes value under key, which no rank has used yet.
	Put(ctx context.Context, key string, value []byte) error
	// Barrier waits until all ranks have called it. Each can then get what the others put before.
	Barrier(ctx context.Context) error
	// Get returns the value that rank put under key.
	Get(ctx context.Context, rank int, key string) ([]byte, error)
	// Close tells the launcher that this rank is done with the job.
	Close() error
}

// storeJob is a Job whose ranks exchange their addresses and the secret through a Store.
type storeJob struct {
	store          Store
	rank, size     int
	localRank      int
	localSize      int
	oversubscribed bool
	singleHost     bool
	// storeIsEncrypted is true under weft run, whose store crosses hosts only through ssh. Other launchers send theirs
	// in plaintext, even for a job on one host, since the launcher may run on another.
	storeIsEncrypted bool

	published, exchanged, closed atomic.Bool
}

func (j *storeJob) Rank() int            { return j.rank }
func (j *storeJob) Size() int            { return j.size }
func (j *storeJob) LocalRank() int       { return j.localRank }
func (j *storeJob) LocalSize() int       { return j.localSize }
func (j *storeJob) Oversubscribed() bool { return j.oversubscribed }
func (j *storeJob) MaySpanHosts() bool   { return !j.singleHost }
func (j *storeJob) ReportFailedRank(int) {}

func (j *storeJob) Exchange(ctx context.Context, address []byte) ([]byte, error) {
	if err := checkAddressSize(address); err != nil {
		return nil, err
	}
	if j.published.Swap(true) {
		return nil, errExchanged
	}
	if err := j.put(ctx, formatAddressKey(j.rank), address); err != nil {
		return nil, err
	}
	shareSecret := j.shareSealedSecret
	if j.storeIsEncrypted {
		shareSecret = j.sharePlainSecret
	}
	secret, err := shareSecret(ctx)
	if err != nil {
		return nil, err
	}
	if len(secret) != SecretSize {
		return nil, fmt.Errorf("the job's secret has %d bytes, expected %d", len(secret), SecretSize)
	}
	j.exchanged.Store(true)
	return secret, nil
}

func (j *storeJob) LookupAddress(ctx context.Context, rank int) ([]byte, error) {
	if err := checkRank(rank, j.size); err != nil {
		return nil, err
	}
	if !j.exchanged.Load() {
		return nil, errNotExchanged
	}
	return j.get(ctx, rank, formatAddressKey(rank))
}

func (j *storeJob) Close() error {
	if j.closed.Swap(true) {
		return nil
	}
	return j.store.Close()
}

func (j *storeJob) put(ctx context.Context, key string, value []byte) error {
	if err := j.store.Put(ctx, key, value); err != nil {
		return fmt.Errorf("publish %s: %w", key, err)
	}
	return nil
}

func (j *storeJob) get(ctx context.Context, rank int, key string) ([]byte, error) {
	value, err := j.store.Get(ctx, rank, key)
	if err != nil {
		return nil, fmt.Errorf("fetch %s: %w", key, err)
	}
	return value, nil
}

func (j *storeJob) waitForBarrier(ctx context.Context) error {
	if err := j.store.Barrier(ctx); err != nil {
		return fmt.Errorf("wait for all %d ranks to join: %w", j.size, err)
	}
	return nil
}

// sharePlainSecret passes the launcher's barrier, and returns the secret that rank 0 generates.
func (j *storeJob) sharePlainSecret(ctx context.Context) ([]byte, error) {
	if j.rank == 0 {
		if err := j.put(ctx, secretKey, NewSecret()); err != nil {
			return nil, err
		}
	}
	if err := j.waitForBarrier(ctx); err != nil {
		return nil, err
	}
	return j.get(ctx, 0, secretKey)
}

// shareSealedSecret has each rank publish a public key, to which rank 0 seals the secret with HPKE (RFC 9180).
func (j *storeJob) shareSealedSecret(ctx context.Context) (secret []byte, err error) {
	var private hpke.PrivateKey
	if j.rank != 0 {
		private, err = hpke.DHKEM(ecdh.X25519()).GenerateKey()
		if err == nil {
			err = j.put(ctx, formatPublicKeyKey(j.rank), private.PublicKey().Bytes())
		}
	}
	if err == nil {
		err = j.waitForBarrier(ctx)
	}
	if j.rank == 0 {
		secret = NewSecret()
		for rank := 1; rank < j.size && err == nil; rank++ {
			err = j.sealSecretForRank(ctx, rank, secret)
		}
	}
	if err == nil {
		err = j.waitForBarrier(ctx)
	}
	if err != nil || j.rank == 0 {
		return secret, err
	}
	sealed, err := j.get(ctx, 0, formatSealedSecretKey(j.rank))
	if err != nil {
		return nil, err
	}
	if secret, err = hpke.Open(private, hpke.HKDFSHA256(), hpke.AES256GCM(), []byte(secretKey), sealed); err != nil {
		return nil, fmt.Errorf("open the job's secret: %w", err)
	}
	return secret, nil
}

func (j *storeJob) sealSecretForRank(ctx context.Context, rank int, secret []byte) error {
	encoded, err := j.get(ctx, rank, formatPublicKeyKey(rank))
	if err != nil {
		return err
	}
	public, err := hpke.DHKEM(ecdh.X25519()).NewPublicKey(encoded)
	if err != nil {
		return fmt.Errorf("rank %d's public key: %w", rank, err)
	}
	sealed, err := hpke.Seal(public, hpke.HKDFSHA256(), hpke.AES256GCM(), []byte(secretKey), secret)
	if err != nil {
		return err
	}
	return j.put(ctx, formatSealedSecretKey(rank), sealed)
}

// secretKey is where rank 0 publishes the job's secret.
const secretKey = "weft-secret"

func formatAddressKey(rank int) string      { return "weft-card-" + strconv.Itoa(rank) }
func formatPublicKeyKey(rank int) string    { return "weft-public-" + strconv.Itoa(rank) }
func formatSealedSecretKey(rank int) string { return secretKey + "-" + strconv.Itoa(rank) }
