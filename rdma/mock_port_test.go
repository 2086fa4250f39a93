//go:build softroce

package rdma

import (
	"fmt"
	"io/fs"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/fstest"

	"golang.org/x/sys/unix"

	"github.com/weft/weft"
	"github.com/weft/weft/internal/config"
	"github.com/weft/weft/internal/memory"
	"github.com/weft/weft/internal/nic"
	"github.com/weft/weft/internal/topology/topologytest"
	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/internal/wire"
	"github.com/weft/weft/wefttest"
)

// recordingProvider reports the port of each connection's first link, which carries its short messages.
type recordingProvider struct {
	*provider
	record func(portName string)
}

func (p recordingProvider) Open(s transport.Session, options transport.OpenOptions) (transport.Link, error) {
	link, err := p.provider.Open(s, options)
	if err == nil && len(options.NICs) == 0 {
		p.record(p.NICs()[link.Capabilities().NIC].Name)
	}
	return link, err
}

func TestMockEightRanksUseEightLocalNICs(t *testing.T) {
	const count, perNode = 8, 4
	f, server := newMockFabric(t, make([]int, count)...), topologytest.EPYC7763
	root := server.GenerateSysfs()
	for device := range count {
		// Neither the devices' names nor the ranks' indexes alone give the right answer.
		topologytest.AddPCIDevice(root, nic.RDMALink(fmt.Sprint("mock", device)), device%2, device/2, 0)
	}
	var mu sync.Mutex
	rankOfPort := map[string]int{}
	addProvider := func(c *config.Config) {
		c.AddProvider(func(policy nic.Policy) transport.Provider {
			rank := policy.LocalRank
			policy.Root, policy.CPUs = root, []int{rank/perNode*server.CoresPerSocket + rank}
			return recordingProvider{&provider{library: f.library, policy: policy}, func(portName string) {
				mu.Lock()
				defer mu.Unlock()
				if other, isUsed := rankOfPort[portName]; isUsed && other != rank {
					t.Errorf("ranks %d and %d both prefer %s", rank, other, portName)
				}
				rankOfPort[portName] = rank
			}}
		})
	}
	body := func(s testRank) { requireNoError(s.Barrier(s.ctx)) }
	wefttest.Run(t, count, combineBodies(slices.Repeat([]func(testRank){body}, count)), addProvider, weft.WithTransport(transportName))
	for device := range count {
		rank, isUsed := rankOfPort[fmt.Sprintf("mock%d:1", device)]
		if packets := f.count(device, sentPackets); !isUsed || rank/perNode != device%2 || packets == 0 {
			t.Errorf("device %d on node %d has sent %d packets; the ports have the ranks %v", device, device%2, packets, rankOfPort)
		}
	}
}

func listPortNames(p *provider) (names []string) {
	for _, n := range p.NICs() {
		names = append(names, n.Name)
	}
	return names
}

func TestMockPortsAreOrderedAndFiltered(t *testing.T) {
	// These have 25, 40, 100 and 100 Gb/s. The last is InfiniBand, at 10.
	f := newMockFabric(t, roce|oneLane, roce|slowLanes, roce|noSRQ, roce, slowLanes|oneLane)
	f.setPort(3, portSilent)
	for filter, expected := range map[string]string{
		"*":            "mock4:1 mock2:1 mock1:1 mock0:1",
		"mock[03]":     "mock0:1",
		"192.0.2.2/31": "mock2:1 mock1:1",
	} {
		var p *provider
		opened := f.measure(openContexts, func() { p = f.startProvider(nic.Policy{Filter: nic.Filter{Entries: []string{filter}}}) })
		if actual := listPortNames(p); strings.Join(actual, " ") != expected || opened != len(actual) {
			t.Errorf("%s selects %v and keeps %d devices open, expected %s", filter, actual, opened, expected)
		}
	}
	err := (&provider{library: f.library, policy: nic.Policy{Filter: nic.Filter{Entries: []string{"mock3"}}}}).Start()
	if err == nil || !strings.Contains(err.Error(), "device mock3:1: the port is not active") {
		t.Errorf("with no usable port, Start returned %v", err)
	}
}

