package launch

import (
	"bufio"
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weft/weft/internal/hostlist"
)

// DefaultRemoteShell cannot ask for a password, since the supervisor has no terminal.
const DefaultRemoteShell = "ssh -T -o BatchMode=yes"

// Lines that a remote shell writes before the tunnel opens. Any other line is output of the shell's startup files.
const (
	// loginPrefix is followed by the host's own name.
	loginPrefix       = "weft login "
	uploadRequestLine = "weft upload requested"
	// agentReadyPrefix is followed by the protocol's version, the platform and the result of getKernelIdentity.
	agentReadyPrefix = "weft agent "
	agentProtocol    = "3"
	platform         = runtime.GOOS + "/" + runtime.GOARCH
)

// agentStartScript starts the agent: this same build if the host has it, or else a copy that is uploaded after the
// script. It is written to the stdin of a plain "sh", so no argument of the job passes through a command line or the
// user's login shell. The braces make sh read the whole script before it runs any of it. A file at the launcher's own
// path, whose directory may be world-writable, is run only if this user or root owns it.
const agentStartScript = `{
printf '\n%%s\n' "` + loginPrefix + `$(uname -n)"
same=$(find %[1]s -prune \( -user 0 -o -user "$(id -u)" \) 2>/dev/null)
for weft in "${same:-weft}" weft; do
	[ "$("$weft" ` + digestFlag + ` 2>/dev/null </dev/null)" = %[2]s ] && exec "$weft" ` + agentFlag + `
done
if [ "$(uname -sm)" != %[3]s ]; then
	command -v weft >/dev/null && exec weft ` + agentFlag + `
	echo "the host runs $(uname -sm), so it needs its own weft in PATH" >&2
	exit 1
fi
dir=
trap 'rm -rf "$dir"' EXIT
trap exit HUP INT PIPE TERM
dir=$(mktemp -d) || exit
printf '\n%%s\n' '` + uploadRequestLine + `'
if ! head -c %[4]d >"$dir/weft" || [ $(wc -c <"$dir/weft") -ne %[4]d ] || ! chmod u+x "$dir/weft"; then
	echo "cannot copy weft (%[4]d bytes) to $dir, where ulimit -f is $(ulimit -f)" >&2
	exit 1
fi
"$dir/weft" ` + agentFlag + ` "$dir"
status=$?
case $status in
126) echo "the copy of weft cannot run: is $dir mounted noexec? Set TMPDIR there, or install weft in PATH" >&2 ;;
127) echo "the copy of weft cannot run: the host lacks the C library that it is linked to" >&2 ;;
esac
exit $status
}
`

// executableImage is an executable that can be uploaded to a host.
type executableImage struct {
	contents []byte
	digest   string
}

func readImage(path string) (executableImage, error) {
	contents, err := os.ReadFile(path)
	sum := sha256.Sum256(contents)
	return executableImage{contents, hex.EncodeToString(sum[:])}, err
}

// computeDigest returns "" if the file cannot be read.
func computeDigest(path string) string {
	if p, err := readImage(path); err == nil {
		return p.digest
	}
	return ""
}

// QuoteWord returns word as one literal word of a POSIX shell command.
func QuoteWord(word string) string { return "'" + strings.ReplaceAll(word, "'", `'\''`) + "'" }

func formatStartScript(path string, weft executableImage) string {
	var system unix.Utsname
	_ = unix.Uname(&system) // never fails
	systemName := unix.ByteSliceToString(system.Sysname[:]) + " " + unix.ByteSliceToString(system.Machine[:])
	return fmt.Sprintf(agentStartScript, QuoteWord(path), weft.digest, QuoteWord(systemName), len(weft.contents))
}

// shellDrainTimeout is how long the streams of a remote shell are still read after it has exited.
const shellDrainTimeout = 100 * time.Millisecond

// remoteShell is a shell session on a host.
type remoteShell struct {
	cmd         *exec.Cmd
	stdin       *os.File
	stdout      *os.File
	stderrTail  tailBuffer
	closeSignal syscall.Signal
	exited      chan struct{}
}

// envLoginPort gives a remote shell the port from the hostfile.
const envLoginPort = "WEFT_LOGIN_PORT"

// newRemoteShell returns a session that will run sh on host: through command, unless the host is this one.
func newRemoteShell(command string, host hostlist.Host) *remoteShell {
	s := &remoteShell{cmd: exec.Command("/bin/sh"), closeSignal: unix.SIGTERM, exited: make(chan struct{})}
	if host.IsLocal {
		return s
	}
	script, args := "exec "+command+` "$@"`, []string{host.Name, "sh"}
	if host.Port != 0 {
		s.cmd.Env = append(s.cmd.Environ(), envLoginPort+"="+strconv.Itoa(host.Port))
	}
	isSSH := func(word string) bool { return filepath.Base(strings.Trim(word, `'"`)) == "ssh" }
	if slices.ContainsFunc(strings.Fields(command), isSSH) {
		// A scheduler sends SIGTERM to every process of the job. If ssh exited, the ranks would get no grace period.
		script, s.closeSignal = "trap '' TERM; "+script, unix.SIGINT
		if host.Port != 0 {
			args = append([]string{"-p", strconv.Itoa(host.Port)}, args...)
		}
	}
	s.cmd.Args = slices.Concat(s.cmd.Args, []string{"-c", script, "--remote-shell"}, args)
	return s
}

