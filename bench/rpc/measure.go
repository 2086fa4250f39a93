package main

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/weft/weft/bench/internal/sockets"
)

// A warm-up has two rounds, since the first may consist of connecting and of page faults.
const warmUpRoundCount = 2

// A pair is the server and the client of one library in one case. After an error, it runs no more rounds.
type pair struct {
	library        string
	directory      string
	server, client *process
	rounds         []round
	err            error
}

// measureCase starts every library's processes, and interleaves their rounds,
// so that changes in the machine's speed affect all alike.
func measureCase(ctx context.Context, c benchmarkCase, opts options) row {
	var pairs []*pair
	for _, l := range libraries {
		if slices.Contains(opts.libraries, l.name) && l.supportsPattern(c.Pattern) {
			p := &pair{library: l.name}
			p.err = p.start(ctx, c, opts)
			pairs = append(pairs, p)
		}
	}
	for range opts.roundCount {
		for _, p := range pairs {
			p.runRound(c.scaleRoundTime(opts.roundTime))
		}
	}
	result := row{benchmarkCase: c}
	for _, p := range pairs {
		err := errors.Join(p.err, p.client.stop(), p.server.stop(), os.RemoveAll(p.directory))
		result.Entries = append(result.Entries, newEntry(p.library, p.rounds, err))
	}
	return result
}

func (p *pair) start(ctx context.Context, c benchmarkCase, opts options) (err error) {
	p.directory, err = os.MkdirTemp("", "weft-rpc-")
	if err != nil {
		return err
	}
	t := task{Library: p.library, Case: c}
	t.Config = sockets.Config{Transport: c.Transport, Directory: p.directory, Secret: []byte(rand.Text())}
	p.server, t.ServerAddress, err = startWorker(ctx, "server", t, opts.timeout)
	if err != nil {
		return err
	}
	p.client, _, err = startWorker(ctx, "client", t, opts.timeout)
	if err != nil {
		return err
	}
	for range warmUpRoundCount {
		if _, err := p.client.exchange(command{RoundTime: opts.roundTime / (2 * warmUpRoundCount)}); err != nil {
			return err
		}
	}
	if opts.profileDirectory == "" {
		return nil
	}
	return p.startProfiles(c, opts.profileDirectory)
}

func (p *pair) startProfiles(c benchmarkCase, directory string) error {
	if err := os.MkdirAll(directory, 0o777); err != nil {
		return err
	}
	for _, worker := range []*process{p.server, p.client} {
		name := fmt.Sprintf("%s-%s-%s-%d-%dB-%s.pprof", p.library, c.Transport, c.Pattern, c.Count, c.Size, worker.role)
		if _, err := worker.exchange(command{ProfilePath: filepath.Join(directory, name)}); err != nil {
			return err
		}
	}
	return nil
}

func (p *pair) runRound(duration time.Duration) {
	if p.err != nil {
		return
	}
	var result reply
	result, p.err = p.client.exchange(command{RoundTime: duration})
	p.rounds = append(p.rounds, result.Round)
}
