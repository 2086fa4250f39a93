package shm

import (
	"errors"
	"math/bits"
	"os"
	"slices"
	"sync/atomic"

	"github.com/weft/weft/internal/memory"
	"github.com/weft/weft/internal/ordered"
	"github.com/weft/weft/internal/poller"
	"github.com/weft/weft/internal/transport"
)

// readySet is a bitmap of one cache line, in which peers mark the armed links that have events. Links share
// bits if they outnumber them. Every peer can write all of it, so it is only a hint: a link's own wakeup
// words say whether it has an event and whether the endpoint sleeps, and no other peer can reach those.
type readySet [readyBitCount / 64]uint64

const readyBitCount = 8 * lineSize

func (s *readySet) mark(index uint64) { atomic.OrUint64(&s[index%readyBitCount/64], 1<<(index%64)) }

// recentSleeps is the number of sleeps through which a link must be idle to stay in the state asleep for good.
const recentSleeps = 4

// linkSet is the transport.Interface of an endpoint's links.
type linkSet struct {
	ready        *readySet
	readyFile    *os.File
	readyMapping []byte
	byReadyIndex [readyBitCount][]*ringLink
	// doorbells has the socket of every link.
	doorbells  *poller.Set
	byDoorbell map[int]*ringLink
	// recent has the links that alternate between the states armed and asleep as the endpoint does. The others ring the
	// doorbell for their next frame in any case, so the cost of a sleep does not grow with the number of idle links.
	recent     []*ringLink
	sweepIndex int
	isAsleep   bool
	sleepCount int
}

// registration is a link's entry in a linkSet.
type registration struct {
	// set is nil until the link has an owner, and for a link that has no Interface.
	set        *linkSet
	readyIndex int
	// lastSleep is the sleepCount at the latest arming.
	lastSleep int
	// isReadable is set when Poll has found an event on the doorbell.
	isRecent, isReadable bool
}

func newLinkSet() (s *linkSet, err error) {
	s = &linkSet{byDoorbell: map[int]*ringLink{}}
	s.readyFile, err = newSparseFile(os.Getpagesize())
	if err != nil {
		return nil, err
	}
	err = memory.AllocatePages(s.readyFile, 0, os.Getpagesize())
	if err == nil {
		s.readyMapping, err = memory.Map(s.readyFile, os.Getpagesize())
	}
	if err != nil {
		return nil, errors.Join(err, s.readyFile.Close())
	}
	s.ready = asReadySet(s.readyMapping)
	s.doorbells, err = poller.NewSet()
	if err != nil {
		return nil, errors.Join(err, memory.Unmap(s.readyMapping), s.readyFile.Close())
	}
	return s, nil
}

func (s *linkSet) close() error {
	return errors.Join(s.doorbells.Close(), memory.Unmap(s.readyMapping), s.readyFile.Close())
}

func (s *linkSet) add(l *ringLink) error {
	index := 0
	for i := range s.byReadyIndex {
		if len(s.byReadyIndex[i]) < len(s.byReadyIndex[index]) {
			index = i
		}
	}
	l.registration = registration{set: s, readyIndex: index}
	ordered.StoreRelease(l.reader.readyIndex, uint64(index))
	s.byReadyIndex[index] = append(s.byReadyIndex[index], l)
	s.byDoorbell[l.doorbellIn] = l
	return s.doorbells.Watch(l.doorbellIn, poller.WhileReadable)
}

func (s *linkSet) remove(l *ringLink) {
	isRemoved := func(other *ringLink) bool { return other == l }
	index := l.registration.readyIndex
	s.byReadyIndex[index] = slices.DeleteFunc(s.byReadyIndex[index], isRemoved)
	s.recent = slices.DeleteFunc(s.recent, isRemoved)
	delete(s.byDoorbell, l.doorbellIn)
	s.doorbells.Unwatch(l.doorbellIn)
}

// addRecent follows the arming of l.
func (s *linkSet) addRecent(l *ringLink) {
	l.registration.lastSleep = s.sleepCount
	if !l.registration.isRecent {
		l.registration.isRecent = true
		s.recent = append(s.recent, l)
	}
}

// Poll implements transport.Interface.
func (s *linkSet) Poll(owners []transport.Owner, checkDescriptor bool) []transport.Owner {
	for i := range s.ready {
		if ordered.LoadAcquire(&s.ready[i]) == 0 {
			continue
		}
		for marks := atomic.SwapUint64(&s.ready[i], 0); marks != 0; marks &= marks - 1 {
			for _, l := range s.byReadyIndex[64*i+bits.TrailingZeros64(marks)] {
				owners = l.appendIfReady(owners)
			}
		}
	}
	// The sweep finds a frame that is not marked: its writer used no fence, or another peer has cleared the mark.
	if len(s.recent) > 0 {
		s.sweepIndex = (s.sweepIndex + 1) % len(s.recent)
		owners = s.recent[s.sweepIndex].appendIfReady(owners)
	}
	if checkDescriptor && len(s.byDoorbell) > 0 {
		for _, doorbell := range s.doorbells.Ready() {
			l := s.byDoorbell[doorbell]
			l.registration.isReadable = true
			owners = append(owners, l.owner)
		}
	}
	return owners
}

func (l *ringLink) appendIfReady(owners []transport.Owner) []transport.Owner {
	if l.hasEvent() {
		return append(owners, l.owner)
	}
	return owners
}

// HasReady implements transport.Interface.
func (s *linkSet) HasReady() bool {
	var marks uint64
	for i := range s.ready {
		marks |= ordered.LoadAcquire(&s.ready[i])
	}
	return marks != 0
}

// Arm implements transport.Interface.
func (s *linkSet) Arm() bool {
	s.isAsleep = true
	for i, l := range s.recent {
		atomic.CompareAndSwapUint64(l.reader.readerWakeup, armed, asleep)
		if l.hasEvent() {
			// The next Poll finds this link even if its mark has been cleared.
			s.sweepIndex = i - 1
			return false
		}
	}
	return true
}

// endSleep stops the recent links from ringing the doorbell.
func (s *linkSet) endSleep() {
	if !s.isAsleep {
		return
	}
	s.isAsleep = false
	s.sleepCount++
	s.recent = slices.DeleteFunc(s.recent, func(l *ringLink) bool {
		word := l.reader.readerWakeup
		if s.sleepCount-l.registration.lastSleep > recentSleeps && ordered.LoadAcquire(word) == asleep {
			l.registration.isRecent = false
			return true
		}
		atomic.CompareAndSwapUint64(word, asleep, armed)
		return false
	})
}

// Descriptor implements transport.Interface.
func (s *linkSet) Descriptor() int { return s.doorbells.Descriptor() }