func startRemoteShell(command string, host hostlist.Host) (*remoteShell, error) {
	s := newRemoteShell(command, host)
	stdin, input, inputErr := os.Pipe()
	output, stdout, outputErr := os.Pipe()
	if err := errors.Join(inputErr, outputErr); err != nil {
		return nil, err
	}
	defer func() { _, _ = stdin.Close(), stdout.Close() }()
	s.stdin, s.stdout = input, output
	s.cmd.Stdin, s.cmd.Stdout, s.cmd.Stderr = stdin, stdout, &s.stderrTail
	s.cmd.SysProcAttr = newChildAttributes()
	s.cmd.WaitDelay = shellDrainTimeout // ssh's ControlPersist may keep standard error open
	if err := s.cmd.Start(); err != nil {
		return nil, err
	}
	go func() {
		defer close(s.exited)
		_ = s.cmd.Wait() // the status is in ProcessState
	}()
	return s, nil
}

var errSessionEnded = errors.New("the remote shell session ended")

// agentInfo describes the host of a running agent.
type agentInfo struct {
	hostname, platform, kernelIdentity string
}

// startAgent returns a tunnel to the agent. It calls onLogin once the host has accepted the login.
func (s *remoteShell) startAgent(bundle *deployment, onLogin func()) (*tunnel, agentInfo, error) {
	var info agentInfo
	_, _ = s.stdin.WriteString(bundle.script) // if the shell has exited, the read below fails
	for lines := bufio.NewReader(s.stdout); ; {
		line, _, err := lines.ReadLine()
		if err != nil {
			return nil, info, errSessionEnded
		}
		if hostname, isLogin := strings.CutPrefix(string(line), loginPrefix); isLogin {
			info.hostname = hostname
			onLogin()
		}
		if string(line) == uploadRequestLine {
			_, _ = s.stdin.Write(bundle.weft.contents)
		}
		if rest, isAgent := strings.CutPrefix(string(line), agentReadyPrefix); isAgent {
			version, rest, _ := strings.Cut(rest, " ")
			if version != agentProtocol {
				return nil, info, fmt.Errorf("agent protocol version is %s, expected %s: install the same weft",
					version, agentProtocol)
			}
			info.platform, info.kernelIdentity, _ = strings.Cut(rest, " ")
			t := newTunnel(lines, s.stdin)
			go func() { // closes t.control once the remaining messages have been read
				<-t.closed
				_ = s.stdout.SetReadDeadline(time.Now().Add(shellDrainTimeout))
			}()
			return t, info, nil
		}
	}
}

// closeSession closes the shell's stdin, which makes the agent kill its ranks and exit. If the shell has not exited
// after timeout, it sends s.closeSignal, then SIGKILL after failureGracePeriod.
func (s *remoteShell) closeSession(timeout time.Duration) {
	defer s.stdout.Close() //nolint:errcheck // only read from
	_ = s.stdin.Close()
	for _, sig := range []syscall.Signal{s.closeSignal, unix.SIGKILL} {
		select {
		case <-s.exited:
			return
		case <-time.After(timeout):
			_ = unix.Kill(-s.cmd.Process.Pid, sig)
			timeout = failureGracePeriod
		}
	}
}

// closeOnCancel closes the session without delay if ctx is cancelled before stop is called.
func (s *remoteShell) closeOnCancel(ctx context.Context) (stop func() bool) {
	return context.AfterFunc(ctx, func() { s.closeSession(0) })
}

// describeExit returns the shell's exit status and the tail of its stderr. Call it after closeSession.
func (s *remoteShell) describeExit() string {
	text := "the remote shell stopped responding"
	select {
	case <-s.exited:
		status := unix.WaitStatus(s.cmd.ProcessState.Sys().(syscall.WaitStatus))
		text = "the remote shell " + describeStatus(status)
	default:
	}
	return text + s.stderrTail.String()
}

// tailBuffer retains the last bytes that were written to it.
type tailBuffer struct {
	mu   sync.Mutex
	text []byte
}

func (t *tailBuffer) Write(p []byte) (int, error) {
	const maxSize = 1000
	t.mu.Lock()
	defer t.mu.Unlock()
	t.text = append(t.text, p...)
	t.text = bytes.Clone(t.text[max(0, len(t.text)-maxSize):])
	return len(p), nil
}

// String returns the text on one line after ": ", or "" if there is none.
func (t *tailBuffer) String() string {
	t.mu.Lock()
	defer t.mu.Unlock()
	if words := strings.Fields(string(t.text)); len(words) > 0 {
		return ": " + strings.Join(words, " ")
	}
	return ""
}
