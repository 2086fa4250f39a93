package cuda

import (
	"context"
	"errors"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/weft/weft"
)

// A step is what one rank of a pair repeats, until rank 1 has died.
type step = func(r rank, own testBuffer, remote weft.Remote[byte]) error

func sendStep(r rank, own testBuffer, _ weft.Remote[byte]) error {
	return weft.SendBuffer(r.ctx, r.other, 0, own.Buffer)
}

func receiveStep(r rank, own testBuffer, _ weft.Remote[byte]) error {
	return dropValue(weft.RecvBuffer(r.ctx, r.other, 0, own.Buffer))
}

func putStep(r rank, own testBuffer, remote weft.Remote[byte]) error {
	return remote.PutBuffer(r.ctx, 0, own.Buffer)
}

func getStep(r rank, own testBuffer, remote weft.Remote[byte]) error {
	return remote.GetBuffer(r.ctx, own.Buffer, 0)
}

func broadcastStep(r rank, own testBuffer, _ weft.Remote[byte]) error {
	return weft.BroadcastBuffer(r.ctx, r.Team, own.Buffer, 1)
}

var stepsOfPairs = map[string][2]step{
	"send": {sendStep, receiveStep}, "receive": {receiveStep, sendStep}, "broadcast": {broadcastStep, broadcastStep},
	"put": {putStep, receiveStep}, "get": {getStep, receiveStep}, "put to": {receiveStep, putStep},
	"got from": {receiveStep, getStep},
}

// repeatUntilPeerFails repeats the rank's step, having called begin, and then closes its segment.
func repeatUntilPeerFails(r rank, steps [2]step, begin func()) {
	own := r.newDeviceBuffer(longSize / 8)
	r.sendKey(own.segment.Bind(weft.ReadWrite))
	remote := r.receiveRemote()
	begin()
	var err error
	for err == nil {
		err = steps[r.Rank()](r, own, remote)
	}
	peer, is := errors.AsType[*weft.PeerError](err)
	require(r.Rank() == 1 || is && peer.Rank == 1, "got %v", err)
	requireNoError(own.segment.Close(r.ctx))
}

func TestPeerThatClosesAbruptly(t *testing.T) {
	for name, steps := range stepsOfPairs {
		t.Run(name, func(t *testing.T) {
			dead := make(chan struct{})
			runPairOnEachTransport(t, func(r rank) { repeatUntilPeerFails(r, steps, func() {}) }, func(r rank) {
				ctx, cancel := context.WithCancel(r.ctx)
				cancel()
				repeatUntilPeerFails(r, steps, func() {
					runAfterDelay(func() {
						_ = r.Endpoint().Close(ctx) // it says that it was canceled
						dead <- struct{}{}
					})
				})
				<-dead
			})
		})
	}
}

const victimVariable = "CUDA_TEST_VICTIM"

// The victim is killed inside the driver: between node-local peers with the survivor's
// memory open, or its own open in the survivor, and otherwise between two chunks.
func TestPeerThatIsKilled(t *testing.T) {
	if role := os.Getenv(victimVariable); role != "" {
		runVictim(t, strings.Split(role, "\n"))
	}
	for name, steps := range stepsOfPairs {
		t.Run(name, func(t *testing.T) {
			runOnEachTransport(t, func(t *testing.T, j *job) {
				j.directory = t.TempDir()
				ctx, cancel := context.WithTimeout(t.Context(), 40*time.Second)
				defer cancel()
				gpu := j.newProcess()
				endpoint := gpu.openEndpoint(j.transport)
				listener := requireValue(endpoint.Listen("127.0.0.1:0"))
				victim := exec.CommandContext(ctx, requireValue(os.Executable()), "-test.run=^TestPeerThatIsKilled$")
				victim.Env = append(os.Environ(), victimVariable+"="+strings.Join([]string{name, j.transport, j.directory,
					listener.Addr().String()}, "\n"))
				victim.Stdout, victim.Stderr = os.Stderr, os.Stderr
				requireNoError(victim.Start())
				team := requireValue(listener.Accept(ctx))
				repeatUntilPeerFails(rank{team, ctx, j, gpu, team.Peer(1)}, steps, func() {
					// A victim whose memory is only copied by its peer makes no call to be killed in.
					gpu.injectAt(cuMemcpyDtoDAsync, 5, func() result {
						_ = victim.Process.Kill() // it may have killed itself
						return success
					})
				})
				requireError(victim.Wait(), nil, "killed")
				_ = endpoint.Close(ctx) // it may report the death
				require(ctx.Err() == nil && j.findLeaks() == nil, "%v, and left behind: %q", ctx.Err(), j.findLeaks())
			})
		})
	}
}

func runVictim(t *testing.T, role []string) {
	name, transport, directory, address := role[0], role[1], role[2], role[3]
	bind = bindDirectly
	m := newMachine(t)
	m.directory = directory
	gpu := m.newProcess()
	team := requireValue(gpu.openEndpoint(transport).Dial(t.Context(), address))
	repeatUntilPeerFails(rank{Team: team, ctx: t.Context(), gpu: gpu, other: team.Peer(0)}, stepsOfPairs[name], func() {
		gpu.injectAt(cuStreamSynchronize, 8, func() result {
			requireNoError(syscall.Kill(os.Getpid(), syscall.SIGKILL))
			select {}
		})
	})
	t.Fatal("the victim has outlived the other rank")
}
