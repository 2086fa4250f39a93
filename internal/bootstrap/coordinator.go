package bootstrap

import (
	"cmp"
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weft/weft/internal/acceptlimit"
)

const (
	maxRequestSize   = 16 << 10
	spareDescriptors = 32
)

// coordinator is rank 0's side of the address exchange.
type coordinator struct {
	self joinRequest
	tls  *tls.Config
	done chan struct{} // closed when all ranks have joined, or the job cannot start
	// encodedResponse is the final response, the same for all ranks. It is set before responseReady is closed.
	encodedResponse  []byte
	responseReady    chan struct{}
	admitted         sync.WaitGroup // ranks that have not yet been sent the final response
	authFailureCount atomic.Int32   // TLS handshakes that failed on the certificate

	mu       sync.Mutex
	joined   map[int]joinRequest
	finished bool
	err      error
}

// runCoordinator collects the addresses of all ranks and distributes them. It closes its port before any rank proceeds.
func (r coordinatorConfig) runCoordinator(ctx context.Context, request joinRequest) (joinResponse, error) {
	var fileLimit unix.Rlimit
	err := unix.Getrlimit(unix.RLIMIT_NOFILE, &fileLimit)
	if needed := uint64(request.Size + spareDescriptors); err == nil && fileLimit.Cur < needed {
		return joinResponse{}, fmt.Errorf("the coordinator needs %d open files, but the limit is %d (ulimit -n)",
			needed, fileLimit.Cur)
	}
	listener, err := r.listen()
	if err != nil {
		return joinResponse{}, fmt.Errorf("%w; %s=HOST:PORT chooses another port", err, envCoordinator)
	}
	c := &coordinator{
		self: request, tls: r.tls, joined: map[int]joinRequest{0: request},
		done: make(chan struct{}), responseReady: make(chan struct{}),
	}
	serving, stop := context.WithCancel(context.Background())
	var server sync.WaitGroup
	server.Go(func() { acceptlimit.Serve(serving, listener, c.serveRank) })
	defer server.Wait()
	defer stop()

	select {
	case <-c.done:
	case <-ctx.Done():
		c.failWithMissingRanks("before rank 0 stopped waiting", context.Cause(ctx))
	case <-time.After(r.timeout):
		c.failWithMissingRanks(fmt.Sprintf("within %v (%s)", r.timeout, envStartTimeout), errTimedOut)
	}
	_ = listener.Close()
	response := c.buildResponse()
	c.encodedResponse, _ = json.Marshal(response) // never fails
	close(c.responseReady)
	c.admitted.Wait()
	return response, c.err
}

var errTimedOut = errors.New("timed out")

func (c *coordinator) buildResponse() joinResponse {
	if errors.Is(c.err, errJoinedRunningJob) {
		return joinResponse{OtherJob: true}
	}
	if c.err != nil {
		return joinResponse{Error: c.err.Error()}
	}
	response := joinResponse{Secret: NewSecret()}
	for rank := range c.self.Size {
		response.Hosts = append(response.Hosts, c.joined[rank].Host)
		response.Addresses = append(response.Addresses, c.joined[rank].Address)
	}
	return response
}

func (c *coordinator) failWithMissingRanks(when string, cause error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	var missing []int
	for rank := range c.self.Size {
		if _, ok := c.joined[rank]; !ok {
			missing = append(missing, rank)
		}
	}
	if count := c.authFailureCount.Load(); count > 0 {
		when += fmt.Sprintf(", and %d connections had a different secret", count)
	}
	c.finish(fmt.Errorf("%w: these ranks did not join %s: %s", cause, when, FormatRanks(missing)))
}

// finish ends the exchange with err, unless it has already finished. The caller holds c.mu.
func (c *coordinator) finish(err error) {
	if !c.finished {
		c.finished = true
		c.err = err
		close(c.done)
	}
}

// serveRank handles one connection. The rank sees any error as a closed connection.
func (c *coordinator) serveRank(conn net.Conn, markAuthenticated func()) {
	if c.tls != nil {
		tlsConn := tls.Server(conn, c.tls)
		if err := tlsConn.Handshake(); err != nil {
			// crypto/tls does not export the alerts that it receives.
			if strings.Contains(err.Error(), "bad certificate") {
				c.authFailureCount.Add(1)
			}
			return
		}
		conn = tlsConn
	}
	var request joinRequest
	if json.NewDecoder(io.LimitReader(conn, maxRequestSize)).Decode(&request) != nil {
		return
	}
	markAuthenticated()
	if conn.SetDeadline(time.Time{}) != nil {
		return // acceptlimit has closed the connection, so the rank sends its request again
	}
	if request.Job != c.self.Job {
		_ = json.NewEncoder(conn).Encode(joinResponse{OtherJob: true})
		return
	}
	if !c.admitRank(request) {
		return
	}
	defer c.admitted.Done()
	_ = json.NewEncoder(conn).Encode(joinResponse{})

	disconnected := make(chan struct{})
	go func() {
		_, _ = io.Copy(io.Discard, conn) // until acceptlimit.Serve closes it
		close(disconnected)
	}()
	select {
	case <-c.responseReady:
		_ = conn.SetWriteDeadline(time.Now().Add(responseTimeout))
		_, _ = conn.Write(c.encodedResponse)
	case <-disconnected:
		c.removeRank(request.Rank)
	}
}

// admitRank reports whether an authenticated rank is to wait for the final response. An invalid request fails the job.
func (c *coordinator) admitRank(request joinRequest) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.finished {
		return false
	}
	c.admitted.Add(1)
	if err := c.validateRequest(request); err != nil {
		c.finish(fmt.Errorf("rank %d on %s: %w", request.Rank, request.Host, err))
		return true
	}
	c.joined[request.Rank] = request
	if len(c.joined) == c.self.Size {
		c.finish(nil)
	}
	return true
}

func (c *coordinator) validateRequest(request joinRequest) error {
	other, duplicate := c.joined[request.Rank]
	switch {
	case request.Version != c.self.Version:
		return fmt.Errorf("wire version %d differs from rank 0's %d: build all ranks with one version of weft",
			request.Version, c.self.Version)
	case request.Size != c.self.Size:
		return fmt.Errorf("job size %d differs from rank 0's %d", request.Size, c.self.Size)
	case duplicate:
		return fmt.Errorf("a process on %s has the same rank", other.Host)
	}
	return cmp.Or(checkRank(request.Rank, request.Size), checkAddressSize(request.Address))
}

// removeRank lets another process join as rank, as when a pod is restarted.
func (c *coordinator) removeRank(rank int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.finished {
		delete(c.joined, rank)
	}
}

// FormatRanks formats the first few of ranks, and the count of the rest.
func FormatRanks(ranks []int) string {
	const maxListed = 8
	var words []string
	for _, rank := range ranks[:min(len(ranks), maxListed)] {
		words = append(words, strconv.Itoa(rank))
	}
	if more := len(ranks) - maxListed; more > 0 {
		words = append(words, fmt.Sprintf("and %d more", more))
	}
	return strings.Join(words, ", ")
}
