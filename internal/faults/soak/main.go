// Soak runs jobs of real processes that check every byte of mixed traffic, while
// it kills, stops and continues their ranks and has them cancel their operations.
// It fails at the first hang, wrong byte, unexpected error, leak or leftover process.
//
//	go run ./internal/faults/soak -faults 1000
//	go run ./internal/faults/soak -replace -faults 200
//
// A job's seed fixes its ranks, traffic and faults, though not how they interleave.
package main

import (
	"flag"
	"fmt"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"
)

func main() {
	faults := flag.Int("faults", 1000, "how many faults to inject")
	seed := flag.Uint64("seed", 1, "the seed of the first job; each later job has the next")
	transports := flag.String("transports", "shm,tcp,tls", "the transports that jobs use, round-robin")
	launcher := flag.String("weft", "", "the weft command (default: build it)")
	replaces := flag.Bool("replace", false, "run one job for each transport, and kill and replace -faults ranks in each")
	asRank := flag.Bool("rank", false, "run as a rank of a job")
	flag.Parse()
	log.SetFlags(0)

	var err error
	if *asRank {
		err = runRank(*seed, *replaces)
	} else {
		err = runSoak(*launcher, strings.Split(*transports, ","), *seed, *faults, *replaces)
	}
	if err != nil {
		log.Fatal("soak: ", err)
	}
}

func runSoak(launcher string, transports []string, seed uint64, faults int, replaces bool) error {
	if launcher == "" {
		directory, err := os.MkdirTemp("", "weft-soak")
		if err != nil {
			return err
		}
		defer func() { _ = os.RemoveAll(directory) }()
		launcher = filepath.Join(directory, "weft")
		out, err := exec.Command("go", "build", "-o", launcher, "github.com/weft/weft/cmd/weft").CombinedOutput()
		if err != nil {
			return fmt.Errorf("go build: %w\n%s", err, out)
		}
	}
	var total counters
	start := time.Now()
	for end := seed + uint64(len(transports)); replaces && seed < end || !replaces && total.countFaults() < faults; seed++ {
		j := newJob(seed, transports[seed%uint64(len(transports))], replaces)
		j.faultLimit = min(faults-total.countFaults(), faultsPerJob)
		if replaces {
			j.faultLimit = faults
		}
		if err := j.run(launcher); err != nil {
			return fmt.Errorf("-seed %d -transports %s, on %d ranks after %v: %w", seed, j.transport, len(j.ranks), j.counters, err)
		}
		fmt.Printf("seed %d: %d ranks over %s: %v\n", seed, len(j.ranks), j.transport, j.counters)
		total = counters{total.kills + j.kills, total.stops + j.stops, total.cancels + j.cancels, total.rounds + j.rounds}
	}
	fmt.Printf("passed in %v: %v\n", time.Since(start).Round(time.Second), total)
	return nil
}

type counters struct{ kills, stops, cancels, rounds int }

func (t counters) countFaults() int { return t.kills + t.stops + t.cancels }

func (t counters) String() string {
	return fmt.Sprintf("%d kills, %d stops, %d cancellations, %d rounds", t.kills, t.stops, t.cancels, t.rounds)
}
