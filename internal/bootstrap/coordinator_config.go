package bootstrap

import (
	"bytes"
	"cmp"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/weft/weft/internal/identity"
)

const (
	// minSecretSize is the size of the shortest secret that a user may give.
	minSecretSize = 16
	// defaultStartTimeout leaves time for a scheduler to start the last task.
	defaultStartTimeout = 5 * time.Minute
	// The default port is chosen from this range, which is below the ephemeral ports.
	firstPort, portCount = 20000, 9000
)

// coordinatorConfig is the coordinator's address and the credentials for it.
type coordinatorConfig struct {
	network, address string
	singleHost       bool
	// tls is nil for a Unix socket in a private directory.
	tls     *tls.Config
	jobID   string
	timeout time.Duration
}

// buildCoordinatorConfig combines the launcher's variables with the user's.
func (t task) buildCoordinatorConfig(size int) (r coordinatorConfig, err error) {
	r = coordinatorConfig{network: "tcp", jobID: t.jobID, singleHost: t.singleHost}
	if r.timeout, err = readStartTimeout(); err != nil {
		return r, err
	}
	if t.singleHost && t.sessionDir != "" {
		r.network = "unix"
		r.address, err = createPrivateSocketPath(t.sessionDir)
		return r, err
	}
	secret, err := ReadUserSecret()
	if err != nil {
		return r, err
	}
	host, port, err := splitAddress(cmp.Or(os.Getenv(envCoordinator), t.firstHost), firstPort+t.portOffset%portCount)
	if err != nil {
		return r, err
	}
	if ip, _ := netip.ParseAddr(host); ip.IsLoopback() {
		r.singleHost = true
	} else if t.singleHost || host == "localhost" {
		host = "127.0.0.1"
		r.singleHost = true
	}
	var missing []string
	if host == "" || r.singleHost && t.multipleHosts {
		missing = append(missing, envCoordinator+" to HOST:PORT, where all can reach rank 0")
	}
	if secret == nil {
		missing = append(missing, fmt.Sprintf("%s to %d or more random characters, the same for all ranks (or %s to a file)",
			envSecret, minSecretSize, envSecretFile))
	}
	if missing != nil {
		return r, t.newMissingSettingsError(size, missing)
	}
	r.address = net.JoinHostPort(host, port)
	r.tls, err = identity.Config(secret)
	return r, err
}

func readStartTimeout() (time.Duration, error) {
	if !isSet(envStartTimeout) {
		return defaultStartTimeout, nil
	}
	timeout, err := time.ParseDuration(os.Getenv(envStartTimeout))
	if err != nil || timeout <= 0 {
		return 0, fmt.Errorf("%s is %q, not a duration such as 90s or 10m", envStartTimeout, os.Getenv(envStartTimeout))
	}
	return timeout, nil
}

// ReadUserSecret returns nil if the user has given none.
func ReadUserSecret() ([]byte, error) {
	source, secret := envSecret, []byte(os.Getenv(envSecret))
	switch {
	case isSet(envSecret) && isSet(envSecretFile):
		return nil, fmt.Errorf("%s and %s are both set: choose one", envSecret, envSecretFile)
	case isSet(envSecretFile):
		var err error
		if secret, err = readSecretFile(os.Getenv(envSecretFile)); err != nil {
			return nil, fmt.Errorf("%s: %w", envSecretFile, err)
		}
		source = envSecretFile
	case !isSet(envSecret):
		return nil, nil
	}
	secret = bytes.TrimSpace(secret)
	if len(secret) < minSecretSize {
		return nil, fmt.Errorf("the secret from %s has %d bytes, and needs at least %d", source, len(secret), minSecretSize)
	}
	return secret, nil
}

func readSecretFile(path string) ([]byte, error) {
	const maxSecretSize = 64 << 10
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close() //nolint:errcheck // only read from
	secret, err := io.ReadAll(io.LimitReader(file, maxSecretSize+1))
	if len(secret) > maxSecretSize {
		return nil, fmt.Errorf("%s has more than %d bytes", path, maxSecretSize)
	}
	return bytes.TrimPrefix(secret, []byte("\ufeff")), err
}

// splitAddress reads HOST:PORT or HOST.
func splitAddress(address string, defaultPort int) (host, port string, err error) {
	bare := strings.Trim(address, "[]")
	if _, err := netip.ParseAddr(bare); err == nil || !strings.Contains(address, ":") {
		return bare, strconv.Itoa(defaultPort), nil
	}
	host, port, err = net.SplitHostPort(address)
	if number, portErr := strconv.ParseUint(port, 10, 16); err != nil || portErr != nil || number == 0 {
		return "", "", fmt.Errorf("%s is %q, not HOST:PORT with a port from 1 to 65535", envCoordinator, address)
	}
	return host, port, nil
}

// createPrivateSocketPath returns a socket's path below dir that only this user can reach.
func createPrivateSocketPath(dir string) (string, error) {
	dir = filepath.Join(dir, "weft")
	if err := os.Mkdir(dir, 0o700); err != nil && !errors.Is(err, fs.ErrExist) {
		return "", fmt.Errorf("create the directory for the coordinator's socket: %w", err)
	}
	info, err := os.Lstat(dir)
	if err != nil {
		return "", err
	}
	if !info.IsDir() || info.Mode().Perm() != 0o700 || int(info.Sys().(*syscall.Stat_t).Uid) != os.Geteuid() {
		return "", fmt.Errorf("%s, for the coordinator's socket, is not a private directory of this user", dir)
	}
	return filepath.Join(dir, "socket"), nil
}

// listen opens the coordinator's socket without resolving a name.
func (r coordinatorConfig) listen() (net.Listener, error) {
	host, port, _ := net.SplitHostPort(r.address)
	if _, err := netip.ParseAddr(host); err == nil || r.network == "unix" {
		// An address that is not this host's may reach it through NAT.
		listener, err := net.Listen(r.network, r.address)
		if r.singleHost || !errors.Is(err, syscall.EADDRNOTAVAIL) {
			return listener, err
		}
	}
	return net.Listen(r.network, ":"+port)
}
