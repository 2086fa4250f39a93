package rdma

import (
	"bytes"
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/weft/weft/internal/memory"
	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/internal/transport/tcp"
	"github.com/weft/weft/rdma/internal/verbs"
)

const (
	// probeSize fills a packet of any MTU. probeTimeout allows several retransmissions of a lost packet.
	probeSize    = 4096
	probeTimeout = 2 * time.Second
)

// handshakeMessage is what each end sends at each step of the handshake.
type handshakeMessage struct {
	Addresses []address `json:",omitempty"`
	// QueuePairs has the queue pairs of a new link, and ProbeBuffer the memory for probing it.
	QueuePairs  [initialQPCount]verbs.QPInfo
	ProbeBuffer memory.Region
	// MTUTooLarge means that the probe failed, although short packets did arrive.
	MTUTooLarge bool
}

// exchangeMessages is transport.ExchangeStep with a limit on the peer's addresses.
func exchangeMessages(s io.ReadWriter, local handshakeMessage, stepErr error) (handshakeMessage, error) {
	peer, err := transport.ExchangeStep(s, local, stepErr)
	peer.Addresses = peer.Addresses[:min(len(peer.Addresses), maxAddresses)]
	return peer, err
}

var errMTUTooLarge = errors.New("short packets arrive, but packets of the full MTU do not")

// Open tries the likely routes in turn, and keeps the first that carries data.
func (t *provider) Open(s transport.Session, options transport.OpenOptions) (transport.Link, error) {
	if err := t.users.Begin(); err != nil {
		return nil, err
	}
	defer t.users.End()
	localAddresses := t.listAddresses(options.NICs)
	peerMessage, err := exchangeMessages(s, handshakeMessage{Addresses: localAddresses}, nil)
	if err != nil {
		return nil, err
	}
	dialer, listener := localAddresses, peerMessage.Addresses
	if !options.IsDialer {
		dialer, listener = listener, dialer
	}
	var failures []string
	for _, r := range listRoutes(dialer, listener) {
		from, to := dialer[r.dialer], listener[r.listener]
		if !options.IsDialer {
			from, to = to, from
		}
		settings := t.newLinkSettings(from, to, cmp.Or(options.KeepAlive, tcp.DefaultKeepAlive))
		l, mtuTooLarge, err := t.tryPath(s, settings)
		if mtuTooLarge && settings.path.MTU > verbs.MTU1024 {
			// Both ports accept the larger MTU, but a switch between them does not.
			settings.path.MTU = verbs.MTU1024
			l, _, err = t.tryPath(s, settings)
		}
		if err == nil {
			t.recordProbe(from, true)
			return l.attachControl(s)
		}
		if _, recoverable := errors.AsType[transport.StepError](err); !recoverable {
			return nil, err
		}
		t.recordProbe(from, false)
		failures = append(failures, fmt.Sprintf("from %v to %v: %v", from, to, err))
	}
	if failures == nil {
		const format = "none of the active addresses %v is compatible with the peer's %v"
		failures = []string{fmt.Sprintf(format, localAddresses, peerMessage.Addresses)}
	}
	return nil, fmt.Errorf("RDMA is %w: %s", transport.ErrUnusable, strings.Join(failures, "; "))
}

func (t *provider) newLinkSettings(from, to address, keepAlive time.Duration) linkSettings {
	path := from.pathTo(to)
	path.TrafficClass, path.ServiceLevel = uint8(t.policy.TrafficClass), uint8(t.policy.ServiceLevel)
	return linkSettings{port: from.port, path: path, peerNIC: to.NIC, keepAlive: keepAlive}
}

// tryPath creates a link, and probes it.
func (t *provider) tryPath(s transport.Session, settings linkSettings) (l *verbsLink, mtuTooLarge bool, err error) {
	var message handshakeMessage
	l, err = t.newLink(settings)
	if err == nil {
		message.QueuePairs = l.listQPInfo()
		message.ProbeBuffer = memory.Region{Address: verbs.AddressOf(l.probeBuffer.Bytes), RemoteKey: uint64(l.probeBuffer.Remote)}
	}
	message, err = exchangeMessages(s, message, err)
	if err == nil {
		_, err = exchangeMessages(s, handshakeMessage{}, l.connect(message.QueuePairs, message.ProbeBuffer))
	}
	if err == nil {
		stepErr := l.probe()
		mtuTooLarge = errors.Is(stepErr, errMTUTooLarge)
		var peerResult handshakeMessage
		peerResult, err = exchangeMessages(s, handshakeMessage{MTUTooLarge: mtuTooLarge}, stepErr)
		mtuTooLarge = mtuTooLarge || peerResult.MTUTooLarge
	}
	if err != nil && l != nil {
		_ = l.free() // err is the root cause
	}
	return l, mtuTooLarge, err
}

// probe writes one byte and then a full packet to the peer's memory, and reads them back.
func (l *verbsLink) probe() error {
	sent, readBack := make([]byte, probeSize), make([]byte, probeSize)
	_, _ = rand.Read(sent) // it never fails
	deadline, q := time.Now().Add(probeTimeout), &l.rma[dataQueue]
	l.mu.Lock()
	defer l.mu.Unlock()
	for step, op := range []transport.RMAOp{{Local: sent[:1], Put: true}, {Local: sent, Put: true}, {Local: readBack}} {
		op.Remote.Regions = []memory.Region{l.peerProbeBuffer}
		if err := q.startOp(op); err != nil {
			return err
		}
		completed := l.pollUntil(deadline, q.isIdle)
		switch {
		case q.err != nil && step == 1:
			return errMTUTooLarge
		case q.err != nil:
			return fmt.Errorf("the probe transfer failed: %w", q.err)
		case !completed && step == 0:
			return fmt.Errorf("the probe transfer got no acknowledgment within %v", probeTimeout)
		case !completed:
			return errMTUTooLarge
		}
		q.reported++
	}
	if !bytes.Equal(sent, readBack) {
		return errors.New("the probe transfer read back different data")
	}
	return nil
}
