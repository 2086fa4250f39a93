package ofi

import (
	"errors"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/weft/weft/internal/list"
	"github.com/weft/weft/internal/poller"
	"github.com/weft/weft/internal/socketpair"
	"github.com/weft/weft/internal/transport"
)

// eventSet is the transport.Interface of all the links of a provider.
type eventSet struct {
	provider *provider
	// controls has the control connections, and doorbell[0].
	controls  *poller.Set
	byControl map[int]*fabricLink
	// doorbell reports an event that another goroutine's poll has found. hasRung is set while it is readable.
	doorbell [2]int
	hasRung  bool
	// ready holds the links that Poll will report. hasReady may be set although it is empty.
	ready    list.List[fabricLink]
	hasReady atomic.Bool
	// isAsleep is set from Arm until a link is disarmed.
	isAsleep bool
}

func (s *eventSet) open(p *provider) (err error) {
	s.provider, s.byControl = p, map[int]*fabricLink{}
	if s.doorbell, err = socketpair.New(unix.SOCK_STREAM); err != nil {
		return err
	}
	if s.controls, err = poller.NewSet(); err == nil {
		err = s.controls.Watch(s.doorbell[0], poller.WhileReadable)
	}
	if err != nil {
		_ = s.close() // err is the root cause
	}
	return err
}

func (s *eventSet) close() error {
	return errors.Join(s.controls.Close(), unix.Close(s.doorbell[0]), unix.Close(s.doorbell[1]))
}

// notify reports an event of l, if it is armed.
func (s *eventSet) notify(l *fabricLink) {
	if l.isArmed {
		s.markReady(l)
		if s.isAsleep {
			s.ringDoorbell()
		}
	}
}

// signal reports the failure of l, armed or not.
func (s *eventSet) signal(l *fabricLink) {
	s.markReady(l)
	s.ringDoorbell()
}

func (s *eventSet) markReady(l *fabricLink) {
	if !l.isReady {
		l.isReady = true
		s.ready.PushBack(&l.readyNode)
		s.hasReady.Store(true)
	}
}

func (s *eventSet) unmarkReady(l *fabricLink) {
	if l.isReady {
		l.isReady = false
		s.ready.Remove(&l.readyNode)
	}
}

func (s *eventSet) ringDoorbell() {
	if !s.hasRung {
		s.hasRung = true
		_, _ = unix.Write(s.doorbell[1], []byte{0}) // the socket is empty
	}
}

func (s *eventSet) resetDoorbell() {
	if s.hasRung {
		s.hasRung = false
		_, _ = unix.Read(s.doorbell[0], []byte{0}) // it has the byte
	}
}

func (s *eventSet) readControls() {
	for _, descriptor := range s.controls.Ready() {
		if l := s.byControl[descriptor]; l != nil {
			l.readControl()
		}
	}
}

// pollDomains polls for the engine, which is therefore awake and needs no doorbell.
func (s *eventSet) pollDomains() {
	wasAsleep := s.isAsleep
	s.isAsleep = false
	for _, d := range s.provider.domains {
		if d.linkCount > 0 {
			d.poll()
		}
	}
	s.isAsleep = wasAsleep
}

// Poll implements transport.Interface.
func (s *eventSet) Poll(owners []transport.Owner, checkDescriptor bool) []transport.Owner {
	s.provider.mu.Lock()
	defer s.provider.mu.Unlock()
	s.pollDomains()
	if checkDescriptor {
		s.readControls()
	}
	s.resetDoorbell()
	for l := range s.ready.All {
		s.unmarkReady(l)
		if l.owner != nil {
			owners = append(owners, l.owner)
		}
	}
	s.hasReady.Store(false)
	return owners
}

// HasReady implements transport.Interface.
func (s *eventSet) HasReady() bool { return s.hasReady.Load() }

// Arm implements transport.Interface.
func (s *eventSet) Arm() bool {
	p := s.provider
	p.mu.Lock()
	defer p.mu.Unlock()
	s.pollDomains()
	if !s.ready.Empty() || !p.progress.watchQueues(p) {
		return false
	}
	s.isAsleep = true
	return true
}

// Descriptor implements transport.Interface.
func (s *eventSet) Descriptor() int { return s.controls.Descriptor() }
