package bench

import (
	"encoding/binary"
	"fmt"
	"slices"

	"github.com/weft/weft"
)

// The irregular benchmarks send single words to unpredictable ranks. bench/c/mpi_peers.c has the same ones.
const (
	tableWords  = 1 << 18
	vertexCount = 1 << 14
	outDegree   = 16
	unvisited   = -1
)

// An exchange delivers words to a function on their destination ranks, either
// with an active message for each, or aggregated into one AlltoallV.
type exchange struct {
	*runner
	deliver      func(word uint64)
	isAggregated bool

	payload                []byte
	buckets                [][]uint64 // by destination rank
	sent, received         []uint64
	sendCounts, recvCounts []int
}

func withExchange(isAggregated bool, prepare func(*exchange) workload) prepareFunc {
	return func(r *runner, _ Case) (workload, error) {
		ranks := r.world.Size()
		e := &exchange{runner: r, isAggregated: isAggregated, payload: make([]byte, wordBytes),
			buckets: make([][]uint64, ranks), sendCounts: make([]int, ranks), recvCounts: make([]int, ranks)}
		work := prepare(e)
		r.world.Handle(countHandler, func(m *weft.Message) { e.deliver(binary.LittleEndian.Uint64(m.Payload)) })
		return work.withCleanup(r.removeHandlers(countHandler)), nil
	}
}

func (e *exchange) send(rank int, word uint64) error {
	if e.isAggregated {
		e.buckets[rank] = append(e.buckets[rank], word)
		return nil
	}
	binary.LittleEndian.PutUint64(e.payload, word)
	return e.world.Peer(rank).Post(e.ctx, countHandler, nil, e.payload)
}

// flush ends a batch, and is collective. After the next collective, every rank's words have been delivered.
func (e *exchange) flush() error {
	if !e.isAggregated {
		return e.world.Flush(e.ctx)
	}
	e.sent = e.sent[:0]
	for rank, bucket := range e.buckets {
		e.sent = append(e.sent, bucket...)
		e.sendCounts[rank], e.buckets[rank] = len(bucket), bucket[:0]
	}
	if err := weft.Alltoall(e.ctx, e.world, e.recvCounts, e.sendCounts); err != nil {
		return err
	}
	total := 0
	for _, count := range e.recvCounts {
		total += count
	}
	e.received = slices.Grow(e.received[:0], total)[:total]
	if err := weft.AlltoallV(e.ctx, e.world, e.received, e.sent, e.recvCounts, e.sendCounts); err != nil {
		return err
	}
	for _, word := range e.received {
		e.deliver(word)
	}
	return nil
}

// hashIndex is the finalizer of SplitMix64, on a multiple of its increment.
func hashIndex(index int) uint64 {
	x := uint64(index+1) * 0x9e3779b97f4a7c15
	x = (x ^ x>>30) * 0xbf58476d1ce4e5b9
	x = (x ^ x>>27) * 0x94d049bb133111eb
	return x ^ x>>31
}

// newGupsLoop times one update of the job, as in HPC Challenge's RandomAccess: each rank XORs a batch of random
// words into a table that is distributed cyclically. The cleanup compares the table with a serial run.
func newGupsLoop(e *exchange) workload {
	me, ranks, batchCount := e.world.Rank(), e.world.Size(), 0
	table := make([]uint64, tableWords/ranks+1)
	getOwner := func(word uint64) int { return int(word%tableWords) % ranks }
	e.deliver = func(word uint64) { table[int(word%tableWords)/ranks] ^= word }
	work := newLoop(ranks*updateWindow, func() error {
		first := (batchCount*ranks + me) * updateWindow
		batchCount++
		for i := range updateWindow {
			word := hashIndex(first + i)
			if err := e.send(getOwner(word), word); err != nil {
				return err
			}
		}
		return e.flush()
	})
	return work.withCleanup(func() error {
		for i := range batchCount * ranks * updateWindow {
			if word := hashIndex(i); getOwner(word) == me {
				e.deliver(word)
			}
		}
		if index := slices.IndexFunc(table, func(word uint64) bool { return word != 0 }); index >= 0 {
			return fmt.Errorf("word %d of the table differs from a serial run", index*ranks+me)
		}
		return nil
	})
}

// getNeighbor returns the head of an edge of a random directed graph.
func getNeighbor(vertex, edge int) int { return int(hashIndex(vertex*outDegree+edge) % vertexCount) }

// searchSerially returns the distance of each vertex from vertex 0.
func searchSerially() []int32 {
	depths := slices.Repeat([]int32{unvisited}, vertexCount)
	depths[0] = 0
	for queue := []int{0}; len(queue) > 0; queue = queue[1:] {
		for edge := range outDegree {
			if neighbor := getNeighbor(queue[0], edge); depths[neighbor] == unvisited {
				depths[neighbor] = depths[queue[0]] + 1
				queue = append(queue, neighbor)
			}
		}
	}
	return depths
}

// A search is one rank's part of a level-synchronous breadth-first search. Vertices are distributed cyclically.
type search struct {
	*exchange
	depths, expectedDepths []int32 // of this rank's vertices
	// frontiers is indexed by the parity of the depth, since the handler fills one while the other is read.
	frontiers [2][]int
	edgeCount [1]int
}

// newSearchLoop times one edge of a search. Every search is compared with a serial one.
func newSearchLoop(e *exchange) workload {
	s := &search{exchange: e}
	for vertex, depth := range searchSerially() {
		if vertex%e.world.Size() == e.world.Rank() {
			s.expectedDepths = append(s.expectedDepths, depth)
		}
	}
	s.depths = make([]int32, len(s.expectedDepths))
	e.deliver = s.visit
	return newLoop(vertexCount*outDegree, s.run)
}

// visit takes a depth in the high half of word, and a vertex in the low half.
func (s *search) visit(word uint64) {
	depth, vertex := int32(word>>32), int(uint32(word))
	if index := vertex / s.world.Size(); s.depths[index] == unvisited {
		s.depths[index] = depth
		s.frontiers[depth%2] = append(s.frontiers[depth%2], vertex)
	}
}

func (s *search) run() error {
	for i := range s.depths {
		s.depths[i] = unvisited
	}
	if s.world.Rank() == 0 {
		s.visit(0)
	}
	if err := s.passBarrier(); err != nil {
		return err
	}
	for depth := 0; depth == 0 || s.edgeCount[0] > 0; depth++ {
		if err := s.expandFrontier(depth); err != nil {
			return err
		}
	}
	if !slices.Equal(s.depths, s.expectedDepths) {
		return fmt.Errorf("the depths on rank %d differ from a serial search", s.world.Rank())
	}
	return nil
}

// expandFrontier follows the edges of the vertices at depth, and sets s.edgeCount to their number on all ranks.
func (s *search) expandFrontier(depth int) error {
	frontier, ranks := s.frontiers[depth%2], s.world.Size()
	for _, vertex := range frontier {
		for edge := range outDegree {
			neighbor := getNeighbor(vertex, edge)
			if err := s.send(neighbor%ranks, uint64(depth+1)<<32|uint64(neighbor)); err != nil {
				return err
			}
		}
	}
	s.frontiers[depth%2], s.edgeCount[0] = frontier[:0], len(frontier)*outDegree
	if err := s.flush(); err != nil {
		return err
	}
	return weft.Allreduce(s.ctx, s.world, s.edgeCount[:], s.edgeCount[:], weft.Sum)
}
