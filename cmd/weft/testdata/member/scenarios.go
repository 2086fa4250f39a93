package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"regexp"
	"strings"

	"github.com/weft/weft"
)

// scenarios are behaviors that all ranks share, in place of the barrier.
var scenarios = map[string]func(context.Context, *weft.Team) error{
	"survive":   survive,
	"elastic":   runElastic,
	"neighbors": runRingExchange,
}

// exchangeRanks sends this rank's number to each of peers, and checks theirs.
func exchangeRanks(ctx context.Context, world *weft.Team, peers []int) error {
	var requests []weft.Request
	got := make([]int, len(peers))
	for i, peer := range peers {
		requests = append(requests,
			weft.StartSend(world.Peer(peer), 0, []int{world.Rank()}), weft.StartRecv(world.Peer(peer), 0, got[i:i+1]))
	}
	if err := weft.WaitAll(ctx, requests...); err != nil {
		return err
	}
	if fmt.Sprint(got) != fmt.Sprint(peers) {
		return fmt.Errorf("%v sent %v", peers, got)
	}
	return nil
}

// survive waits for the test to kill rank 0. The others, which have few connections so far, then all exchange messages.
func survive(ctx context.Context, world *weft.Team) error {
	fmt.Println("ready")
	_, err := weft.Recv(ctx, world.Peer(0), 1, []int{0})
	if lost, ok := errors.AsType[*weft.PeerError](err); !ok || lost.Rank != 0 {
		return fmt.Errorf("waiting for rank 0 to die: %w", err)
	}
	var others []int
	for rank := 1; rank < world.Size(); rank++ {
		others = append(others, rank)
	}
	if err := exchangeRanks(ctx, world, others); err != nil {
		return err
	}
	fmt.Println("survived")
	return nil
}

// runRingExchange exchanges messages with its neighbors on a ring, and prints its socket count and resident KiB.
func runRingExchange(ctx context.Context, world *weft.Team) error {
	peers := []int{(world.Rank() + 1) % world.Size(), (world.Rank() + world.Size() - 1) % world.Size()}
	for range 3 {
		exchangeErr := exchangeRanks(ctx, world, peers)
		reduceErr := weft.Allreduce(ctx, world, []int64{0}, []int64{1}, weft.Sum)
		if err := errors.Join(exchangeErr, reduceErr, world.Barrier(ctx)); err != nil {
			return err
		}
	}
	descriptors, listErr := os.ReadDir("/proc/self/fd")
	status, statusErr := os.ReadFile("/proc/self/status")
	if err := errors.Join(listErr, statusErr); err != nil {
		return err
	}
	sockets := 0
	for _, fd := range descriptors {
		if target, _ := os.Readlink("/proc/self/fd/" + fd.Name()); strings.HasPrefix(target, "socket:") {
			sockets++
		}
	}
	fmt.Printf("%d %s\n", sockets, regexp.MustCompile(`VmRSS:\s*(\d+)`).FindSubmatch(status)[1])
	return world.Barrier(ctx)
}
