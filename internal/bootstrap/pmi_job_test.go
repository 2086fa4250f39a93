package bootstrap

import (
	"bytes"
	"context"
	"crypto/ecdh"
	"crypto/hpke"
	"encoding/base64"
	"errors"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/weft/weft/internal/pmi"
)

// fakeLauncher serves rank 0 of a job of two, as strictly as Slurm does: it
// reads each request with one read, and has none of weft run's extensions.
type fakeLauncher struct {
	t                  *testing.T
	launcherFD, rankFD int // the ends of the socket
	// intercept may replace the reply to a request; "" sends none.
	intercept func(request pmi.Message, reply string) string

	served   sync.WaitGroup
	commands []string
	store    map[string]string
	key      hpke.PrivateKey // rank 1's
}

func newSocketPair(t *testing.T) (int, int) {
	ends, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM, 0)
	if err != nil {
		t.Fatal(err)
	}
	return ends[0], ends[1]
}

func setenv(t *testing.T, settings string) {
	clearLauncherVariables(t)
	for setting := range strings.FieldsSeq(settings) {
		name, value, _ := strings.Cut(setting, "=")
		t.Setenv(name, value)
	}
}

// clearLauncherVariables hides any launcher that the tests themselves run under, until the test ends.
func clearLauncherVariables(t *testing.T) {
	for _, setting := range append(os.Environ(), envJoined, pmi.EnvSocket) {
		name, _, _ := strings.Cut(setting, "=")
		if launcherVariable.MatchString(name) {
			t.Setenv(name, "")
		}
	}
}

var launcherVariable = regexp.MustCompile(`^(PMIX?|WEFT|OMPI|MPI|FLUX|PALS|ALPS|MV2|SLURM|PET|MASTER|LOCAL|WORLD|JOB)_|^RANK$`)

func startLauncher(t *testing.T) *fakeLauncher {
	l := &fakeLauncher{t: t, intercept: func(_ pmi.Message, reply string) string { return reply }}
	l.launcherFD, l.rankFD = newSocketPair(t)
	l.key = requireValue(hpke.DHKEM(ecdh.X25519()).GenerateKey())
	setenv(t, fmt.Sprint("MPI_LOCALNRANKS=2 PMI_RANK=0 PMI_SIZE=2 PMI_FD=", l.rankFD))
	return l
}

func (l *fakeLauncher) discover() Job {
	l.served.Go(l.serve)
	job, err := Discover(l.t.Context(), nil)
	if err != nil {
		l.t.Fatal(err)
	}
	l.t.Cleanup(func() {
		_ = job.Close()
		l.served.Wait()
		_ = unix.Close(l.launcherFD)
	})
	return job
}

func (l *fakeLauncher) serve() {
	l.store = map[string]string{
		formatAddressKey(1):   "wb25l", // "one"
		formatPublicKeyKey(1): lastFragment + base64.RawURLEncoding.EncodeToString(l.key.PublicKey().Bytes()),
	}
	for line := make([]byte, 1024); ; {
		n, _ := unix.Read(l.launcherFD, line)
		if n <= 0 {
			return
		}
		request, err := pmi.Parse(string(line[:n]))
		if err != nil || bytes.IndexByte(line[:n], '\n') != n-1 {
			l.t.Errorf("one read gave %q", line[:n])
		}
		l.commands = append(l.commands, request.Command())
		if request.Command() == "put" {
			l.store[request["key"]] = request["value"]
		}
		reply := map[string]string{
			"init":           "cmd=response_to_init rc=0 pmi_version=1 pmi_subversion=1\n",
			"get_my_kvsname": "kvsname=" + strings.Repeat("n", 255) + " cmd=my_kvsname\n",
			"put":            "cmd=put_result rc=0 msg=success\n",
			"barrier_in":     "cmd=barrier_out\n",
			"get":            "cmd=get_result value=" + l.store[request["key"]] + " found=TRUE\n",
			"finalize":       "cmd=finalize_ack\n",
		}[request.Command()]
		_, _ = unix.Write(l.launcherFD, []byte(l.intercept(request, reply)))
	}
}

