package rpc

import (
	"bufio"
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"flag"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"os/exec"
	"os/signal"
	"runtime"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/weft/weft"
)

var soakFaultCount = flag.Int("faults", 3, "the number of times that TestSoak kills, restarts or stops a server")

const (
	soakAddressVariable = "RPC_SOAK_ADDRESS"
	soakClientCount     = 64
)

var (
	// The first word of each request identifies it. A server fails if it gets one twice.
	soakEcho     = NewMethod[*Buffer, *Buffer]("soak.Echo")
	soakBulk     = NewMethod[uint64, uint64]("soak.Bulk")
	soakGetUsage = NewMethod[struct{}, usage]("soak.GetUsage")
)

// usage is the resources of a process.
type usage struct{ HeapKiB, GoroutineCount, DescriptorCount int }

func measureUsage() usage {
	// The second cycle empties the pools.
	runtime.GC()
	runtime.GC()
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	descriptors, _ := os.ReadDir("/dev/fd")
	return usage{int(stats.HeapAlloc >> 10), runtime.NumGoroutine(), len(descriptors)}
}

func (u usage) isWithin(baseline usage) bool {
	return u.GoroutineCount <= baseline.GoroutineCount && u.DescriptorCount <= baseline.DescriptorCount &&
		u.HeapKiB <= baseline.HeapKiB+4<<10
}

func runSoakServer(address string) {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	endpoint, err := weft.Open(testSecret)
	if err != nil {
		panic(err)
	}
	var mu sync.Mutex
	lastIDs := map[uint64]uint64{}
	server := NewServer(WithMaxCalls(32, 8))
	server.Register(soakEcho, func(_ context.Context, request *Buffer) (*Buffer, error) {
		id := binary.LittleEndian.Uint64(request.Bytes)
		mu.Lock()
		isRepeated := lastIDs[id>>32] == id
		lastIDs[id>>32] = id
		mu.Unlock()
		if isRepeated {
			return nil, Errorf(AlreadyExists, "call %#x was repeated", id)
		}
		time.Sleep(time.Duration(id%4/3) * time.Millisecond)
		return request, nil
	})
	server.Register(soakBulk, func(ctx context.Context, id uint64) (uint64, error) {
		buffer := GetCall(ctx).Bulk[byte](0)
		if err := buffer.Put(ctx, 0, newSoakMessage(id, buffer.Len())); err != nil {
			return 0, Errorf(Unavailable, "%v", err)
		}
		return id, nil
	})
	server.Register(soakGetUsage, func(context.Context, struct{}) (usage, error) { return measureUsage(), nil })
	server.RegisterStream(echoStream, echoUntilEOF)
	listener, err := endpoint.Listen(address)
	if err != nil {
		panic(err)
	}
	fmt.Println(listener.Addr())
	go func() {
		// Standard input ends if the test's process does.
		_, _ = io.Copy(io.Discard, os.Stdin)
		stop()
	}()
	context.AfterFunc(ctx, func() { _ = server.Shutdown(context.Background()) })
	if err := errors.Join(server.Serve(listener), endpoint.Close(context.Background())); err != nil {
		panic(err)
	}
}

func newSoakMessage(id uint64, size int) []byte {
	return bytes.Repeat(binary.LittleEndian.AppendUint64(nil, id), size/8)
}

type soakServer struct {
	address string
	process *exec.Cmd
}

func (s *soakServer) start(f *fixture) {
	s.process = exec.CommandContext(f.Context(), os.Args[0])
	s.process.Env, s.process.Stderr = append(os.Environ(), soakAddressVariable+"="+s.address), os.Stderr
	f.requireNoError(dropValue(s.process.StdinPipe()))
	output, err := s.process.StdoutPipe()
	f.requireNoError(errors.Join(err, s.process.Start()))
	lines := bufio.NewScanner(output)
	f.require(lines.Scan(), "the server did not start")
	s.address = lines.Text()
}

func (s *soakServer) injectFault(f *fixture, kind int) {
	switch kind {
	case 0:
		f.requireNoError(s.process.Process.Kill())
		_ = s.process.Wait()
		s.start(f)
	case 1:
		f.requireNoError(errors.Join(s.process.Process.Signal(syscall.SIGTERM), s.process.Wait()))
		s.start(f)
	default:
		f.requireNoError(s.process.Process.Signal(syscall.SIGSTOP))
		time.Sleep(50 * time.Millisecond)
		f.requireNoError(s.process.Process.Signal(syscall.SIGCONT))
	}
}

