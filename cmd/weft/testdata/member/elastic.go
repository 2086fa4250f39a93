package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/weft/weft"
)

// runElastic takes one argument for each generation: "grow:COUNT", or "kill", "exit", "lose" or "report" with the ranks that do so.
// The members of the last team print their rank, host and local rank. After an error from Replace or Grow, they print that, and shrink.
func runElastic(ctx context.Context, team *weft.Team) error {
	for actions := os.Args[2:]; team.Generation() < len(actions); {
		action, argument, _ := strings.Cut(actions[team.Generation()], ":")
		if slices.Contains(strings.Split(argument, ","), strconv.Itoa(team.Rank())) {
			runAction(ctx, team, action)
		}
		var next *weft.Team
		var err error
		if count, _ := strconv.Atoi(argument); action == "grow" {
			next, err = team.Grow(ctx, count)
		} else {
			next, err = team.Replace(ctx)
		}
		if errors.Is(err, weft.ErrNoNewcomer) {
			fmt.Println(err)
			next, err = team.Shrink(ctx)
		}
		if err != nil {
			return err
		}
		team = next
	}
	all := make([]int, team.Size())
	for rank := range all {
		all[rank] = rank
	}
	fmt.Printf("%d/%d %s:%s\n", team.Rank(), team.Size(), os.Getenv("HOST"), os.Getenv("WEFT_LOCAL_RANK"))
	return exchangeRanks(ctx, team, all)
}

func runAction(ctx context.Context, team *weft.Team, action string) {
	switch action {
	case "report":
		fmt.Println(team.Endpoint().StallReport(ctx))
	case "exit":
		os.Exit(3)
	case "lose":
		_ = syscall.Kill(os.Getppid(), syscall.SIGKILL)
		select {}
	case "kill":
		_ = syscall.Kill(os.Getpid(), syscall.SIGKILL)
		select {}
	}
}
