//go:build cluster && linux

package network

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/weft/weft"
	"github.com/weft/weft/internal/cluster"
)

const (
	programVariable = "WEFT_TEST_PROGRAM"
	secret          = "the secret of the network tests"
	marker          = "PLAINTEXT MARKER"
	keepAlive       = 2 * time.Second
)

var programs = map[string]func(ctx context.Context, world *weft.Team) error{
	"exchange": exchange,
	"fan-out":  sendFromRankZero,
	"silence":  useSilentRank,
	"flood":    flood,
	"serve":    serve,
	"call":     call,
	"verify":   runOnBothEnds(verifyTraffic),
	"measure":  measureTraffic,
}

func TestMain(m *testing.M) {
	cluster.Enter()
	if name := os.Getenv(programVariable); name != "" {
		weft.Main(programs[name], weft.WithSecret([]byte(secret)))
		return
	}
	m.Run()
}

var stdin = bufio.NewScanner(os.Stdin)

// waitForInput prints "ready", and waits for a line from the test.
func waitForInput() {
	fmt.Println("ready")
	stdin.Scan()
}

func newPayload(from, size int) []byte {
	return bytes.Repeat(fmt.Appendf(nil, "%s %3d", marker, from), size/20)
}

// exchange sends to every other rank, and prints the transport to each.
func exchange(ctx context.Context, world *weft.Team) error {
	transports := slices.Repeat([]string{"-"}, world.Size())
	for _, size := range []int{20, 400_000 / world.Size()} {
		var requests []weft.Request
		got := make([][]byte, world.Size())
		for rank := range got {
			got[rank] = make([]byte, size/20*20)
			if rank != world.Rank() {
				peer := world.Peer(rank)
				requests = append(requests, weft.StartRecv(peer, 0, got[rank]), weft.StartSend(peer, 0, newPayload(world.Rank(), size)))
			}
		}
		for range requests {
			if _, _, err := weft.WaitAny(ctx, requests); err != nil {
				return err
			}
		}
		for rank := range got {
			if rank == world.Rank() {
				continue
			}
			transports[rank] = world.Peer(rank).Stats().Transport
			if !bytes.Equal(got[rank], newPayload(rank, size)) {
				return fmt.Errorf("the message from rank %d differs", rank)
			}
		}
	}
	fmt.Println(strings.Join(transports, " "))
	return nil
}

// printPeerError prints the rank that err names, or else err.
func printPeerError(err error) {
	if peer, ok := errors.AsType[*weft.PeerError](err); ok {
		fmt.Printf("lost %d: %v\n", peer.Rank, peer.Err)
	} else {
		fmt.Println("outcome:", err)
	}
}

// useSilentRank has three ranks depend on rank 2: one over an idle connection, one with data in flight, and one with no connection yet.
func useSilentRank(ctx context.Context, world *weft.Team) error {
	silentPeer := world.Peer(2)
	if err := exchangeInRing(ctx, world, 0, 1, 2, 3); err != nil {
		return err
	}
	if world.Rank() == 0 && silentPeer.Stats().Transport != "" {
		return errors.New("ranks 0 and 2 are connected already")
	}
	waitForInput()
	if world.Rank() == 1 {
		_, err := weft.Recv[byte](ctx, silentPeer, 1, nil)
		printPeerError(err)
	} else {
		printPeerError(weft.SendSync(ctx, silentPeer, 1, newPayload(0, 1000)))
	}
	return exchangeInRing(ctx, world, 0, 1, 3)
}

func exchangeInRing(ctx context.Context, world *weft.Team, ring ...int) error {
	at := slices.Index(ring, world.Rank())
	_, err := weft.SendRecv[byte](ctx, world.Peer(ring[(at+1)%len(ring)]), 0, nil, world.Peer(ring[(at+len(ring)-1)%len(ring)]), 0, nil)
	return err
}

// flood has rank 0 send more than the sockets hold.
func flood(ctx context.Context, world *weft.Team) error {
	data := newPayload(0, 32<<20)
	if world.Rank() == 1 {
		got := make([]byte, len(data))
		world.HandleInto(0, func(int, []byte, int) []byte {
			// The transfer is accepted when this returns.
			time.AfterFunc(time.Millisecond, func() { _ = syscall.Kill(os.Getpid(), syscall.SIGSTOP) })
			return got
		}, func(*weft.Message) {})
		if err := world.Barrier(ctx); err != nil || bytes.Equal(got, data) {
			return err
		}
		return errors.New("the payload differs")
	}
	waitForInput()
	if err := cmp.Or(world.Peer(1).Post(ctx, 0, nil, data), world.Flush(ctx)); err != nil {
		printPeerError(err)
		return nil
	}
	fmt.Println("sent")
	return world.Barrier(ctx)
}

// serve runs exchange with one client.
func serve(ctx context.Context, world *weft.Team) error {
	l, err := world.Endpoint().Listen(":7001")
	if err != nil {
		return err
	}
	fmt.Println("ready")
	team, err := l.Accept(ctx)
	if err != nil {
		return err
	}
	return exchangeTwice(ctx, team)
}

func call(ctx context.Context, world *weft.Team) error {
	waitForInput()
	team, err := world.Endpoint().Dial(ctx, stdin.Text())
	if err != nil {
		printPeerError(err)
		return nil
	}
	return exchangeTwice(ctx, team)
}

// exchangeTwice also uses a job that is made of the team.
func exchangeTwice(ctx context.Context, team *weft.Team) error {
	job, err := team.NewEndpoint(ctx)
	if err != nil {
		return err
	}
	return cmp.Or(exchange(ctx, team), exchange(ctx, job), job.Endpoint().Close(ctx))
}
