package bootstrap

import (
	"bytes"
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weft/weft/internal/acceptlimit"
	"github.com/weft/weft/internal/identity"
	"github.com/weft/weft/internal/wire"
)

func requireValue[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// newCoordinatedJobs returns the ranks of a job whose coordinator uses a free port.
func newCoordinatedJobs(t *testing.T, size int) []*coordinatedJob {
	listener := requireValue(net.Listen("tcp", "127.0.0.1:0"))
	_ = listener.Close()
	var jobs []*coordinatedJob
	for rank := range size {
		setenv(t, fmt.Sprintf("WEFT_RANK=%d WEFT_SIZE=%d WEFT_COORDINATOR=%s WEFT_START_TIMEOUT=30s%s",
			rank, size, listener.Addr(), withSecret))
		jobs = append(jobs, requireValue(Discover(t.Context(), nil)).(*coordinatedJob))
	}
	return jobs
}

// startCoordinatedPair returns rank 0 of a job whose other rank is already joining.
func startCoordinatedPair(t *testing.T) Job {
	jobs := newCoordinatedJobs(t, 2)
	other := startExchange(t.Context(), jobs[1])
	t.Cleanup(func() { <-other })
	return jobs[0]
}

type exchangeResult struct {
	secret []byte
	err    error
}

// startExchange starts an Exchange whose address is the rank.
func startExchange(ctx context.Context, job Job) <-chan exchangeResult {
	done := make(chan exchangeResult, 1)
	go func() {
		secret, err := job.Exchange(ctx, []byte{byte(job.Rank())})
		done <- exchangeResult{secret, err}
	}()
	return done
}

func expectSameSecret(t *testing.T, ranks ...<-chan exchangeResult) {
	t.Helper()
	secrets := map[string]bool{}
	for _, done := range ranks {
		got := <-done
		secrets[string(got.secret)] = true
		if got.err != nil || len(got.secret) != SecretSize || len(secrets) > 1 {
			t.Errorf("a rank got the secret %x, %v", got.secret, got.err)
		}
	}
}

// dialWhenListening connects to the coordinator without authenticating.
func dialWhenListening(t *testing.T, address string) net.Conn {
	for range 10_000 {
		if conn, err := net.Dial("tcp", address); err == nil {
			t.Cleanup(func() { _ = conn.Close() })
			return conn
		}
		time.Sleep(time.Millisecond)
	}
	t.Fatal("the coordinator never listened")
	return nil
}

func TestAddressesRemainAfterTheCoordinatorCloses(t *testing.T) {
	jobs := newCoordinatedJobs(t, 20)
	var ranks []<-chan exchangeResult
	for i := range jobs { // rank 0 last
		ranks = append(ranks, startExchange(t.Context(), jobs[len(jobs)-1-i]))
	}
	expectSameSecret(t, ranks...)
	_ = jobs[0].Close()
	for rank := range jobs {
		if address, err := jobs[7].LookupAddress(t.Context(), rank); err != nil || !bytes.Equal(address, []byte{byte(rank)}) {
			t.Errorf("rank %d has the address %v, %v", rank, address, err)
		}
	}
	if conn, err := net.Dial("tcp", jobs[0].config.address); err == nil {
		t.Errorf("the port is still open: %v", conn.Close())
	}
}

func TestARankJoinsOnce(t *testing.T) {
	jobs := newCoordinatedJobs(t, 2)
	coordinated := make(chan struct{})
	go func() {
		defer close(coordinated)
		_, _ = jobs[0].config.runCoordinator(t.Context(), jobs[0].request)
	}()
	requireValue(jobs[1].Exchange(t.Context(), nil))
	<-coordinated
	_, err := Discover(t.Context(), nil)
	expectError(t, err, "joins its job once", "WEFT_SIZE=1")
}

func TestSecretFromAFile(t *testing.T) {
	const secret = "0123456789abcdef"
	jobs, file := newCoordinatedJobs(t, 2), filepath.Join(t.TempDir(), "secret")
	if err := os.WriteFile(file, []byte("\ufeff"+secret+"\r\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	settings := "WEFT_SIZE=2 WEFT_COORDINATOR=" + jobs[0].config.address
	setenv(t, settings+" WEFT_RANK=1 WEFT_SECRET_FILE="+file)
	fromFile := requireValue(Discover(t.Context(), nil))
	expectSameSecret(t, startExchange(t.Context(), jobs[0]), startExchange(t.Context(), fromFile))
}

func TestUnauthenticatedConnectionsDoNotAffectTheExchange(t *testing.T) {
	jobs := newCoordinatedJobs(t, 2)
	first := startExchange(t.Context(), jobs[0])
	address := jobs[0].config.address

	reset := dialWhenListening(t, address).(*net.TCPConn)
	_, _ = reset.SetLinger(0), reset.Close()
	for _, text := range []string{"GET / HTTP/1.1\r\n\r\n", "\x16\x03\x01\xff\xff", "\x16\x03\x01\x00\x04\x01\xff\xff\xff"} {
		conn := dialWhenListening(t, address)
		requireValue(io.WriteString(conn, text))
		_ = conn.SetDeadline(time.Now().Add(5 * time.Second))
		if _, err := io.ReadAll(conn); os.IsTimeout(err) {
			t.Errorf("an unauthenticated client that sent %q is still connected", text)
		}
	}
	unauthorized := &coordinatedJob{config: jobs[1].config, request: jobs[1].request}
	unauthorized.config.tls = requireValue(identity.Config([]byte("the secret of another job")))
	expectError(t, (<-startExchange(t.Context(), unauthorized)).err, "different secret", "WEFT_SECRET", address)

	nextStep := jobs[1].request
	nextStep.Job = "the next step"
	_, final, err := jobs[1].config.tryJoin(t.Context(), nextStep, connectTimeout, time.Now().Add(connectTimeout))
	expectError(t, err, "another job")
	if final {
		t.Error("another job with the same secret would not try again")
	}

	// More than acceptlimit allows, so that the oldest is evicted.
	var idle []net.Conn
	for range 140 {
		idle = append(idle, dialWhenListening(t, address))
		requireValue(idle[len(idle)-1].Write([]byte{0x16}))
	}
	_ = idle[0].SetDeadline(time.Now().Add(5 * time.Second))
	if _, err := io.ReadAll(idle[0]); os.IsTimeout(err) {
		t.Error("the oldest idle connection was not evicted")
	}
	expectSameSecret(t, first, startExchange(t.Context(), jobs[1]))
}

func TestInvalidRequestsAreReportedToBothSides(t *testing.T) {
	for expected, mutate := range map[string]func(*joinRequest){
		fmt.Sprintf("wire version %d differs from rank 0's %d", wire.Version+1, wire.Version): func(r *joinRequest) { r.Version++ },
		"job size 4 differs from rank 0's 3":                                                  func(r *joinRequest) { r.Size++ },
	} {
		jobs := newCoordinatedJobs(t, 3)
		mutate(&jobs[1].request)
		for _, done := range []<-chan exchangeResult{startExchange(t.Context(), jobs[0]), startExchange(t.Context(), jobs[1])} {
			expectError(t, (<-done).err, "rank 1 on ", expected)
		}
	}
	jobs := newCoordinatedJobs(t, 3)
	jobs[2].request.Rank = 1
	var results []<-chan exchangeResult
	for _, job := range jobs {
		results = append(results, startExchange(t.Context(), job))
	}
	for _, done := range results {
		expectError(t, (<-done).err, "has the same rank")
	}
}

func TestSentRequestOutlastsTheConnectTimeout(t *testing.T) {
	const timeout = 50 * time.Millisecond
	job := newCoordinatedJobs(t, 2)[1]
	listener := requireValue(job.config.listen())
	var requestCount atomic.Int32
	go acceptlimit.Serve(t.Context(), listener, func(conn net.Conn, _ func()) {
		session := tls.Server(conn, job.config.tls)
		if json.NewDecoder(session).Decode(new(joinRequest)) == nil && requestCount.Add(1) == 1 {
			time.Sleep(2 * timeout)
		}
		_ = json.NewEncoder(session).Encode(joinResponse{Error: "the response"})
	})
	var err error
	for isFinal := false; !isFinal; {
		_, isFinal, err = job.config.tryJoin(t.Context(), job.request, timeout, time.Now().Add(job.config.timeout))
	}
	expectError(t, err, "the response")
	if count := requestCount.Load(); count != 1 {
		t.Errorf("the coordinator got %d requests, expected 1", count)
	}
}

func TestExchangeTimesOut(t *testing.T) {
	jobs := newCoordinatedJobs(t, 12)
	jobs[0].config.timeout, jobs[1].config.timeout = 50*time.Millisecond, 50*time.Millisecond
	expectError(t, (<-startExchange(t.Context(), jobs[0])).err, "did not join within 50ms", "1, 2, 3, 4, 5, 6, 7, 8, and 3 more")
	expectError(t, (<-startExchange(t.Context(), jobs[1])).err, "rank 0 was not reached within 50ms", jobs[0].config.address)

	for _, job := range newCoordinatedJobs(t, 2) {
		ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
		if got := <-startExchange(ctx, job); !errors.Is(got.err, context.DeadlineExceeded) {
			t.Errorf("rank %d got %v, expected the context's error", job.Rank(), got.err)
		}
		cancel()
	}
}
