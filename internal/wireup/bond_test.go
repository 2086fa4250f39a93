package wireup

import (
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/weft/weft/internal/bootstrap"
	"github.com/weft/weft/internal/config"
	"github.com/weft/weft/internal/identity"
	"github.com/weft/weft/internal/nic"
	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/internal/transport/multipath"
	"github.com/weft/weft/internal/transport/tcp"
	"github.com/weft/weft/internal/transport/transporttest"
	"github.com/weft/weft/internal/wire"
)

// multiNICProvider reports the options of each Open.
type multiNICProvider struct {
	fakeProvider
	nicCount int
	opened   chan string
}

func (p multiNICProvider) NICs() []transport.NIC { return make([]transport.NIC, p.nicCount) }

func (p multiNICProvider) Open(s transport.Session, options transport.OpenOptions) (transport.Link, error) {
	p.opened <- fmt.Sprint(options.IsDialer, options.NICs)
	return s.Open()
}

// connectToService returns a client with one NIC count, its server with the other, and their ends of the link.
func connectToService(t *testing.T, opened chan string, nicCounts ...int) (ends [2]*Connector, links [2]transport.Link, address string) {
	secret := bootstrap.NewSecret()
	for i, count := range nicCounts {
		c := config.Config{Transport: RDMA, Secret: secret}
		c.AddProvider(func(nic.Policy) transport.Provider { return multiNICProvider{nicCount: count, opened: opened} })
		ends[i] = newJob(t, c)[0]
	}
	clients := make(chan ExternalPeer, 1)
	service, err := ends[1].Listen("127.0.0.1:0", func() bool { return true }, func(client ExternalPeer) { clients <- client })
	requireNoError(t, err)
	server, err := ends[0].DialService(t.Context(), service.Addr().String())
	requireNoError(t, err)
	links = [2]transport.Link{server.Link, (<-clients).Link}
	t.Cleanup(func() { requireNoError(t, links[0].Close(), links[1].Close(), service.Close()) })
	return ends, links, service.Addr().String()
}

func TestProviderIsBondedIfEitherEndHasSeveralNICs(t *testing.T) {
	for _, c := range []struct {
		nicCounts []int
		expected  []string
	}{
		{[]int{1, 1}, []string{"false []", "true []"}},
		{[]int{3, 3}, []string{"false [1 2 0]", "false []", "true [1]", "true []"}},
		{[]int{1, 2}, []string{"false [1 0]", "false []", "true [0]", "true []"}},
	} {
		opened := make(chan string, 8)
		_, links, _ := connectToService(t, opened, c.nicCounts...)
		for _, link := range links {
			if _, isBonded := link.(*multipath.Link); isBonded != (len(c.expected) > 2) {
				t.Fatalf("with %v NICs, the link is a %T", c.nicCounts, link)
			}
		}
		// A client's first poll dials its standby path.
		requireNoError(t, links[0].SetOwner(new(transporttest.SendLock)))
		links[0].Next()
		var got []string
		for range c.expected {
			select {
			case options := <-opened:
				got = append(got, options)
			case <-time.After(20 * time.Second):
			}
		}
		slices.Sort(got)
		if !slices.Equal(got, c.expected) {
			t.Errorf("with %v NICs, Open got %q, expected %q", c.nicCounts, got, c.expected)
		}
	}
}

func TestFurtherPathNeedsTheSecretAndTheToken(t *testing.T) {
	ends, _, address := connectToService(t, make(chan string, 8), 2, 2)
	secrets := map[error][]byte{transport.ErrDeclined: ends[0].config.Secret, identity.ErrWrongSecret: bootstrap.NewSecret()}
	for expected, secret := range secrets {
		r := route{transport: new(tcp.Transport), addresses: []string{address}, secret: secret}
		err := ends[0].dialAndHandshake(t.Context(), r, wire.ForPath, 12345, func(transport.Session) error { return nil })
		if !errors.Is(err, expected) {
			t.Errorf("got the error %v, expected %v", err, expected)
		}
	}
}