func TestMockQoSReachesEveryQueuePair(t *testing.T) {
	body := exchangeOver(transportName)
	f := newMockFabric(t, roce)
	f.expectPath(106, 3, 0)
	f.run([]weft.Option{weft.WithTrafficClass(106), weft.WithServiceLevel(3)}, body, body)

	// The table has limited membership of partition 5 at index 2, and full membership at 3.
	f = newMockFabric(t, 0)
	f.expectPath(0, 0, 3)
	f.run([]weft.Option{weft.WithPartitionKey(5)}, body, body)
	_, err := weft.Join(t.Context(), f.addProvider, weft.WithTransport(transportName), weft.WithPartitionKey(0x8007))
	if err == nil || !strings.Contains(err.Error(), "not a member of partition 0x8007") {
		t.Errorf("got %v", err)
	}
}

func TestMockMemoryHasAKeyForEachWorkingNIC(t *testing.T) {
	f := newMockFabric(t, 0, cannotRegister, noSRQ)
	b := memory.NewBinding(memory.Wrap(make([]byte, 1<<20)), memory.Readable, nil)
	requireNoError(b.Register(f.startProvider(nic.Policy{})))
	if regions := b.Regions(); len(regions) != 2 || regions[0].NIC != 0 || regions[1].NIC != 2 {
		t.Errorf("the regions are %v, expected those of NICs 0 and 2", regions)
	}
	requireNoError(b.Registration.Close())
}

// omniPathRoot has the sysfs of a host on which mock0 is an Omni-Path NIC.
var omniPathRoot = fstest.MapFS{
	"sys/class/infiniband/mock0/device/driver": {Mode: fs.ModeSymlink, Data: []byte("../../bus/pci/drivers/hfi1")},
}

func TestMockOmniPathGetsVirtualLocalAddresses(t *testing.T) {
	const size = 200_000 // that of exchangeOver
	f, body := newMockFabric(t, virtualLocalKeys), exchangeOver(transportName)
	putFromArray := func(s testRank) {
		body(s)
		array := requireValue(weft.NewArray[byte](s.ctx, s.Team, 2*size))
		requireNoError(array.At(1-s.Rank()).Put(s.ctx, size, array.Local()[:size]))
	}
	f.run([]weft.Option{func(c *config.Config) { c.NICs.Root = omniPathRoot }}, putFromArray, putFromArray)
	if actual := f.sum(userBytesLocal); actual != 2*size {
		t.Errorf("the NIC has read %d bytes in place, expected %d", actual, 2*size)
	}
}

func TestMockStartRaisesTheSoftMemlockLimit(t *testing.T) {
	var limit unix.Rlimit
	requireNoError(unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit), unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Max: limit.Max}))
	newMockFabric(t, 0).startProvider(nic.Policy{})
	requireNoError(unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit))
	if limit.Cur != limit.Max {
		t.Errorf("the soft limit is %d, expected %d", limit.Cur, limit.Max)
	}
}

func TestMockIncastFindsReceiveSlots(t *testing.T) {
	const peerCount, burstLength = 40, 16
	for _, flags := range []int{0, noSRQ} {
		f := newMockFabric(t, flags)
		senders, receiver := f.startProvider(nic.Policy{}), f.startProvider(nic.Policy{})
		for range peerCount {
			ends := requireValue(openLinks(senders, receiver, transport.OpenOptions{}))
			t.Cleanup(func() { requireNoError(ends[0].Close(), ends[1].Close()) })
			for range burstLength {
				ends[0].Send(wire.Header{Meta: uint64(wire.Short)}, nil)
				ends[0].Flush()
			}
		}
		if packets, naks := f.sum(sentPackets), f.sum(rnrNAKs); packets != peerCount*burstLength || naks != 0 {
			t.Errorf("a receiver that does not poll took %d packets with %d RNR NAKs, expected %d", packets, naks, peerCount*burstLength)
		}
	}
}
