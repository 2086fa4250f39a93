package main

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"sync"
	"syscall"
	"time"
)

const (
	maxRanks     = 8
	faultsPerJob = 20
	// hangTimeout is far longer than a job needs to recover from any burst of faults.
	hangTimeout = 40 * time.Second
)

// A job injects faults into its ranks, and tracks them by the lines that they print.
type job struct {
	seed      uint64
	transport string
	random    *rand.Rand
	// If replaces is set, faultLimit counts only kills, and the last rank is never killed, so that its leaks add up.
	replaces   bool
	faultLimit int
	counters

	// mu guards what the ranks have reported.
	mu    sync.Mutex
	ranks []*process // the latest process at each index
	byPID map[int]*process
	ended bool
	// paused counts the ranks that have yet to be continued.
	paused sync.WaitGroup
}

type process struct {
	*os.Process
	parent         *os.Process
	killed, closed bool
	// Its latest round was in a team of teamSize, with that generation.
	rounds, teamSize, generation int
}

func newJob(seed uint64, transport string, replaces bool) *job {
	random := rand.New(rand.NewPCG(seed, 0))
	return &job{
		seed: seed, transport: transport, random: random, replaces: replaces,
		ranks: make([]*process, 2+random.IntN(maxRanks-1)), byPID: map[int]*process{},
	}
}

func (j *job) run(launcher string) error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	cmd := exec.Command(launcher, "run", "--keep-going", "--tag-output", "-n", strconv.Itoa(len(j.ranks)), "--transport", j.transport,
		"--max-restarts", strconv.Itoa(2*j.faultLimit+maxRanks), self, "-rank", "-seed", strconv.FormatUint(j.seed, 10), fmt.Sprint("-replace=", j.replaces))
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	stdout, err := cmd.StdoutPipe()
	if err != nil {
		return err
	}
	if err := cmd.Start(); err != nil {
		return err
	}
	var reader sync.WaitGroup
	reader.Go(func() { j.readEvents(bufio.NewScanner(stdout)) })

	err = j.injectFaults()
	if err != nil {
		_ = cmd.Process.Signal(syscall.SIGQUIT) // the ranks print their stacks
	}
	j.paused.Wait()
	reader.Wait()
	if err = errors.Join(err, cmd.Wait(), j.checkProcessesExited()); err != nil {
		return fmt.Errorf("%w\n%s", err, &stderr)
	}
	return nil
}

func (j *job) readEvents(lines *bufio.Scanner) {
	for more := true; more; {
		more = lines.Scan()
		var rank, pid, a, b int
		var event string
		_, _ = fmt.Sscanf(lines.Text(), "[%d] %s %d %d %d", &rank, &event, &pid, &a, &b) // a missing event causes a timeout
		j.mu.Lock()
		switch p := j.byPID[pid]; event {
		case "joined":
			// Where supported, these hold a pidfd, so a reused PID is never signaled.
			own, _ := os.FindProcess(pid)
			parent, _ := os.FindProcess(a)
			j.ranks[rank] = &process{Process: own, parent: parent}
			j.byPID[pid] = j.ranks[rank]
		case "round":
			p.rounds++
			p.teamSize, p.generation = a, b
			j.rounds = max(j.rounds, p.rounds)
		case "closed":
			p.closed = true
		}
		j.ended = !more
		j.mu.Unlock()
	}
}

// waitUntil waits until done, which may read what the ranks have reported, is true.
func (j *job) waitUntil(description string, done func() bool) error {
	for start := time.Now(); time.Since(start) < hangTimeout; time.Sleep(time.Millisecond) {
		j.mu.Lock()
		met, ended := done(), j.ended
		j.mu.Unlock()
		if met {
			return nil
		}
		if ended {
			return fmt.Errorf("the job ended before %s", description)
		}
	}
	return fmt.Errorf("timed out after %v, before %s", hangTimeout, description)
}

// injectFaults injects bursts of faults, so that some overlap the recovery from others. The last burst overlaps Close.
func (j *job) injectFaults() error {
	if err := j.waitUntil("all ranks had joined", func() bool { return !slices.Contains(j.ranks, nil) }); err != nil {
		return err
	}
	for {
		burst := min(1+j.random.IntN(3), j.faultLimit-j.countFaults())
		last := j.countFaults()+burst == j.faultLimit || len(j.getLiveRanks()) == 1
		if j.replaces {
			burst = 1 + j.random.IntN(3)
			last = j.kills >= j.faultLimit
		}
		if last && j.replaces {
			if err := j.checkDescriptorCounts(); err != nil {
				return err
			}
		}
		if last {
			for _, p := range j.getLiveRanks() {
				_ = p.Signal(finishSignal) // a failed rank is detected below
			}
		}
		for range burst {
			j.injectFault(last)
		}
		j.paused.Wait()
		if last {
			return errors.Join(j.waitUntil("it ended", func() bool { return j.ended }), j.checkAllClosed())
		}
		if err := j.awaitRecovery(); err != nil {
			return err
		}
	}
}

