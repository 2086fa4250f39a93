// Command rank is a rank for the launcher's tests. Its first argument says how it behaves.
package main

import (
	"bytes"
	"context"
	"fmt"
	"log"
	"net"
	"os"
	"os/exec"
	"os/signal"
	"runtime"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/weft/weft/internal/bootstrap"
	"github.com/weft/weft/internal/topology"
)

// maxLifetime ends a rank that a faulty launcher leaves behind.
const maxLifetime = 4 * time.Minute

var (
	ctx        = context.Background()
	rank, _    = strconv.Atoi(os.Getenv("PMI_RANK"))
	size, _    = strconv.Atoi(os.Getenv("PMI_SIZE"))
	isLastRank = rank == size-1
)

var behaviors = map[string]func(){
	"exchange":         exchangeAddresses,
	"fail":             fail,
	"cascade":          failInCascade,
	"report-live-rank": reportLiveRank,
	"fragments":        writeFragments,
	"placement":        printPlacement,
	"signals":          reportSignals,
	"spawn":            spawn,
	"daemonize":        startDaemon,
	"spin":             spin,
	"barrier":          waitInBarrier,
	"spans-hosts":      printSpansHosts,
	"max-rss":          printMaxRSS,
	"survive":          surviveRankZero,
}

func main() {
	log.SetFlags(0)
	time.AfterFunc(maxLifetime, func() { log.Fatal("outlived its test") })
	behaviors[os.Args[1]]()
}

func requireNoError(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func requireValue[T any](value T, err error) T {
	requireNoError(err)
	return value
}

func join(address string) (bootstrap.Job, []byte) {
	job := requireValue(bootstrap.Discover(ctx, nil))
	return job, requireValue(job.Exchange(ctx, []byte(address)))
}

// exchangeAddresses checks every rank's address and prints the secret.
func exchangeAddresses() {
	address := func(rank int) string { return fmt.Sprintf("%*d", bootstrap.MaxAddressSize, rank) }
	job := requireValue(bootstrap.Discover(ctx, nil))
	secret := requireValue(job.Exchange(ctx, []byte(address(job.Rank()))))
	for peer := range job.Size() {
		if got := string(requireValue(job.LookupAddress(ctx, peer))); got != address(peer) {
			log.Fatalf("rank %d has the address %q", peer, got)
		}
	}
	fmt.Printf("%d/%d %x\n", job.Rank(), job.Size(), secret)
	requireNoError(job.Close())
}

// fail makes the last rank fail in the way that os.Args[2] names, while the others wait for it.
func fail() {
	if !isLastRank {
		join("")
		time.Sleep(maxLifetime)
	}
	switch os.Args[2] {
	case "exit":
		os.Exit(3)
	case "panic":
		panic("injected failure")
	case "kill":
		requireNoError(syscall.Kill(os.Getpid(), syscall.SIGKILL))
	case "no-finalize":
		join("")
	case "no-exchange":
		requireNoError(requireValue(bootstrap.Discover(ctx, nil)).Close())
	case "return":
	}
}

// failInCascade makes each rank fail when the next one disconnects. The last closes its
// connection before it exits with status 3, so the exits come in any order.
func failInCascade() {
	listener := requireValue(net.Listen("tcp", "127.0.0.1:0"))
	job, _ := join(listener.Addr().String())
	var previous net.Conn
	if rank > 0 {
		previous = requireValue(net.Dial("tcp", string(requireValue(job.LookupAddress(ctx, rank-1)))))
	}
	status := 3
	if !isLastRank {
		_, _ = requireValue(listener.Accept()).Read(make([]byte, 1))
		job.ReportFailedRank(rank + 1)
		status = 1
	}
	if previous != nil {
		requireNoError(previous.Close())
	}
	os.Exit(status)
}

// reportLiveRank makes rank 0 report as failed a rank that never exits.
func reportLiveRank() {
	job, _ := join("")
	if rank == 0 {
		job.ReportFailedRank(1)
		os.Exit(5)
	}
	time.Sleep(maxLifetime)
}

// writeFragments writes lines a few bytes at a time, to both streams. The last rank
// then writes a megabyte without a newline, half before a barrier and half after.
func writeFragments() {
	for line := range requireValue(strconv.Atoi(os.Args[2])) {
		for _, fragment := range strings.SplitAfter(fmt.Sprintf("rank %d line %d end\n", rank, line), " ") {
			fmt.Print(fragment)
			fmt.Fprint(os.Stderr, fragment)
		}
	}
	writeHalf := func() {
		if isLastRank {
			requireValue(os.Stdout.Write(bytes.Repeat([]byte("x"), 1<<19)))
		}
	}
	writeHalf()
	job, _ := join("")
	writeHalf()
	requireNoError(job.Close())
}

func printPlacement() {
	job, _ := join("")
	fmt.Println(rank, requireValue(topology.GetAffinity()), runtime.GOMAXPROCS(0), job.Oversubscribed())
	requireNoError(job.Close())
}

// reportSignals prints the signals it gets, and ends only after SIGINT.
func reportSignals() {
	signals := make(chan os.Signal, 4)
	signal.Notify(signals, syscall.SIGUSR1, syscall.SIGUSR2, syscall.SIGALRM, syscall.SIGINT, syscall.SIGTERM, syscall.SIGCONT)
	fmt.Println("ready")
	for sig := range signals {
		fmt.Println(int(sig.(syscall.Signal)))
		if sig == syscall.SIGINT {
			return
		}
	}
}

// spawn joins, and then lets a child process try to.
func spawn() {
	job, _ := join("")
	output, err := exec.Command(os.Args[0], "exchange").CombinedOutput()
	fmt.Printf("child: %v: %s", err, output)
	requireNoError(job.Close())
}

// startDaemon leaves behind an orphan in a session of its own.
func startDaemon() {
	orphan := exec.Command("sleep", "120")
	orphan.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	requireNoError(orphan.Start())
}

func spin() {
	fmt.Println("ready")
	for {
		runtime.Gosched()
	}
}

// waitInBarrier waits for the last rank, which never joins.
func waitInBarrier() {
	fmt.Println("ready")
	if !isLastRank {
		join("")
	}
	time.Sleep(maxLifetime)
}

// surviveRankZero makes rank 0 exit in the way that os.Args[2] names, after which the others fetch every address.
func surviveRankZero() {
	job, _ := join(strconv.Itoa(os.Getpid()))
	if rank == 0 {
		if os.Args[2] == "exit" {
			os.Exit(3)
		}
		requireNoError(syscall.Kill(os.Getpid(), syscall.SIGKILL))
	}
	for pid := requireValue(strconv.Atoi(string(requireValue(job.LookupAddress(ctx, 0))))); syscall.Kill(pid, 0) == nil; {
		time.Sleep(time.Millisecond)
	}
	time.Sleep(100 * time.Millisecond) // time for a launcher to end the job
	for peer := range size {
		requireValue(job.LookupAddress(ctx, peer))
	}
	fmt.Println("survived")
	requireNoError(job.Close())
}

func printSpansHosts() {
	job, _ := join("")
	fmt.Println(job.MaySpanHosts())
	requireNoError(job.Close())
}

// printMaxRSS lets a command be the rank, and then writes its peak resident size in KiB to standard error.
func printMaxRSS() {
	cmd := exec.Command(os.Args[2], os.Args[3:]...)
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	requireNoError(cmd.Run())
	log.Print(cmd.ProcessState.SysUsage().(*syscall.Rusage).Maxrss)
}
