//go:build cluster && linux

package network

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/weft/weft/internal/cluster"
)

// eventTimeout is how long an expected event may take on a loaded machine.
const eventTimeout = 30 * time.Second

// process is a running program, with its output and errors as one stream of lines.
type process struct {
	t     testing.TB
	cmd   *exec.Cmd
	input io.Writer
	lines chan line
}

type line struct {
	text string
	at   time.Time
}

// placement is a host, and a command that wraps the program there.
type placement struct {
	*cluster.Host
	wrapper []string
}

func placeOn(hosts ...*cluster.Host) (placements []placement) {
	for _, h := range hosts {
		placements = append(placements, placement{Host: h})
	}
	return placements
}

func requireNoError(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func startProcess(t testing.TB, at placement, program string, env ...string) *process {
	self, err := os.Executable()
	requireNoError(t, err)
	argv := append(slices.Clone(at.wrapper), self)
	p := &process{t: t, cmd: at.Command(argv[0], argv[1:]...), lines: make(chan line, 100)}
	p.cmd.Env = append(append(os.Environ(), programVariable+"="+program), env...)
	p.input, err = p.cmd.StdinPipe()
	requireNoError(t, err)
	output, err := p.cmd.StdoutPipe()
	requireNoError(t, err)
	p.cmd.Stderr = p.cmd.Stdout
	requireNoError(t, p.cmd.Start())
	t.Cleanup(func() { _, _ = p.cmd.Process.Kill(), p.cmd.Wait() })
	go func() {
		defer close(p.lines)
		for lines := bufio.NewScanner(output); lines.Scan(); {
			p.lines <- line{lines.Text(), time.Now()}
		}
	}()
	return p
}

// startJob has the ranks rendezvous at an address of the first one's host.
func startJob(t testing.TB, coordinator fmt.Stringer, placements []placement, program string, env ...string) (ranks []*process) {
	for rank, at := range placements {
		rankEnv := append(env, fmt.Sprint("WEFT_RANK=", rank), fmt.Sprint("WEFT_SIZE=", len(placements)),
			"WEFT_SECRET=the secret of these ranks", "WEFT_COORDINATOR="+net.JoinHostPort(coordinator.String(), "7000"))
		ranks = append(ranks, startProcess(t, at, program, rankEnv...))
	}
	return ranks
}

func (p *process) readLine() line {
	p.t.Helper()
	select {
	case l := <-p.lines:
		return l
	case <-time.After(eventTimeout):
		p.t.Fatalf("%v printed nothing", p.cmd)
		return line{}
	}
}

// expectLine checks that the next line contains each of substrings, and returns its arrival time.
func (p *process) expectLine(substrings ...string) time.Time {
	p.t.Helper()
	l := p.readLine()
	for _, substring := range substrings {
		if !strings.Contains(l.text, substring) {
			p.t.Fatalf("the program printed %q, expected it to contain %q", l.text, substring)
		}
	}
	return l.at
}

func (p *process) writeLine(text string) {
	_, err := fmt.Fprintln(p.input, text)
	requireNoError(p.t, err)
}

func (p *process) expectSuccess() {
	p.t.Helper()
	if l := p.readLine(); l.text != "" {
		p.t.Fatalf("the program ended with %q", l.text)
	}
	requireNoError(p.t, p.cmd.Wait())
}

// expectTransports checks a job that runs exchange, with the expected transports of each rank.
func expectTransports(t *testing.T, ranks []*process, transports ...string) {
	t.Helper()
	for i, p := range ranks {
		p.expectLine(transports[i])
	}
	for _, p := range ranks {
		p.expectSuccess()
	}
}

func runIPCommands(h *cluster.Host, commands string) {
	h.Run("sh", "-c", `printf '%s\n' "$0" | ip -batch -`, commands)
}
