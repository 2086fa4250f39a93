package bench

import (
	"errors"

	"github.com/weft/weft"
)

// These benchmarks create an object, use it once and release it.

func (r *runner) useAndClose(team *weft.Team, err error) error {
	if err != nil {
		return err
	}
	return errors.Join(team.Barrier(r.ctx), team.Close(r.ctx))
}

func prepareNewTeam(r *runner, _ Case) (workload, error) {
	return newLoop(1, func() error { return r.useAndClose(r.world.Duplicate(r.ctx)) }), nil
}

func prepareNewGroup(r *runner, _ Case) (workload, error) {
	return newLoop(1, func() error { return r.useAndClose(r.world.Range(0, r.world.Size(), 1).Join(r.ctx)) }), nil
}

func prepareNewEndpoint(r *runner, _ Case) (workload, error) {
	return newLoop(1, func() error {
		team, err := r.world.NewEndpoint(r.ctx)
		if err != nil {
			return err
		}
		return errors.Join(team.Barrier(r.ctx), team.Endpoint().Close(r.ctx))
	}), nil
}

// prepareNewArray also writes the next rank's part of the array.
func prepareNewArray(r *runner, c Case) (workload, error) {
	out, _ := r.buffers(c.Bytes)
	return newLoop(1, func() error {
		array, err := weft.NewArray[int64](r.ctx, r.world, len(out))
		if err != nil {
			return err
		}
		return errors.Join(array.At((r.world.Rank()+1)%r.world.Size()).Put(r.ctx, 0, out), array.Close(r.ctx))
	}), nil
}

func prepareMakeAndFree(r *runner, c Case) (workload, error) {
	return r.newPairLoop(1, func() error {
		buffer, err := weft.Make[int64](r.world.Endpoint(), c.Bytes/wordBytes)
		produce(buffer)
		return errors.Join(err, weft.Free(r.world.Endpoint(), buffer))
	}, nil), nil
}

func prepareBindAndClose(r *runner, c Case) (workload, error) {
	out, _ := r.buffers(c.Bytes)
	return r.newPairLoop(1, func() error {
		segment, err := weft.SegmentOf(out)
		if err != nil {
			return err
		}
		return errors.Join(dropValue(r.world.Endpoint().Bind(segment, weft.ReadWrite)), segment.Close())
	}, nil), nil
}

func prepareStats(r *runner, _ Case) (workload, error) {
	return r.newPairLoop(1, func() error {
		r.sink = int64(r.world.Endpoint().Stats().Held)
		return nil
	}, nil), nil
}
