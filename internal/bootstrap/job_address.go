package bootstrap

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/weft/weft/internal/admission"
	"github.com/weft/weft/internal/hostlist"
	"github.com/weft/weft/internal/identity"
)

// A job with an address admits processes that were started elsewhere. The leader of a Replace or Grow listens on the address's
// port, on whichever host it runs. A newcomer keeps trying every host of the address, so it depends on no rank or host.

// EnvJobAddress gives a job its address.
const EnvJobAddress = "WEFT_JOB_ADDRESS"

const envJoin = "WEFT_JOIN"

// jobAddress is where a job admits processes, and the credentials for it.
type jobAddress struct {
	text       string
	hosts      []string
	port       string
	isLoopback bool
	tls        *tls.Config
	timeout    time.Duration
}

// A newcomer sends an admissionRequest, and gets an admissionResponse if it is refused or admitted. Both are JSON.
type admissionRequest struct {
	Version int
	Address []byte
	// Index is the rank with which the process was started, or -1.
	Index int
}

type admissionResponse struct {
	Error     string `json:"Refusal,omitempty"`
	JobRank   int
	Secret    []byte
	LocalSize int
	Welcome   *admission.Welcome
	// Addresses has those of Welcome.FirstRanks.
	Addresses map[int][]byte
}

// DiscoverElastic is Discover for a process that may be joining a running job, or whose job may have an address.
func DiscoverElastic(ctx context.Context, connectPMIx PMIxConnector) (Job, error) {
	isNewcomer, err := readJoinVariable()
	if err != nil {
		return nil, err
	}
	if !isSet(EnvJobAddress) {
		if isNewcomer {
			return nil, fmt.Errorf("%s is set, so %s must give the address of the job to join", envJoin, EnvJobAddress)
		}
		return Discover(ctx, connectPMIx)
	}
	address, err := readJobAddress()
	if err != nil {
		return nil, err
	}
	if isNewcomer {
		return &addressedJob{Job: newNewcomerJob(address, readLaunchedRank()), address: address}, checkNotJoined(envJoin)
	}
	job, err := Discover(ctx, connectPMIx)
	if err != nil {
		return nil, err
	}
	return &addressedJob{Job: job, address: address}, nil
}

func readJoinVariable() (bool, error) {
	// A newcomer's child can be a job of its own, as that of any rank can.
	if !isSet(envJoin) || os.Getenv(envJoined) == envJoin && os.Getenv(EnvSize) == "1" {
		return false, nil
	}
	isNewcomer, err := strconv.ParseBool(strings.TrimSpace(os.Getenv(envJoin)))
	if err != nil {
		return false, fmt.Errorf("%s is %q, not true or false", envJoin, os.Getenv(envJoin))
	}
	return isNewcomer, nil
}

// readLaunchedRank returns the rank that this process has for its launcher, which a restarted task keeps, or -1.
func readLaunchedRank() int {
	t, _ := findTask()
	if rank, err := parseEnvInt(t.rankVariable); err == nil {
		return rank
	}
	return -1
}

func readJobAddress() (a jobAddress, err error) {
	a, err = parseJobAddress(strings.TrimSpace(os.Getenv(EnvJobAddress)))
	if err != nil {
		return a, fmt.Errorf("%s is %.100q, not HOSTS:PORT: %w", EnvJobAddress, os.Getenv(EnvJobAddress), err)
	}
	if a.timeout, err = readStartTimeout(); err != nil {
		return a, err
	}
	secret, err := ReadUserSecret()
	if err != nil {
		return a, err
	}
	if secret == nil {
		return a, fmt.Errorf("%s needs a secret: set %s to %d or more random characters, or %s to a file",
			EnvJobAddress, envSecret, minSecretSize, envSecretFile)
	}
	a.tls, err = identity.Config(secret)
	return a, err
}

func parseJobAddress(text string) (jobAddress, error) {
	list, port, _ := strings.CutLast(text, ":")
	if number, err := strconv.ParseUint(port, 10, 16); err != nil || number == 0 {
		return jobAddress{}, errors.New("the port must be from 1 to 65535")
	}
	hosts, err := hostlist.Parse(list)
	a := jobAddress{text: text, port: port}
	for _, host := range hosts {
		if host.Slots != 0 || strings.Contains(host.Name, "@") {
			return a, fmt.Errorf("host %s has a port or a user of its own", host.Name)
		}
		a.hosts = append(a.hosts, host.Name)
	}
	a.isLoopback = !slices.ContainsFunc(a.hosts, func(host string) bool {
		ip, _ := netip.ParseAddr(host)
		return !ip.IsLoopback() && host != "localhost"
	})
	return a, err
}

// addressedJob is the ElasticJob of a process that has the job's address.
type addressedJob struct {
	// Job is replaced by Exchange if the process turns out to be a newcomer.
	Job
	address jobAddress
	secret  []byte
}

// HasJoinedAtAddress reports whether the process has joined a running job at its address, unknown to its own launcher.
func HasJoinedAtAddress(job Job) bool {
	addressed, hasAddress := job.(*addressedJob)
	return hasAddress && addressed.GetWelcome() != nil
}

func (j *addressedJob) MaySpanHosts() bool { return !j.address.isLoopback || j.Job.MaySpanHosts() }

func (j *addressedJob) GetWelcome() *admission.Welcome {
	if newcomer, isNewcomer := j.Job.(*newcomerJob); isNewcomer {
		return newcomer.response.Welcome
	}
	return nil
}

func (j *addressedJob) Exchange(ctx context.Context, address []byte) (_ []byte, err error) {
	if _, mayBeRestarted := j.Job.(*coordinatedJob); mayBeRestarted {
		j.secret, err = j.joinNewOrRunningJob(ctx, address)
	} else {
		j.secret, err = j.Job.Exchange(ctx, address)
	}
	return slices.Clone(j.secret), err
}

// errJoinedRunningJob is the cause with which the coordinator's exchange is canceled.
var errJoinedRunningJob = errors.New("the process has joined a running job")

// joinNewOrRunningJob tries both, since a restarted pod has the same environment as a first one.
func (j *addressedJob) joinNewOrRunningJob(ctx context.Context, address []byte) ([]byte, error) {
	ctx, cancel := context.WithCancelCause(ctx)
	// The coordinator's timeout ends both attempts.
	outlasting := j.address
	outlasting.timeout += responseTimeout
	newcomer := newNewcomerJob(outlasting, j.Rank())
	var newcomerSecret []byte
	newcomerErr := make(chan error)
	go func() {
		var err error
		newcomerSecret, err = newcomer.Exchange(ctx, address)
		cancel(cmp.Or(err, errJoinedRunningJob))
		newcomerErr <- err
	}()
	secret, err := j.Job.Exchange(ctx, address)
	cancel(nil)
	switch refusal := <-newcomerErr; {
	case refusal == nil:
		j.Job = newcomer
		return newcomerSecret, nil
	case err == nil:
		return secret, nil
	case errors.Is(refusal, errRefused):
		return nil, refusal
	}
	return nil, fmt.Errorf("%w; no running job at %s admitted it either", err, j.address.text)
}