// makeSoakCall makes a call of a random kind and size. It returns what it received, and what it expected.
func makeSoakCall(ctx context.Context, client *Client, id uint64, random *rand.Rand) (received, expected []byte, err error) {
	expected = newSoakMessage(id, 8<<random.IntN(16))
	options := CallOptions{WaitForReady: random.IntN(8) != 0}
	switch random.IntN(4) {
	case 0:
		received = make([]byte, len(expected))
		options.Bulk = []Bulk{BulkOf(received, weft.Writable)}
		_, err = client.CallWith(ctx, soakBulk, id, options)
		return received, expected, err
	case 1:
		stream, err := client.OpenStream(ctx, echoStream, options)
		if err != nil {
			return nil, nil, err
		}
		defer stream.Close()
		if err := stream.Send(expected); err != nil && !errors.Is(err, io.EOF) {
			return nil, nil, err
		}
		received, err = stream.Recv()
		return received, expected, err
	}
	response, err := client.CallWith(ctx, soakEcho, &Buffer{Bytes: expected}, options)
	if err != nil {
		return nil, nil, err
	}
	defer response.Release()
	return bytes.Clone(response.Bytes), expected, nil
}

type soakCounts struct{ succeeded, expired, unavailable atomic.Int64 }

func runSoakClient(ctx context.Context, client *Client, index int, lastID *uint64, counts *soakCounts) error {
	random := rand.New(rand.NewPCG(uint64(index), *lastID))
	for ctx.Err() == nil {
		*lastID++
		// Calls with the long timeout detect a hang, and succeed however slow the machine is.
		timeout := time.Duration(random.Int64N(int64(100 * time.Microsecond << random.IntN(11))))
		if random.IntN(3) == 0 {
			timeout = hangTimeout
		}
		callContext, cancel := context.WithTimeout(context.Background(), timeout)
		received, expected, err := makeSoakCall(callContext, client, uint64(index)<<32|*lastID, random)
		cancel()
		switch code := GetCode(err); {
		case code == OK && !bytes.Equal(received, expected):
			return fmt.Errorf("client %d got %d bytes that begin %.8x, expected %d that begin %.8x", index, len(received),
				received, len(expected), expected)
		case code == OK:
			counts.succeeded.Add(1)
		case code == DeadlineExceeded && timeout != hangTimeout:
			counts.expired.Add(1)
		case code == Unavailable:
			counts.unavailable.Add(1)
		default:
			return err
		}
	}
	return nil
}

// TestSoak has 64 clients with random deadlines call two server processes, which are killed, restarted
// and stopped. A third is only ever stopped. Neither it nor this process may have grown afterwards.
func TestSoak(t *testing.T) {
	f := &fixture{TB: t, ctx: t.Context()}
	servers := make([]soakServer, 3)
	for i := range servers {
		servers[i].address = getLoopbackAddress()
		servers[i].start(f)
		t.Cleanup(func() { _ = servers[i].process.Wait() })
	}
	var endpoints []*weft.Endpoint
	for _, transport := range []string{"auto", "tcp"} {
		f.options = []weft.Option{testSecret, weft.WithTransport(transport)}
		endpoints = append(endpoints, f.openEndpoint())
	}
	var counts soakCounts
	lastIDs := make([]uint64, soakClientCount)
	runPhase := func(faultCount int) {
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		var clients []*Client
		for i := range soakClientCount {
			client, err := Dial(t.Context(), endpoints[i%2], servers[i%3].address)
			f.requireNoError(err)
			clients = append(clients, client)
		}
		callers, ctx := errgroup.WithContext(ctx)
		for i, client := range clients {
			callers.Go(func() error {
				return errors.Join(runSoakClient(ctx, client, i, &lastIDs[i], &counts), client.Close(t.Context()))
			})
		}
		for fault := 0; fault <= faultCount && ctx.Err() == nil; fault++ {
			for target := counts.succeeded.Load() + 100; counts.succeeded.Load() < target && ctx.Err() == nil; {
				time.Sleep(time.Millisecond)
			}
			if kind := fault % 3; fault < faultCount {
				servers[fault/3%(2+kind/2)].injectFault(f, kind)
			}
		}
		cancel()
		f.requireNoError(callers.Wait())
	}
	measure := func() [2]usage {
		// A server's idle workers exit with its last connection.
		time.Sleep(20 * time.Millisecond)
		monitor, err := Dial(t.Context(), endpoints[1], servers[2].address)
		f.requireNoError(err)
		serverUsage, err := monitor.Call(t.Context(), soakGetUsage, struct{}{})
		f.requireNoError(errors.Join(err, monitor.Close(t.Context())))
		return [2]usage{measureUsage(), serverUsage}
	}
	runPhase(0)
	before := measure()
	runPhase(*soakFaultCount)
	after := measure()
	for start := time.Now(); !after[0].isWithin(before[0]) || !after[1].isWithin(before[1]); after = measure() {
		f.require(time.Since(start) < hangTimeout, "the clients and the server had %+v, and now have %+v", before, after)
	}
	t.Logf("%d calls succeeded, %d expired and %d were unavailable; the clients and the server had %+v, and now have %+v",
		counts.succeeded.Load(), counts.expired.Load(), counts.unavailable.Load(), before, after)
}
