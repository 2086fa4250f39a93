package launch

import (
	"context"
	"slices"
	"testing"

	"github.com/weft/weft/internal/hostlist"
)

// acquireFreeSlots takes every slot of p that is free, and returns their number.
func acquireFreeSlots(p *loginPacer) (count int) {
	for p.slots.TryAcquire(1) {
		count++
	}
	return count
}

func TestLoginLimitGrowsUntilALoginIsDropped(t *testing.T) {
	p := newLoginPacer()
	var limits []int
	for round := range 9 {
		limit := acquireFreeSlots(p)
		limits = append(limits, limit)
		for login := range limit {
			p.releaseSlot(round != 6 || login != 0)
		}
	}
	if expected := []int{8, 16, 32, 64, 128, 128, 128, 8, 8}; !slices.Equal(limits, expected) {
		t.Errorf("the limits were %v, expected %v", limits, expected)
	}
}

func TestQueuedLoginIsCanceled(t *testing.T) {
	p := newLoginPacer()
	acquireFreeSlots(p)
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	h := &remoteHost{}
	if failed := h.logIn(ctx, p, &deployment{}); failed == nil || h.shell != nil {
		t.Errorf("got %v and the shell %v, expected a failure before any login", failed, h.shell)
	}
}

func TestOnlyDroppedLoginsAreRetried(t *testing.T) {
	for stderr, expected := range map[string]bool{
		"kex_exchange_identification: read: Connection reset by peer":                           true,
		"Connection closed by 192.0.2.1 port 22":                                                true,
		"ada@jump: Permission denied (publickey). Connection closed by UNKNOWN port 65535":      false,
		"ssh: connect to host a port 22: Connection refused":                                    false,
		"channel 0: open failed: connect failed kex_exchange_identification: Connection closed": false,
	} {
		if got := isLoginDropped(stderr); got != expected {
			t.Errorf("isLoginDropped(%q) = %v", stderr, got)
		}
	}
}

func TestPortReachesTheRemoteShell(t *testing.T) {
	for command, expected := range map[string]string{
		`f() { echo "$WEFT_LOGIN_PORT" "$@"; }; f`:              "2222 a sh\n",
		`f() { echo "$WEFT_LOGIN_PORT" "$@"; }; f /usr/bin/ssh`: "2222 /usr/bin/ssh -p 2222 a sh\n",
	} {
		// The leading "exec" of the shell's command line gets a redirection, and returns.
		output, err := newRemoteShell("</dev/null; "+command, hostlist.Host{Name: "a", Port: 2222}).cmd.Output()
		if err != nil || string(output) != expected {
			t.Errorf("%s printed %q, %v; expected %q", command, output, err, expected)
		}
	}
}
