package fabric

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"unsafe"

	"github.com/weft/weft/internal/ccall"
)

// maxNameSize is longer than the address of any provider.
const maxNameSize = 512

// Address is a peer's entry in an endpoint's address vector.
type Address uint64

// Endpoint is a reliable datagram endpoint with its own fabric, domain, address vector and completion queue (CQ).
// It and its regions are for one goroutine at a time.
type Endpoint struct {
	// Name is the address that peers insert.
	Name []byte
	// Descriptor is readable after the event that follows TryWait. It is -1 if the provider has no wait object.
	Descriptor int
	// The limits, in bytes.
	InjectSize, MaxMessageSize, MaxRMASize int
	// ReceiveQueueSize is how many receives may be posted.
	ReceiveQueueSize int
	// NeedsTargetProgress means that a peer's RMA may advance only while this end calls Poll.
	NeedsTargetProgress bool
	// NeedsLocalRegions means that memory outside a region is either rejected, or pinned for each operation.
	NeedsLocalRegions bool
	// SharesRegions means that a sibling may use the regions of the endpoint.
	SharesRegions bool

	*Library
	fabric, domain, av, cq, endpoint uintptr
	// info is the endpoint's copy of its fi_info. A sibling has none, and does not own domain.
	info uintptr
	// deviceVersion is that of Info.
	deviceVersion uint32
	mrMode        int32
	keyMask       uint64
	regions       map[*Region]struct{}
	quarantined   map[*Region]struct{}
	addresses     map[string]Address
	dataPath
}

// Open opens an endpoint on the domain. A dscp of 0 leaves the provider's default traffic class.
func (i Info) Open(dscp int) (*Endpoint, error) {
	defer ccall.PreserveSignalHandlers()()
	c := i.c
	if dscp != 0 {
		c.tx.trafficClass = trafficClassDSCP | uint32(dscp)
		c.domain.trafficClass = c.tx.trafficClass
	}
	maxSize := int(min(c.endpoint.maxMessageSize, math.MaxInt32))
	e := &Endpoint{
		InjectSize: c.tx.injectSize, MaxMessageSize: maxSize, MaxRMASize: maxSize, ReceiveQueueSize: c.rx.size,
		NeedsTargetProgress: c.domain.progress != progressAuto,
		NeedsLocalRegions:   c.domain.mrMode&(mrLocal|mrAllocated) != 0, SharesRegions: c.domain.mrMode&mrEndpoint == 0,
		Library: i.library, deviceVersion: i.deviceVersion, mrMode: c.domain.mrMode, keyMask: 1<<(8*c.domain.keySize) - 1,
		regions: map[*Region]struct{}{}, quarantined: map[*Region]struct{}{}, addresses: map[string]Address{},
	}
	if e.deviceVersion != 0 && e.mrMode&mrHMEM == 0 {
		// fi_inject takes no descriptor, so the provider would ask the device's driver about each buffer.
		e.InjectSize = 0
	}
	if e.info = call(e.dupInfo, uintptr(unsafe.Pointer(c))); e.info == 0 {
		return nil, errDupInfo
	}
	return e.runSteps(c, e.openDomain, e.openCQ, e.openEndpoint, e.queryEndpoint)
}

// OpenSibling opens another endpoint in the domain of e, with its own address vector and a CQ that has no descriptor.
// It can read and write but has no regions of its own. It must be closed before e, and not used concurrently with it.
func (e *Endpoint) OpenSibling() (*Endpoint, error) {
	defer ccall.PreserveSignalHandlers()()
	s := &Endpoint{Library: e.Library, Descriptor: -1, domain: e.domain, deviceVersion: e.deviceVersion, addresses: map[string]Address{}}
	openCQ := func(c *cInfo) error { return s.openCQWith(c, waitNone) }
	return s.runSteps(ccall.PointerTo[cInfo](e.info), openCQ, s.openEndpoint, s.queryEndpoint)
}

// runSteps returns e, or closes it if a step fails.
func (e *Endpoint) runSteps(c *cInfo, steps ...func(*cInfo) error) (*Endpoint, error) {
	for _, step := range steps {
		if err := step(c); err != nil {
			return nil, errors.Join(err, e.closeObjects())
		}
	}
	return e, nil
}

func (e *Endpoint) openDomain(c *cInfo) error {
	err := e.callForStatus("fi_fabric", e.Library.fabric, uintptr(unsafe.Pointer(c.fabric)), uintptr(unsafe.Pointer(&e.fabric)), 0)
	if err != nil {
		return err
	}
	open := ccall.PointerTo[cFabric](e.fabric).ops.domain
	return e.callForStatus("fi_domain", open, e.fabric, uintptr(unsafe.Pointer(c)), uintptr(unsafe.Pointer(&e.domain)), 0)
}

func (e *Endpoint) openCQWith(c *cInfo, waitObject int32) error {
	attributes := cCQAttr{size: uint64(c.tx.size + c.rx.size), format: cqFormatMessage, waitObject: waitObject}
	return e.callForStatus("fi_cq_open", ccall.PointerTo[cDomain](e.domain).ops.openCQ,
		e.domain, uintptr(unsafe.Pointer(&attributes)), uintptr(unsafe.Pointer(&e.cq)), 0)
}