func (j *job) getLiveRanks() []*process {
	j.mu.Lock()
	defer j.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(j.ranks), func(p *process) bool { return p.killed })
}

// pickDuration returns a roughly log-uniform duration up to limit.
func (j *job) pickDuration(limit time.Duration) time.Duration {
	return time.Duration(j.random.Int64N(int64(limit) >> j.random.IntN(10)))
}

// injectFault ignores errors: a rank that has ended has either finished or failed, and both are detected.
func (j *job) injectFault(finishing bool) {
	if finishing {
		time.Sleep(j.pickDuration(20 * time.Millisecond))
	} else {
		time.Sleep(j.pickDuration(300 * time.Millisecond))
	}
	live := j.getLiveRanks()
	switch p, kind := live[j.random.IntN(len(live))], j.random.IntN(faultsPerJob); {
	case j.replaces && kind < faultsPerJob*4/5 && p != live[len(live)-1], !j.replaces && kind < len(j.ranks) && len(live) > 1:
		j.kills++
		p.killed = true
		_ = p.Kill()
	case kind%2 == 0:
		j.stops++
		_ = p.Signal(syscall.SIGSTOP)
		pause := j.pickDuration(400 * time.Millisecond)
		j.paused.Go(func() {
			time.Sleep(pause)
			_ = p.Signal(syscall.SIGCONT)
		})
	default:
		j.cancels++
		_ = p.Signal(cancelSignal)
	}
}

// awaitRecovery waits until exactly the live ranks complete rounds together.
func (j *job) awaitRecovery() (checkErr error) {
	if j.replaces {
		isKilled := func(p *process) bool { return p.killed }
		if err := j.waitUntil("every killed rank was replaced", func() bool { return !slices.ContainsFunc(j.ranks, isKilled) }); err != nil {
			return err
		}
	}
	live, before := j.getLiveRanks(), map[*process]int{}
	err := j.waitUntil("the survivors had recovered", func() bool {
		recovered := true
		for _, p := range live {
			if _, found := before[p]; !found {
				before[p] = p.rounds
			}
			switch {
			case p.rounds > 0 && p.teamSize < len(live):
				checkErr = fmt.Errorf("%d ranks should be alive, but a team has %d", len(live), p.teamSize)
			case p.generation > j.kills+j.cancels:
				checkErr = fmt.Errorf("operations have failed %d times, expected at most %d", p.generation, j.kills+j.cancels)
			}
			recovered = recovered && p.rounds > before[p]+1 && p.teamSize == len(live)
		}
		return recovered || checkErr != nil
	})
	return errors.Join(err, checkErr)
}

// checkDescriptorCounts checks that the launcher and the rank that is never killed keep nothing open for the others.
func (j *job) checkDescriptorCounts() error {
	live := j.getLiveRanks()
	survivor := live[len(live)-1]
	for _, pid := range []int{survivor.Pid, survivor.parent.Pid} {
		descriptors, _ := os.ReadDir(fmt.Sprintf("/proc/%d/fd", pid)) // only Linux lists them
		if limit := 32 + 8*len(live); len(descriptors) > limit {
			return fmt.Errorf("leak: process %d has %d descriptors, expected at most %d", pid, len(descriptors), limit)
		}
	}
	return nil
}

func (j *job) checkAllClosed() error {
	j.mu.Lock()
	defer j.mu.Unlock()
	for rank, p := range j.ranks {
		if !p.killed && !p.closed {
			return fmt.Errorf("rank %d did not finish", rank)
		}
	}
	return nil
}

func (j *job) checkProcessesExited() (err error) {
	for _, p := range j.byPID {
		for _, leftover := range []*os.Process{p.Process, p.parent} {
			if leftover.Signal(syscall.Signal(0)) == nil {
				err = fmt.Errorf("process %d is still running after the launcher exited", leftover.Pid)
			}
			_ = leftover.Release()
		}
	}
	return err
}
