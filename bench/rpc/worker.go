package main

import (
	"context"
	"encoding/gob"
	"errors"
	"io"
	"os"
	"runtime/pprof"
	"time"

	"github.com/weft/weft/bench/internal/sockets"
	"github.com/weft/weft/internal/bench"
)

// A worker is a server or client process. It reads a task and then commands from its standard input, and
// writes a reply to each. It exits when its input closes, so that it never outlives the coordinator.

// workerVariable, if set, makes the program a worker.
const workerVariable = "WEFT_RPC_BENCH_WORKER"

type task struct {
	Library string
	Case    benchmarkCase
	Config  sockets.Config
	// ServerAddress is empty for the server itself.
	ServerAddress string
}

// A command starts a CPU profile if ProfilePath is set, and otherwise runs a round.
type command struct {
	ProfilePath string
	RoundTime   time.Duration
}

type reply struct {
	ServerAddress string
	Round         round
}

func runWorker(ctx context.Context) error {
	input, output := gob.NewDecoder(os.Stdin), gob.NewEncoder(os.Stdout)
	os.Stdout = os.Stderr // a library may log there
	var t task
	if err := input.Decode(&t); err != nil {
		return err
	}
	defer pprof.StopCPUProfile()
	load, address, err := startTask(ctx, t)
	result := reply{ServerAddress: address}
	for err == nil {
		if err := output.Encode(result); err != nil {
			return err
		}
		var c command
		err = input.Decode(&c)
		switch {
		case errors.Is(err, io.EOF):
			return nil
		case err != nil:
		case c.ProfilePath != "":
			err = startProfile(c.ProfilePath)
		default:
			result.Round, err = load(c.RoundTime)
		}
	}
	return err
}

// startTask returns a client's load, or a server's address.
func startTask(ctx context.Context, t task) (load loadFunc, address string, err error) {
	l, err := findLibrary(t.Library)
	switch {
	case err != nil:
	case t.ServerAddress == "":
		address, err = l.serve(t.Config, bench.ServeEcho)
	default:
		load, err = newLoad(ctx, l, t.Case, t.Config, t.ServerAddress)
	}
	return load, address, err
}

// startProfile leaves the file open until the process exits.
func startProfile(path string) error {
	file, err := os.Create(path)
	if err != nil {
		return err
	}
	return pprof.StartCPUProfile(file)
}