// openCQ opens a CQ with a descriptor if the provider can, and otherwise one without.
func (e *Endpoint) openCQ(c *cInfo) error {
	e.Descriptor = -1
	if e.openCQWith(c, waitFD) != nil {
		e.cq = 0
		return e.openCQWith(c, waitNone)
	}
	var fd int32
	if e.callForStatus("fi_control", getObjectOps(e.cq).control, e.cq, controlGetWait, uintptr(unsafe.Pointer(&fd))) == nil {
		e.Descriptor = int(fd)
		return nil
	}
	if err := e.closeObject(&e.cq); err != nil {
		return err
	}
	return e.openCQWith(c, waitNone)
}

func (e *Endpoint) openEndpoint(c *cInfo) error {
	ops, attributes := ccall.PointerTo[cDomain](e.domain).ops, cAVAttr{kind: c.domain.avKind}
	err := e.callForStatus("fi_av_open", ops.openAV, e.domain, uintptr(unsafe.Pointer(&attributes)), uintptr(unsafe.Pointer(&e.av)), 0)
	if err != nil {
		return err
	}
	err = e.callForStatus("fi_endpoint", ops.endpoint, e.domain, uintptr(unsafe.Pointer(c)), uintptr(unsafe.Pointer(&e.endpoint)), 0)
	if err == nil && e.deviceVersion != 0 {
		err = e.setDeviceOptions()
	}
	if err == nil {
		err = e.bindObject(e.endpoint, e.av, 0)
	}
	if err == nil {
		err = e.bindObject(e.endpoint, e.cq, flagSend|flagReceive)
	}
	if err == nil {
		err = e.enableObject(e.endpoint)
	}
	return err
}

func (e *Endpoint) bindObject(object, other, flags uintptr) error {
	return e.callForStatus("fi_bind", getObjectOps(object).bind, object, other, flags)
}

func (e *Endpoint) enableObject(object uintptr) error {
	return e.callForStatus("fi_enable", getObjectOps(object).control, object, controlEnable, 0)
}

func (e *Endpoint) queryEndpoint(*cInfo) error {
	// On efa-direct, max_msg_size is the limit of RMA, and that of messages is far lower.
	if limit, ok := getOption[uint64](e, optionMaxMessageSize); ok && limit > 0 {
		e.MaxMessageSize = int(min(limit, uint64(e.MaxMessageSize)))
	}
	name, size := make([]byte, maxNameSize), uintptr(maxNameSize)
	getName := ccall.PointerTo[cEndpoint](e.endpoint).cm.getName
	err := e.callForStatus("fi_getname", getName, e.endpoint, uintptr(unsafe.Pointer(&name[0])), uintptr(unsafe.Pointer(&size)))
	if err != nil {
		return err
	}
	e.Name = name[:size]
	return e.initDataPath()
}

// getOption reports false if the provider does not have the option.
func getOption[T any](e *Endpoint, option int) (value T, ok bool) {
	size := unsafe.Sizeof(value)
	status := Status(call(ccall.PointerTo[cEndpoint](e.endpoint).ops.getOption,
		e.endpoint, optionEndpoint, uintptr(option), uintptr(unsafe.Pointer(&value)), uintptr(unsafe.Pointer(&size))))
	return value, status == OK
}

func setOption[T any](e *Endpoint, name string, option int, value T) error {
	return e.callForStatus("fi_setopt("+name+")", ccall.PointerTo[cEndpoint](e.endpoint).ops.setOption,
		e.endpoint, optionEndpoint, uintptr(option), uintptr(unsafe.Pointer(&value)), unsafe.Sizeof(value))
}

// Insert returns the address of the peer endpoint with a name. Entries are never removed, since
// that is undefined while an operation is outstanding, as one to a failed peer may always be.
func (e *Endpoint) Insert(name []byte) (Address, error) {
	if address, isKnown := e.addresses[string(name)]; isKnown {
		return address, nil
	}
	if len(name) == 0 || len(name) > maxNameSize {
		return 0, fmt.Errorf("an endpoint address of %d bytes is not valid", len(name))
	}
	// The provider takes no length, and reads as much as its own format has.
	var padded [maxNameSize + 1]byte
	copy(padded[:], name)
	var address Address
	count := Status(call(ccall.PointerTo[cAV](e.av).ops.insert,
		e.av, uintptr(unsafe.Pointer(&padded)), 1, uintptr(unsafe.Pointer(&address)), 0, 0))
	if count != 1 {
		return 0, cmp.Or(e.NewError("fi_av_insert", count), errors.New("fi_av_insert: the provider rejected the address"))
	}
	e.addresses[string(name)] = address
	return address, nil
}

// Close discards the outstanding operations, and frees the endpoint and its regions.
func (e *Endpoint) Close() error {
	defer ccall.PreserveSignalHandlers()()
	return e.closeObjects()
}

func (e *Endpoint) closeObjects() error {
	// Posted receives use their regions until the endpoint closes, but under FI_MR_ENDPOINT it may refuse to close first.
	err := e.closeObject(&e.endpoint)
	if hasStatus(err, statusBusy) {
		err = nil
	}
	for r := range e.regions {
		err = errors.Join(err, r.Close())
	}
	err = errors.Join(err, e.closeObject(&e.endpoint), e.closeObject(&e.av), e.closeObject(&e.cq))
	if e.info != 0 {
		err = errors.Join(err, e.closeObject(&e.domain), e.closeObject(&e.fabric))
		call(e.freeInfo, e.info)
	}
	return errors.Join(err, e.stack.Close())
}
