package bench

import (
	"errors"
	"fmt"
	"math"
	"strings"

	"github.com/weft/weft"
	"github.com/weft/weft/cartesian"
	"github.com/weft/weft/internal/backoff"
	"github.com/weft/weft/internal/topology"
)

// haloBenchmarks run only when named, since a rank's cube takes 368 MiB at the largest size, which is that of a face.
func haloBenchmarks() []benchmark {
	sizes := []int{1 << 10, 16 << 10, 256 << 10, mediumBytes}
	return []benchmark{
		{name: "halo", prepare: prepareHalo, maxSize: mediumBytes, defaultSizes: sizes},
		{name: "made-halo", prepare: prepareRegisteredHalo, maxSize: mediumBytes, defaultSizes: sizes},
		{name: "packed-halo", prepare: preparePackedHalo, maxSize: mediumBytes, defaultSizes: sizes},
		{name: "halo-floor", prepare: prepareHalo, maxSize: mediumBytes, defaultSizes: sizes},
		{name: "made-halo-floor", prepare: prepareRegisteredHalo, maxSize: mediumBytes, defaultSizes: sizes},
	}
}

// HaloNames returns the names of the halo exchanges.
func HaloNames() []string { return listNames(haloBenchmarks()) }

// IsFloor reports whether c is the floor of a halo exchange: what a step costs with no communication. Each rank copies its
// faces once, to its own ghost cells. If ranks outnumber CPUs, it also yields its CPU after every second step: a rank of a
// real exchange can complete no more steps than that until its neighbors run again.
func (c Case) IsFloor() bool { return strings.HasSuffix(c.Benchmark, "halo-floor") }

// A halo is one rank's cube of a periodic 3-D grid, with one ghost layer.
type halo struct {
	// side is the interior's, so that a face has about the bytes of the case.
	side   int
	cells  []int64
	shifts []haloShift
}

// A haloShift is one of the six directions of the exchange.
type haloShift struct {
	from, to       *weft.Peer
	dim, direction int
	// A face is side rows of side cells. These are the index of its first cell, and the distances between rows and between cells.
	ghost, edge, pitch, stride int
}

func getHaloSide(c Case) int { return int(math.Round(math.Sqrt(float64(c.Bytes / wordBytes)))) }

func countHaloCells(c Case) int {
	return (getHaloSide(c) + 2) * (getHaloSide(c) + 2) * (getHaloSide(c) + 2)
}

func (r *runner) newHalo(c Case, cells []int64) (*halo, error) {
	grid, err := cartesian.New(r.ctx, r.world, []int{0, 0, 0}, []bool{true, true, true})
	if err != nil {
		return nil, err
	}
	h := &halo{side: getHaloSide(c), cells: cells}
	row, plane := h.side+2, (h.side+2)*(h.side+2)
	for dim, strides := range [][3]int{{plane, row, 1}, {row, plane, 1}, {1, plane, row}} {
		for _, direction := range []int{1, -1} {
			s := haloShift{dim: dim, direction: direction, pitch: strides[1], stride: strides[2]}
			s.from, s.to = grid.Shift(dim, direction)
			if c.IsFloor() {
				s.from, s.to = r.world.Peer(r.world.Rank()), r.world.Peer(r.world.Rank())
			}
			ghostLayer, edgeLayer := 0, h.side
			if direction < 0 {
				ghostLayer, edgeLayer = h.side+1, 1
			}
			s.ghost, s.edge = ghostLayer*strides[0]+s.pitch+s.stride, edgeLayer*strides[0]+s.pitch+s.stride
			h.shifts = append(h.shifts, s)
		}
	}
	return h, nil
}

// check runs one exchange, and verifies every ghost cell.
func (h *halo) check(rank int, exchange func() error) error {
	forEachCell := func(visit func(s haloShift, offset int)) {
		for _, s := range h.shifts {
			for i := range h.side * h.side {
				visit(s, i/h.side*s.pitch+i%h.side*s.stride)
			}
		}
	}
	forEachCell(func(s haloShift, offset int) { h.cells[s.edge+offset] = int64(rank*len(h.cells) + s.edge + offset) })
	err := exchange()
	forEachCell(func(s haloShift, offset int) {
		expected := int64(s.from.Rank()*len(h.cells) + s.edge + offset)
		if actual := h.cells[s.ghost+offset]; err == nil && actual != expected {
			err = fmt.Errorf("ghost cell %d is %d, expected %d", s.ghost+offset, actual, expected)
		}
	})
	return err
}

