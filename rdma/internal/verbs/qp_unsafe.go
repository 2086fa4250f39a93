package verbs

import (
	"errors"
	"math/rand/v2"
	"net/netip"
	"time"
	"unsafe"

	"github.com/ebitengine/purego"

	"github.com/weft/weft/internal/ccall"
)

// SRQ is a shared receive queue.
type SRQ struct {
	device *Device
	object uintptr
}

// NewSRQ returns an empty queue for size requests of one SGE. The error is errors.ErrUnsupported if the device has no SRQs.
func (d *Device) NewSRQ(size int) (*SRQ, error) {
	attr := cSRQInitAttr{maxWR: uint32(size), maxSGE: 1}
	object, err := d.library.callForObject("ibv_create_srq", d.pd, uintptr(unsafe.Pointer(&attr)))
	if err != nil {
		return nil, annotateMemlockError(err, maxQueuePinnedBytes)
	}
	return &SRQ{d, object}, nil
}

// Post is CQ.PostShared for a caller with no CQ.
func (r *SRQ) Post(first *RecvWR) error {
	result, _, _ := purego.SyscallN(ccall.PointerTo[cContext](r.device.context).postShared,
		r.object, uintptr(unsafe.Pointer(first)), uintptr(unsafe.Pointer(new(uintptr))))
	return statusToError("ibv_post_srq_recv", int32(result))
}

// Close frees the queue, after its queue pairs.
func (r *SRQ) Close() error { return r.device.library.callForStatus("ibv_destroy_srq", r.object) }

// QP is a reliable-connection queue pair.
type QP struct {
	Info QPInfo
	// MaxInline is the longest payload of a SendWR with the flag Inline.
	MaxInline int

	device *Device
	object uintptr
}

// QPInfo is what the other end needs to connect to a queue pair.
type QPInfo struct {
	// Number is the queue pair number, and PSN its first packet sequence number.
	Number, PSN uint32
}

// QPOptions describe a queue pair, whose requests have one SGE.
type QPOptions struct {
	// SRQ replaces ReceiveDepth, unless it is nil.
	SRQ                     *SRQ
	SendDepth, ReceiveDepth int
	// Access is what the peer may do.
	Access Access
}

// NewQP returns a queue pair on the local port of path. It accepts receive requests at once, and sends after Connect.
func (q *CQ) NewQP(path Path, options QPOptions) (*QP, error) {
	p := &QP{device: q.device}
	// sq_sig_all must stay 0. mlx5 would otherwise deliver short reads by memcpy to the SGE's address, which is an IOVA.
	attr := cQPInitAttr{sendCQ: q.object, recvCQ: q.object, maxSendWR: uint32(options.SendDepth), maxSendSGE: 1, kind: reliableConnection}
	if options.SRQ != nil {
		attr.srq = options.SRQ.object
	} else {
		attr.maxRecvWR, attr.maxRecvSGE = uint32(options.ReceiveDepth), 1
	}
	if err := p.create(attr); err != nil {
		return nil, annotateMemlockError(err, maxQueuePinnedBytes)
	}
	initial := cQPAttr{port: path.Port, pkeyIndex: path.PKeyIndex, access: options.Access}
	if err := p.setState(stateInit, initial, maskPort|maskPKeyIndex|maskAccessFlags); err != nil {
		return nil, errors.Join(err, p.Close())
	}
	return p, nil
}

func (p *QP) create(template cQPInitAttr) (err error) {
	// A device does not report its limit for inline data, but rejects a larger value.
	for _, inline := range []uint32{220, 64, 0} {
		attr := template
		attr.maxInline = inline
		p.object, err = p.device.library.callForObject("ibv_create_qp", p.device.pd, uintptr(unsafe.Pointer(&attr)))
		if err == nil {
			p.Info = QPInfo{ccall.PointerTo[cQP](p.object).number, rand.Uint32N(1 << 24)}
			p.MaxInline = int(inline)
			break
		}
	}
	return err
}

// Path is the route from a local port to a remote one.
type Path struct {
	Port, GIDIndex uint8
	PKeyIndex      uint16
	MTU            MTU
	Global         bool
	PeerLID        uint16
	PeerGID        netip.Addr
	// TrafficClass is used only if Global is set.
	TrafficClass, ServiceLevel uint8
	// MaxReads is how many RDMA reads may be in flight in each direction.
	MaxReads uint8
	// RetryTimeout is how long a packet is retransmitted, in eight attempts. It is rounded up to 4.096 µs times a power of two.
	RetryTimeout time.Duration
}

// MaxReads returns the device's limit for Path.MaxReads.
func (d *Device) MaxReads() uint8 {
	return uint8(min(d.limits.maxQPRdAtom, d.limits.maxQPInitRdAtom, 16))
}

const (
	retries = 7
	// After a receiver-not-ready (RNR) NAK, a send is retried every 0.04 ms without limit: the peer may only be stopped.
	// That is about as long as a receiver takes to empty its pool of short packets.
	minRNRTimer        = 4
	infiniteRNRRetries = 7
	hopLimit           = 64
)

// encodeAckTimeout returns the least exponent with which all attempts take retryTimeout. 0 would mean no retransmission.
func encodeAckTimeout(retryTimeout time.Duration) (exponent uint8) {
	const unit, maxExponent = 4096 * time.Nanosecond, 31
	exponent = 1
	for exponent < maxExponent && (retries+1)*unit<<exponent < retryTimeout {
		exponent++
	}
	return exponent
}

// Connect moves the queue pair to the ready-to-send state, connected to peer.
func (p *QP) Connect(path Path, peer QPInfo) error {
	attr := cQPAttr{
		pathPort: path.Port, mtu: path.MTU, peerLID: path.PeerLID, serviceLevel: path.ServiceLevel,
		peerNumber: peer.Number, receivePSN: peer.PSN, maxDestRdAtomic: path.MaxReads, minRNRTimer: minRNRTimer,
		sendPSN: p.Info.PSN, maxRdAtomic: path.MaxReads,
		timeout: encodeAckTimeout(path.RetryTimeout), retries: retries, rnrRetries: infiniteRNRRetries,
	}
	if path.Global {
		attr.global, attr.gidIndex, attr.peerGID = 1, path.GIDIndex, path.PeerGID.As16()
		attr.hopLimit, attr.trafficClass = hopLimit, path.TrafficClass
	}
	err := p.setState(stateRTR, attr, maskAV|maskPathMTU|maskDestQPN|maskRQPSN|maskMaxDestRdAtomic|maskMinRNRTimer)
	if err == nil {
		err = p.setState(stateRTS, attr, maskSQPSN|maskMaxRdAtomic|maskTimeout|maskRetryCount|maskRNRRetry)
	}
	return err
}

// SetErrorState stops the queue pair from accepting packets, and flushes its pending work requests.
func (p *QP) SetErrorState() error { return p.setState(stateError, cQPAttr{}, 0) }

// Reset stops the queue pair and discards its pending work requests. The device then touches no memory on its behalf.
func (p *QP) Reset() error { return p.setState(stateReset, cQPAttr{}, 0) }

func (p *QP) setState(state uint32, attr cQPAttr, mask uintptr) error {
	attr.state = state
	return p.device.library.callForStatus("ibv_modify_qp", p.object, uintptr(unsafe.Pointer(&attr)), maskState|mask)
}

// Close destroys the queue pair. The device then touches no memory on its behalf.
// Soft-RoCE blocks until the kernel has freed the queue pair's packets, which a failed interface can hold for many seconds.
func (p *QP) Close() error { return p.device.library.callForStatus("ibv_destroy_qp", p.object) }
