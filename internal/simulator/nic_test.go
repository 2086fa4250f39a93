//go:build !race

package simulator

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"slices"

	"github.com/weft/weft/internal/memory"
	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/internal/wire"
)

var errSimulatedRMA = errors.New("simulated RMA failure")

// registrar is a rank's memory.Registrar. With one NIC it behaves like verbs. With more, it chooses base addresses and 64-bit keys.
type registrar struct {
	nicCount int
	regions  []registeredRegion
}

type registeredRegion struct {
	memory.Region
	bytes []byte
}

func (r *registrar) Register(bytes []byte, preferredAddress uint64, _ memory.Flags) (*memory.Registration, error) {
	registration := new(memory.Registration)
	for nic := range r.nicCount {
		serial := uint64(len(r.regions) + 1)
		region := memory.Region{NIC: memory.NIC(nic), Address: preferredAddress, LocalKey: ^serial, RemoteKey: serial}
		if r.nicCount > 1 {
			region.Address, region.RemoteKey = uint64(nic)<<40, serial<<32
		}
		r.regions = append(r.regions, registeredRegion{region, bytes})
		registration.Regions = append(registration.Regions, region)
	}
	return registration, nil
}

// findBytes returns size bytes of the region of a NIC that has the local or remote key of address, or nil.
func (r *registrar) findBytes(nic int, address transport.RMAAddress, isLocal bool, size int) []byte {
	at, _ := address.Find(memory.NIC(nic))
	for _, region := range r.regions {
		hasKey := isLocal && at.LocalKey == region.LocalKey || !isLocal && at.RemoteKey == region.RemoteKey
		if offset := at.Address - region.Address; hasKey && int(region.NIC) == nic && offset <= uint64(len(region.bytes)-size) {
			return region.bytes[offset:][:size]
		}
	}
	return nil
}

// rmaLink adds transport.RMA to a ring. Each operation is a goroutine, so it takes effect and completes in any order.
type rmaLink struct {
	*simulatedLink
	nic, peerNIC int
	// One in failureInterval operations is refused, and as many fail.
	failureInterval int
	// unreported holds the operations that PollRMA has not returned, and completed those that it can.
	unreported, completed []*nicOperation
}

type nicOperation struct {
	transport.RMAOp
	err error
}

// addNICs returns the ends of a connection as the engines get them.
func (w *world) addNICs(a, b *simulatedLink) (transport.Link, transport.Link) {
	if w.nicCount == 0 || !a.capabilities.SameHost {
		return a, b
	}
	nicA, nicB, failureInterval := w.rng.IntN(w.nicCount), w.rng.IntN(w.nicCount), pick(w, 4, 1000)
	return &rmaLink{simulatedLink: a, nic: nicA, peerNIC: nicB, failureInterval: failureInterval},
		&rmaLink{simulatedLink: b, nic: nicB, peerNIC: nicA, failureInterval: failureInterval}
}

func (*rmaLink) RMAFeatures() transport.RMAFeatures { return transport.RMAFeatures{} }

func (l *rmaLink) StartRMA(request transport.RMAOp) error {
	if l.rng.IntN(l.failureInterval) == 0 {
		return errSimulatedRMA
	}
	w, size := l.rank.w, len(request.Local)
	remote := l.out.reader.rank.registrar.findBytes(l.peerNIC, request.Remote, false, size)
	w.check(remote != nil, "rank %d: the peer has no region at %x", l.rank.index, request.Remote)
	if request.Registered.Regions != nil {
		local := l.rank.registrar.findBytes(l.nic, request.Registered, true, size)
		w.check(local != nil && &local[0] == &request.Local[0], "rank %d: %x is not its buffer", l.rank.index, request.Registered)
	}
	o := &nicOperation{RMAOp: request}
	l.unreported = append(l.unreported, o)
	go l.runOperation(o, remote, rand.New(rand.NewPCG(l.rng.Uint64(), 0)))
	return nil
}

func (l *rmaLink) runOperation(o *nicOperation, remote []byte, rng *rand.Rand) {
	w := l.rank.w
	yield := func() {
		// Some operations are so slow that frames overtake them.
		for range 1 + rng.IntN(4)*rng.IntN(8) {
			w.park(&yieldPoint{rank: l.rank, id: l.capabilities.Descriptor<<32 | int(o.Context)})
		}
	}
	yield()
	if l.out.closed {
		return
	}
	if l.in.closed || rng.IntN(l.failureInterval) == 0 {
		o.err, remote = errSimulatedRMA, remote[:len(remote)/2]
	}
	if o.Put {
		copy(remote, o.Local)
	} else {
		copy(o.Local, remote)
	}
	yield()
	w.logEvent("rank %d completes RMA operation %d: %v", l.rank.index, o.Context, o.err)
	l.completed = append(l.completed, o)
	l.wakeIfArmed(&l.readerWakeup)
}

func (l *rmaLink) PollRMA() (context uint64, err error) {
	if len(l.completed) == 0 {
		return 0, nil
	}
	o := l.completed[0]
	l.completed = l.completed[1:]
	l.unreported = slices.DeleteFunc(l.unreported, func(other *nicOperation) bool { return other == o })
	return o.Context, o.err
}

// CancelRMA lets a put take effect later, from a copy.
func (l *rmaLink) CancelRMA(context uint64) {
	i := slices.IndexFunc(l.unreported, func(o *nicOperation) bool { return o.Context == context })
	l.rank.w.check(i >= 0, "rank %d cancels the unknown context %d", l.rank.index, context)
	if i >= 0 {
		l.unreported[i].Local = bytes.Clone(l.unreported[i].Local)
	}
}

func (l *rmaLink) Next() (wire.Header, []byte) {
	if len(l.completed) > 0 && (l.in.arrived == 0 || l.rng.IntN(2) == 0) {
		return wire.Header{Meta: uint64(wire.RMACompletion)}, nil
	}
	return l.simulatedLink.Next()
}

func (l *rmaLink) Receive() bool { return len(l.completed) > 0 || l.simulatedLink.Receive() }

func (l *rmaLink) Arm() transport.ArmResult {
	if len(l.completed) > 0 {
		return transport.NotArmed
	}
	return l.simulatedLink.Arm()
}
