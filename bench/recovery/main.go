// Recovery measures the time from the kill of a rank until its replacement has finished a step with the others.
//
//	weft run -n 4 --max-restarts 100 ./bench/recovery [-step allreduce|ring] 2>/dev/null
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"slices"
	"syscall"
	"time"

	"github.com/weft/weft"
)

var steps = map[string]func(context.Context, *weft.Team) error{
	"allreduce": func(ctx context.Context, team *weft.Team) error {
		return weft.Allreduce(ctx, team, []int{0}, []int{1}, weft.Sum)
	},
	// Most survivors wait for a live neighbor, and so have to be interrupted.
	"ring": func(ctx context.Context, team *weft.Team) error {
		next, previous := team.Peer((team.Rank()+1)%team.Size()), team.Peer((team.Rank()+team.Size()-1)%team.Size())
		_, err := weft.SendRecv(ctx, next, 0, []int{1}, previous, 0, []int{0})
		return err
	},
}

func main() {
	killCount := flag.Int("kills", 100, "how many ranks to kill, one at a time")
	stepName := flag.String("step", "allreduce", "what the ranks repeat: allreduce or ring")
	flag.Parse()
	weft.Main(func(ctx context.Context, world *weft.Team) error {
		if steps[*stepName] == nil || *killCount < 1 || world.Size() < 2 {
			return errors.New("expected 2 ranks or more, -kills of 1 or more, and -step allreduce or ring")
		}
		return run(ctx, world, steps[*stepName], *killCount)
	})
}

// run kills every rank in turn but the last, which keeps the times.
func run(ctx context.Context, team *weft.Team, step func(context.Context, *weft.Team) error, killCount int) error {
	var times []time.Duration
	var killedAt time.Time
	last := team.Size() - 1
	for {
		if err := errors.Join(step(ctx, team), team.Barrier(ctx)); err != nil {
			return err
		}
		if !killedAt.IsZero() {
			times = append(times, time.Since(killedAt))
		}
		if team.Generation() == killCount {
			break
		}
		pids := make([]int, team.Size())
		if err := weft.Gather(ctx, team, pids, []int{os.Getpid()}, last); err != nil {
			return err
		}
		var err error
		for i := 0; err == nil; i++ {
			if team.Rank() == last && i == 100 {
				killedAt = time.Now()
				_ = syscall.Kill(pids[team.Generation()%last], syscall.SIGKILL)
			}
			err = step(ctx, team)
		}
		next, err := team.Replace(ctx)
		if err != nil {
			return err
		}
		_ = team.Close(ctx) // it fails, but frees the team
		team = next
	}
	if team.Rank() == last {
		slices.Sort(times)
		fmt.Printf("%d kills: median %v, longest %v\n", len(times), times[len(times)/2], times[len(times)-1])
	}
	return nil
}
