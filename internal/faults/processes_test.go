package faults

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/weft/weft"
)

// runWithKills is like run, for a job in which ranks are killed. It fails if a surviving rank fails, or if none survives.
func (j job) runWithKills(t *testing.T, rankMain rankFunc) {
	t.Helper()
	cmd := j.newCommand(t, rankMain)
	cmd.Args = slices.Insert(cmd.Args, slices.Index(cmd.Args, "run")+1, "--keep-going")
	for line := range strings.Lines(requireSuccess(t, cmd)) {
		if !strings.Contains(line, "was killed by SIGKILL") {
			t.Log(strings.TrimSpace(line))
		}
	}
}

func sendSignal(pid int, s syscall.Signal) error {
	if pid <= 0 {
		return fmt.Errorf("invalid pid %d", pid)
	}
	return syscall.Kill(pid, s)
}

func getError[T any](_ T, err error) error { return err }

// checkPeerError returns an error unless err is a PeerError for rank.
func checkPeerError(err error, rank int) error {
	if peer, ok := errors.AsType[*weft.PeerError](err); !ok || peer.Rank != rank {
		return fmt.Errorf("expected a PeerError for rank %d, but got: %w", rank, err)
	}
	return nil
}
