//go:build softroce

package rdma

import (
	"context"
	"fmt"
	"os"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weft/weft"
)

// waitForStop returns once every thread of a process has stopped.
func waitForStop(pid int) {
	for _, thread := range requireValue(os.ReadDir(fmt.Sprintf("/proc/%d/task", pid))) {
		for !strings.Contains(string(requireValue(os.ReadFile(fmt.Sprintf("/proc/%d/task/%s/stat", pid, thread.Name())))), ") T ") {
			time.Sleep(time.Millisecond)
		}
	}
}

func TestRMAReachesStoppedProcess(t *testing.T) {
	const size = 3<<20 + 5
	runProcesses(t, false, func(s testRank) {
		destination := s.newBuffers(size)[1]
		keys, words := []weft.Key{s.receiveKey(), s.receiveKey()}, weft.RemoteAt[uint64](s.peer, s.receiveKey(), 0)
		pid := int(s.receiveWord())
		s.repeatUntilRMA(func() error { return words.PutSignal(s.ctx, 1, []uint64{0}, weft.Signal{Words: words, Op: weft.Write}) })
		requireNoError(s.Flush(s.ctx))
		s.sendWord(0)
		waitForStop(pid)
		defer syscall.Kill(pid, syscall.SIGCONT) //nolint:errcheck // rank 1 would time out

		// The data of the rendezvous message arrives by RDMA read. Only the sender's FIN is missing.
		receive := weft.StartRecv(s.peer, 1, destination)
		for !hasPattern(destination, 9) {
			_, ended, err := receive.Test()
			require(!ended && s.ctx.Err() == nil, "the message did not move while its sender was stopped: %v", err)
		}

		// These exhaust the peer's SRQ, and must not block RMA.
		var sends []weft.Request
		for range 2 * poolSlots {
			sends = append(sends, weft.StartSend(s.peer, 2, []byte{1}))
			_, _, err := weft.TryProbe[byte](s.peer, 3)
			requireNoError(err)
		}
		for i, key := range keys {
			remote := weft.RemoteAt[byte](s.peer, key, 0)
			for seed, buffer := range s.newBuffers(size) {
				requireNoError(remote.Get(s.ctx, buffer, 0))
				require(hasPattern(buffer, byte(seed)), "a get from a stopped process has the wrong data")
				requireNoError(remote.Put(s.ctx, 0, fillPattern(buffer, byte(seed+1))))
			}
			got := make([]byte, 2)
			ends := weft.Indexed(1, size-1, 2)
			requireNoError(remote.PutLayout(s.ctx, ends, []byte{3, 4}, weft.Layout{}), remote.GetLayout(s.ctx, got, weft.Layout{}, ends))
			require(got[0] == 3 && got[1] == 4, "GetLayout gave %v", got)
			signal := weft.Signal{Words: words, Op: weft.Write, Operand: uint64(i + 1)}
			requireNoError(remote.PutSignal(s.ctx, 0, got, signal), s.Flush(s.ctx))
			require(requireValue(words.GetValue(s.ctx, 0)) == signal.Operand, "the signal is missing")
			requireNoError(remote.PutImplicit(s.ctx, 0, []byte{5}), remote.PutValue(s.ctx, 1, 6), s.Fence(s.ctx))
			requireNoError(remote.GetImplicit(s.ctx, got, 0), s.Flush(s.ctx))
			require(got[0] == 5 && got[1] == 6 && requireValue(remote.GetValue(s.ctx, 0)) == 5, "got %v", got)
		}
		requireNoError(syscall.Kill(pid, syscall.SIGCONT), weft.WaitAll(s.ctx, append(sends, receive)...))
		s.sendWord(0)
	}, func(s testRank) {
		unaligned := requireValue(weft.SegmentOf(make([]byte, size+3)[3:]))
		for _, segment := range []*weft.Segment{requireValue(weft.NewSegment(size)), unaligned, requireValue(weft.NewSegment(16))} {
			fillPattern(segment.Bytes(), 0)
			s.sendKey(requireValue(s.Endpoint().Bind(segment, weft.ReadWrite)))
		}
		payload := fillPattern(s.newBuffers(size)[1], 9)
		s.sendWord(uint64(os.Getpid()))
		s.receiveWord()
		send := weft.StartSend(s.peer, 1, payload)
		requireNoError(syscall.Kill(os.Getpid(), syscall.SIGSTOP))
		requireValue(send.Wait(s.ctx))
		s.receiveWord()
	})
}

