// Package networktest simulates the network of the collective algorithms, and measures their costs.
package networktest

import (
	"cmp"
	"context"
	"fmt"
	"sync"
	"testing"
)

// Cost is the number of steps that a rank has taken, and the bytes that it has moved.
type Cost struct{ Steps, Sent, Received, SentOffHost int }

// Network is one rank's algorithm.Network. It has no buffers: a send completes only when it has been received,
// so an algorithm that depends on buffering hangs. In a step a rank can send one message and receive one, of any length.
type Network struct {
	Rank    int
	peers   []Network
	getHost func(rank int) int

	cost                          Cost
	lastSendStep, lastReceiveStep int
	postedReceives                []postedReceive

	mu           sync.Mutex
	arrived      sync.Cond
	queues       map[int][]message
	pendingSends sync.WaitGroup
}

type postedReceive struct {
	from int
	dst  []byte
}

type message struct {
	data []byte
	step int
}

// StartSend implements algorithm.Network.
func (n *Network) StartSend(to int, src []byte) {
	n.lastSendStep = max(n.lastSendStep, n.cost.Steps) + 1
	n.cost.Sent += len(src)
	if n.getHost == nil || n.getHost(to) != n.getHost(n.Rank) {
		n.cost.SentOffHost += len(src)
	}
	n.pendingSends.Add(1)
	target := &n.peers[to]
	target.mu.Lock()
	target.queues[n.Rank] = append(target.queues[n.Rank], message{src, n.lastSendStep})
	target.mu.Unlock()
	target.arrived.Signal()
}

// Receive implements algorithm.Network.
func (n *Network) Receive(_ context.Context, from int, dst []byte) error {
	n.mu.Lock()
	for len(n.queues[from]) == 0 {
		n.arrived.Wait()
	}
	m := n.queues[from][0]
	n.queues[from] = n.queues[from][1:]
	n.mu.Unlock()
	if len(m.data) != len(dst) {
		panic(fmt.Sprintf("rank %d expects %d bytes from rank %d, which sent %d", n.Rank, len(dst), from, len(m.data)))
	}
	n.cost.Received += copy(dst, m.data)
	n.lastReceiveStep = max(n.lastReceiveStep+1, n.cost.Steps+1, m.step)
	n.cost.Steps = n.lastReceiveStep
	n.peers[from].pendingSends.Done()
	return nil
}

// StartReceive implements algorithm.Network.
func (n *Network) StartReceive(from int, dst []byte) {
	n.postedReceives = append(n.postedReceives, postedReceive{from, dst})
}

// WaitAll implements algorithm.Network.
func (n *Network) WaitAll(ctx context.Context, err error) error {
	for _, r := range n.postedReceives {
		err = cmp.Or(err, n.Receive(ctx, r.from, r.dst))
	}
	n.postedReceives = nil
	n.pendingSends.Wait()
	n.cost.Steps = max(n.cost.Steps, n.lastSendStep)
	return err
}

// Run calls runRank concurrently for each of size ranks, and returns the maximum of each cost.
// If getHost is nil, each rank has a host of its own.
func Run(t *testing.T, size int, getHost func(rank int) int, runRank func(*Network) error) (maxCost Cost) {
	t.Helper()
	networks := make([]Network, size)
	for rank := range networks {
		networks[rank] = Network{Rank: rank, peers: networks, getHost: getHost, queues: map[int][]message{}}
		networks[rank].arrived.L = &networks[rank].mu
	}
	var ranks sync.WaitGroup
	errs := make([]error, size)
	for rank := range size {
		ranks.Go(func() { errs[rank] = runRank(&networks[rank]) })
	}
	ranks.Wait()
	for rank, err := range errs {
		if err != nil {
			t.Fatalf("rank %d of %d: %v", rank, size, err)
		}
		c := networks[rank].cost
		maxCost = Cost{
			max(maxCost.Steps, c.Steps), max(maxCost.Sent, c.Sent),
			max(maxCost.Received, c.Received), max(maxCost.SentOffHost, c.SentOffHost),
		}
	}
	return maxCost
}