func TestSessionWithAnotherLauncher(t *testing.T) {
	l := startLauncher(t)
	job := l.discover()
	if pmi.Inherited(l.rankFD) {
		t.Error("child processes would inherit the socket")
	}
	address := bytes.Repeat([]byte(" =;\n\xff"), MaxAddressSize/5)
	secret, err := job.Exchange(t.Context(), address)
	if err != nil || len(secret) != SecretSize {
		t.Fatalf("got the secret %x, %v", secret, err)
	}
	if got, err := job.LookupAddress(t.Context(), 0); err != nil || !bytes.Equal(got, address) {
		t.Errorf("got the address %q, %v", got, err)
	}
	job.ReportFailedRank(1)
	if err := job.Close(); err != nil {
		t.Error(err)
	}
	l.served.Wait()
	expected := strings.Fields("init get_my_kvsname put put put barrier_in get put barrier_in get get get finalize")
	if !slices.Equal(l.commands, expected) {
		t.Errorf("the launcher got %v, expected %v", l.commands, expected)
	}
	sealed := requireValue(base64.RawURLEncoding.DecodeString(l.store[formatSealedSecretKey(1)][1:]))
	opened, err := hpke.Open(l.key, hpke.HKDFSHA256(), hpke.AES256GCM(), []byte(secretKey), sealed)
	if !bytes.Equal(opened, secret) || bytes.Contains(sealed, secret) {
		t.Errorf("the store holds %x, which opens as %x, %v; the secret is %x", sealed, opened, err, secret)
	}
}

func TestCanceledLookupLeavesTheSessionUsable(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	abandoned := make(chan struct{})
	l := startLauncher(t)
	l.intercept = func(request pmi.Message, reply string) string {
		if request["key"] == formatAddressKey(0) && request.Command() == "get" {
			cancel()
			<-abandoned
		}
		return reply
	}
	job := l.discover()
	if _, err := job.Exchange(ctx, []byte("zero")); err != nil {
		t.Fatal(err)
	}
	if _, err := job.LookupAddress(ctx, 0); !errors.Is(err, context.Canceled) {
		t.Errorf("got %v, expected the context's error", err)
	}
	close(abandoned)

	var callers sync.WaitGroup
	for caller := range 16 {
		callers.Go(func() {
			rank := 1 - caller%2
			if address, err := job.LookupAddress(t.Context(), rank); err != nil || string(address) != []string{"zero", "one"}[rank] {
				t.Errorf("rank %d has the address %q, %v", rank, address, err)
			}
		})
	}
	callers.Wait()
	if err := job.Close(); err != nil {
		t.Error(err)
	}
}

func TestCloseAfterAnAbandonedExchange(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	l := startLauncher(t)
	l.intercept = func(request pmi.Message, reply string) string {
		if request.Command() == "barrier_in" {
			cancel()
			return ""
		}
		return reply
	}
	job := l.discover()
	if _, err := job.Exchange(ctx, nil); !errors.Is(err, context.Canceled) {
		t.Errorf("got %v, expected the context's error", err)
	}
	if err := job.Close(); err != nil {
		t.Error(err)
	}
}

func TestSocketThatAnEarlierProgramHasFinalized(t *testing.T) {
	_ = unix.Close(startLauncher(t).launcherFD)
	_, err := Discover(t.Context(), nil)
	expectError(t, err, "an earlier program", "WEFT_SIZE=1")
}

func TestBadReplies(t *testing.T) {
	for bad, expected := range map[string]string{
		"cmd=get_result rc=-1 msg=not_found\n": "not found",
		"cmd=barrier_out\n":                    `replied "barrier_out"`,
		"cmd=get_result value=w!!\n":           "base64",
		"cmd=get_result value=wAAAA\n":         "rank 1's public key",
		"hello\n":                              "malformed",
	} {
		l := startLauncher(t)
		l.intercept = func(request pmi.Message, reply string) string {
			if request.Command() == "get" {
				return bad
			}
			return reply
		}
		_, err := l.discover().Exchange(t.Context(), nil)
		expectError(t, err, expected)
	}
}

func TestNeverWritesToAnotherDescriptor(t *testing.T) {
	expectRefusal := func(scenario string) {
		t.Helper()
		if _, err := Discover(t.Context(), nil); err == nil || !strings.Contains(err.Error(), "socket: a rank joins its job once") {
			t.Errorf("%s: got %v", scenario, err)
		}
	}
	l := startLauncher(t)
	job := l.discover()
	expectRefusal("a second join")

	// Reuse the socket's descriptor number, as a child process might.
	other, otherPeer := newSocketPair(t)
	null, _ := unix.Open(os.DevNull, unix.O_WRONLY, 0)
	if err := job.Close(); err != nil {
		t.Fatal(err)
	}
	expectRefusal("a closed descriptor")
	for scenario, fd := range map[string]int{"a file": null, "another socket": other} {
		if err := unix.Dup2(fd, l.rankFD); err != nil {
			t.Fatal(err)
		}
		expectRefusal(scenario)
		_, _ = unix.Close(l.rankFD), unix.Close(fd)
	}
	if n, err := unix.Read(otherPeer, make([]byte, 1)); n != 0 || err != nil {
		t.Errorf("the other socket got %d bytes, %v", n, err)
	}
	_ = unix.Close(otherPeer)
}