// newHaloLoop rewrites and reads only the four faces that have contiguous rows. Every library packs the other two.
func (r *runner) newHaloLoop(h *halo, exchange func() error) (workload, error) {
	return newLoop(1, func() error {
		for _, s := range h.shifts[:4] {
			for i := range h.side {
				produce(h.cells[s.edge+i*s.pitch:][:h.side])
			}
		}
		err := exchange()
		for _, s := range h.shifts[:4] {
			for i := range h.side {
				r.sink = consume(h.cells[s.ghost+i*s.pitch:][:h.side])
			}
		}
		return err
	}), h.check(r.world.Rank(), exchange)
}

func prepareHalo(r *runner, c Case) (workload, error) {
	return r.newPersistentHaloLoop(c, make([]int64, countHaloCells(c)))
}

// prepareRegisteredHalo is prepareHalo with cells from [weft.Make].
func prepareRegisteredHalo(r *runner, c Case) (workload, error) {
	cells, err := weft.Make[int64](r.world.Endpoint(), countHaloCells(c))
	if err != nil {
		return workload{}, err
	}
	work, err := r.newPersistentHaloLoop(c, cells)
	return work.withCleanup(func() error { return weft.Free(r.world.Endpoint(), cells) }), err
}

func (r *runner) newPersistentHaloLoop(c Case, cells []int64) (workload, error) {
	h, err := r.newHalo(c, cells)
	if err != nil {
		return workload{}, err
	}
	var parts []weft.Part
	for _, s := range h.shifts {
		ghost, edge := weft.Faces([]int{h.side + 2, h.side + 2, h.side + 2}, 1, s.dim, s.direction)
		parts = append(parts, weft.RecvPart(s.from, cells, ghost), weft.SendPart(s.to, cells, edge))
	}
	exchange, err := weft.NewExchange(r.ctx, r.world, parts...)
	if err != nil {
		return workload{}, err
	}
	runStep := func() error {
		exchange.Start()
		return exchange.Wait(r.ctx)
	}
	if c.IsFloor() && r.world.Size() > max(topology.CountParentCPUs(), topology.CountUsableCPUs()) {
		runStep = addYields(runStep)
	}
	work, err := r.newHaloLoop(h, runStep)
	return work.withCleanup(exchange.Close), err
}

// addYields returns a step that also yields the CPU, on every second call.
func addYields(runStep func() error) func() error {
	stepCount := 0
	return func() error {
		stepCount++
		if stepCount%2 == 0 {
			backoff.YieldThread()
		}
		return runStep()
	}
}

// preparePackedHalo exchanges the faces as tagged messages, with manual packing.
func preparePackedHalo(r *runner, c Case) (workload, error) {
	h, err := r.newHalo(c, make([]int64, countHaloCells(c)))
	if err != nil {
		return workload{}, err
	}
	faceLen := h.side * h.side
	out, in := newBuffer(len(h.shifts)*faceLen), newBuffer(len(h.shifts)*faceLen)
	receives, sends := make([]weft.Request, len(h.shifts)), make([]weft.Request, len(h.shifts))
	return r.newHaloLoop(h, func() (err error) {
		for i, s := range h.shifts {
			receives[i] = weft.StartRecv(s.from, weft.Tag(i), in[i*faceLen:][:faceLen])
		}
		for i, s := range h.shifts {
			h.copyFace(out[i*faceLen:], h.side, 1, h.cells[s.edge:], s.pitch, s.stride)
			sends[i] = weft.StartSend(s.to, weft.Tag(i), out[i*faceLen:][:faceLen])
		}
		for i, s := range h.shifts {
			_, waitErr := receives[i].Wait(r.ctx)
			err = errors.Join(err, waitErr)
			h.copyFace(h.cells[s.ghost:], s.pitch, s.stride, in[i*faceLen:], h.side, 1)
		}
		return errors.Join(err, weft.WaitAll(r.ctx, sends...))
	})
}

func (h *halo) copyFace(dst []int64, dstPitch, dstStride int, src []int64, srcPitch, srcStride int) {
	for i := range h.side {
		to, from := dst[i*dstPitch:], src[i*srcPitch:]
		if dstStride == srcStride {
			copy(to, from[:h.side])
			continue
		}
		for j := range h.side {
			to[j*dstStride] = from[j*srcStride]
		}
	}
}