func TestIdleLinkUsesNoCPU(t *testing.T) {
	used := func() time.Duration {
		var usage syscall.Rusage
		requireNoError(syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
		return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
	}
	runInProcess(t, func(s testRank) {
		s.receiveWord()
		time.Sleep(200 * time.Millisecond)
		before := used()
		time.Sleep(time.Second)
		cost := used() - before
		require(cost < 50*time.Millisecond, "a second's wait took %v of CPU time", cost)
		s.sendWord(0)
	}, func(s testRank) {
		s.sendWord(0)
		s.receiveWord()
	})
}

// listOperations returns a call of each kind on rank 1.
func (s testRank) listOperations(array *weft.Array[uint64]) map[string]func() error {
	ctx, remote, size := s.ctx, array.At(1), len(array.Local())
	ordinary, registered, destination := make([]uint64, size), requireValue(weft.Make[uint64](s.Endpoint(), size)), array.Local()
	return map[string]func() error{
		"Recv":            func() error { _, err := weft.Recv(ctx, s.peer, 5, []byte{0}); return err },
		"Send":            func() error { return weft.Send(ctx, s.peer, 6, ordinary[:1]) },
		"registered Send": func() error { return weft.Send(ctx, s.peer, 7, registered) },
		"Put":             func() error { return remote.Put(ctx, 0, ordinary) },
		"registered Get":  func() error { return remote.Get(ctx, destination, 0) },
		"Fetch":           func() error { _, err := weft.Fetch(ctx, remote, 0, weft.Sum, 1); return err },
		"Flush": func() error {
			if err := remote.PutImplicit(ctx, 0, ordinary[:1]); err != nil {
				return err
			}
			return s.peer.Flush(ctx)
		},
	}
}

// repeatUntilPeerError runs operations concurrently, and returns once each has failed with a PeerError for rank 1.
func repeatUntilPeerError(operations map[string]func() error) {
	var all sync.WaitGroup
	for description, operation := range operations {
		all.Go(func() {
			var err error
			for ; err == nil; time.Sleep(time.Millisecond) {
				err = operation()
			}
			requirePeerError(description, err, 1)
		})
	}
	all.Wait()
}

func TestKillIsDetectedWithinOneSecond(t *testing.T) {
	for _, state := range []string{"idle", "busy"} {
		t.Run(state, func(t *testing.T) {
			array := func(s testRank) *weft.Array[uint64] { return requireValue(weft.NewArray[uint64](s.ctx, s.Team, 1<<17)) }
			runProcesses(t, true, func(s testRank) {
				operations := s.listOperations(array(s))
				if state == "idle" {
					operations = map[string]func() error{"Recv": operations["Recv"]}
				}
				requireValue(weft.Recv[byte](s.ctx, s.Peer(2), 0, nil))
				pid, killed := int(s.receiveWord()), make(chan time.Time, 1)
				time.AfterFunc(300*time.Millisecond, func() {
					killed <- time.Now()
					requireNoError(syscall.Kill(pid, syscall.SIGKILL))
				})
				repeatUntilPeerError(operations)
				elapsed := time.Since(<-killed)
				require(elapsed < time.Second, "failure detection took %v", elapsed)
				fmt.Println("detected after", elapsed)
				requireNoError(weft.Send(s.ctx, s.Peer(2), 0, fillPattern(make([]byte, 1<<20), 3)))
			}, func(s testRank) {
				array(s)
				s.sendWord(uint64(os.Getpid()))
				<-s.ctx.Done()
			}, func(s testRank) {
				array(s)
				requireNoError(weft.Send[byte](s.ctx, s.Peer(0), 0, nil))
				got, _, err := weft.RecvAppend[byte](s.ctx, s.Peer(0), 0, nil)
				require(err == nil && len(got) == 1<<20 && hasPattern(got, 3), "the surviving ranks cannot communicate: %v", err)
			})
		})
	}
}

func limitLockedMemory(bytes uint64) {
	requireNoError(unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: bytes, Max: bytes}))
}

func requireMemlockError(err error, limitKiB, minKiB int) {
	_, amounts, named := strings.Cut(fmt.Sprint(err), "locked-memory limit (ulimit -l) is too low: ")
	var limit, needed int
	_, _ = fmt.Sscanf(amounts, "it is %d KiB, and this process needs at least %d KiB", &limit, &needed)
	require(named && limit == limitKiB && needed >= minKiB && needed < minKiB+8<<10, "got %v", err)
	fmt.Println(err)
}

func TestLowMemlockLimitIsReported(t *testing.T) {
	t.Run("Join", func(t *testing.T) {
		if isRank() {
			limitLockedMemory(64 << 10)
			_, err := weft.Join(context.Background(), Transport(), weft.WithTransport(transportName))
			requireMemlockError(err, 64, poolSlots*packetSize>>10)
			os.Exit(0)
		}
		runProcesses(t, false, nil)
	})
	t.Run("NewArray", func(t *testing.T) {
		if isRank() {
			limitLockedMemory(8 << 20)
		}
		body := func(s testRank) {
			_, err := weft.NewArray[byte](s.ctx, s.Team, 32<<20)
			requireMemlockError(err, 8<<10, 32<<10)
			s.sendWord(1)
			s.receiveWord()
		}
		runProcesses(t, false, body, body)
	})
}
