//go:build softroce

package rdma

import (
	"context"
	"net"
	"testing"
	"time"

	"github.com/ebitengine/purego"

	"github.com/weft/weft"
	"github.com/weft/weft/internal/config"
	"github.com/weft/weft/internal/nic"
	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/internal/transport/tcp"
	"github.com/weft/weft/internal/transport/transporttest"
	"github.com/weft/weft/wefttest"
)

// The tests whose names start with TestMock run on the real CPU. They need gcc and the headers of libibverbs, but no device.

// These are the enumerations of testdata/mock/mock.h.
const (
	noSRQ = 1 << iota
	virtualLocalKeys
	roce
	slowLanes
	oneLane
	cannotRegister
	stalls
	misreportsReads
)

const (
	portUp = iota
	portSilent
	portRefusing
)

const (
	sentPackets = iota
	userBytesLocal
	userBytesRemote
	rnrNAKs
	localErrors
	userRegions
	relaxedUserRegions
	openContexts
	blockedDestructions
	unorderedWrites
	lostReceives
)

// mockFabric is one instance of the mock libibverbs. Its devices are named mock0, mock1 and so on.
type mockFabric struct {
	t                *testing.T
	library          string
	deviceCount      int
	setPort          func(device, state int)
	blockDestruction func(isBlocked bool)
	rejectQPCreation func(device int, isRejected bool)
	expectPath       func(trafficClass, serviceLevel, pkeyIndex int)
	count            func(device, counter int) int
}

// newMockFabric has a device with each of deviceFlags. At the end of the test, all must be closed.
func newMockFabric(t *testing.T, deviceFlags ...int) *mockFabric {
	f := &mockFabric{t: t, library: installLibrary(t, "testdata/mock/*.c"), deviceCount: len(deviceFlags)}
	handle := requireValue(purego.Dlopen(f.library, purego.RTLD_NOW|purego.RTLD_LOCAL))
	var addDevice func(flags int)
	purego.RegisterLibFunc(&addDevice, handle, "mock_add_device")
	purego.RegisterLibFunc(&f.setPort, handle, "mock_set_port")
	purego.RegisterLibFunc(&f.blockDestruction, handle, "mock_block_destruction")
	purego.RegisterLibFunc(&f.rejectQPCreation, handle, "mock_reject_new_qps")
	purego.RegisterLibFunc(&f.expectPath, handle, "mock_expect_path")
	purego.RegisterLibFunc(&f.count, handle, "mock_count")
	for _, flags := range deviceFlags {
		addDevice(flags)
	}
	t.Cleanup(func() {
		if contexts, errorCount := f.sum(openContexts), f.sum(localErrors); contexts != 0 || errorCount != 0 {
			t.Errorf("%d devices are still open, and %d local keys were rejected", contexts, errorCount)
		}
	})
	return f
}

func (f *mockFabric) sum(counter int) (total int) {
	for device := range f.deviceCount {
		total += f.count(device, counter)
	}
	return total
}

// measure returns by how much action raises a counter.
func (f *mockFabric) measure(counter int, action func()) int {
	before := f.sum(counter)
	action()
	return f.sum(counter) - before
}

func (f *mockFabric) addProvider(c *config.Config) {
	c.AddProvider(func(policy nic.Policy) transport.Provider { return &provider{library: f.library, policy: policy} })
}

// run runs a rank for each body.
func (f *mockFabric) run(options []weft.Option, bodies ...func(testRank)) {
	wefttest.Run(f.t, len(bodies), combineBodies(bodies), append(options, f.addProvider, weft.WithTransport(transportName))...)
}

func (f *mockFabric) startProvider(policy nic.Policy) *provider {
	p := &provider{library: f.library, policy: policy}
	requireNoError(p.Start())
	f.t.Cleanup(func() { requireNoError(p.Close()) })
	return p
}

// openLinks returns the dialer's and the listener's end of a new link, which the caller must close, or the dialer's error.
func openLinks(dialer, listener *provider, options transport.OpenOptions) (ends [2]*verbsLink, err error) {
	sockets := new(tcp.Transport)
	socket := requireValue(sockets.Listen())
	defer socket.Close() //nolint:errcheck // the links do not depend on it
	open := func(p *provider, conn net.Conn, options transport.OpenOptions) (*verbsLink, error) {
		defer conn.Close() //nolint:errcheck // the link has its own descriptor
		link, err := p.Open(requireValue(sockets.Authenticate(conn, make([]byte, 32), options.IsDialer)), options)
		opened, _ := link.(*verbsLink)
		return opened, err
	}
	accepted := make(chan *verbsLink)
	go func() {
		link, _ := open(listener, requireValue(socket.Accept()), transport.OpenOptions{KeepAlive: options.KeepAlive})
		accepted <- link
	}()
	options.IsDialer = true
	ends[0], err = open(dialer, requireValue(sockets.Connect(context.Background(), socket.Addr().String())), options)
	ends[1] = <-accepted
	return ends, err
}

// waitUntil polls condition, and fails after jobTimeout.
func waitUntil(description string, condition func() bool) {
	for deadline := time.Now().Add(jobTimeout); !condition(); time.Sleep(100 * time.Microsecond) {
		require(time.Now().Before(deadline), "timed out waiting until %s", description)
	}
}

func TestMockConformance(t *testing.T) {
	for name, flags := range map[string]int{"InfiniBand": 0, "RoCE without SRQ": roce | noSRQ} {
		t.Run(name, func(t *testing.T) {
			f := newMockFabric(t, flags)
			transporttest.Run(t, func() transport.Transport {
				return transporttest.WithProvider(new(tcp.Transport), f.startProvider(nic.Policy{}))
			})
		})
	}
}
