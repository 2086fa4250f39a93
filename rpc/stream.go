package rpc

import (
	"context"
	"fmt"
	"sync"
)

// Each direction of a stream has a window. A message may be sent while the cost of those that the
// receiver has not consumed is under the window, so one of any size can always be sent.
const (
	streamWindow = 1 << 20
	messageCost  = 128
	// A reference takes the sender's memory and not the receiver's, so it costs this fraction of its size.
	referenceCostDivisor = 4
)

func getStreamCost(size int) uint64 {
	if size > maxInlineSize {
		size /= referenceCostDivisor
	}
	return uint64(messageCost + size)
}

// stream is the queue and the flow control of one end of a streaming call.
type stream struct {
	link *link
	id   callID
	// ctx ends no later than the call is aborted.
	ctx               context.Context
	sendLimit         sizeLimit
	receiveLimit      sizeLimit
	isPooled          bool
	sendMu, receiveMu sync.Mutex
	mu                sync.Mutex
	sendable          sync.Cond
	// available wakes the receiver. It may do so for a message that has been taken.
	available chan struct{}

	// These are sums of the costs of messages since the stream began.
	sentCost, creditedCost                   uint64
	receivedCost, consumedCost, reportedCost uint64
	// exports holds the references that the peer has not consumed, oldest first.
	exports []streamExport
	// queue holds the received messages from queueStart on.
	queue      []inbound
	queueStart int
	// sendErr fails every send. receiveErr fails every receive once the queue is empty.
	sendErr, receiveErr error
}

type streamExport struct {
	export
	// endCost is the value of creditedCost at which it has been consumed.
	endCost uint64
}

// sizeLimit is the limit on the messages of one direction.
type sizeLimit struct {
	size         int
	what, option string
}

func newRequestLimit(size int) sizeLimit  { return sizeLimit{size, "request", "WithMaxRequestSize"} }
func newResponseLimit(size int) sizeLimit { return sizeLimit{size, "response", "WithMaxResponseSize"} }

func (l sizeLimit) check(size int) *Error {
	if size > l.size {
		return newSizeError(l.what, size, l.size, l.option)
	}
	return nil
}

func (s *stream) init(l *link, sendLimit, receiveLimit sizeLimit, received *format) {
	s.link, s.sendLimit, s.receiveLimit, s.isPooled = l, sendLimit, receiveLimit, received.isPooled()
	s.sendable.L, s.available = &s.mu, make(chan struct{}, 1)
}

// sendMessage encodes and sends a message. If it cannot be encoded, the error has invalidCode.
func sendMessage[T any](s *stream, f *format, message T, invalidCode Code) error {
	p, err := encode(f, message)
	if err != nil {
		return newError(invalidCode, "the %s cannot be encoded: %w", s.sendLimit.what, err)
	}
	defer func() { p.buffer.Release() }()
	s.sendMu.Lock()
	defer s.sendMu.Unlock()
	if err := s.sendLimit.check(len(p.bytes)); err != nil {
		return err
	}
	cost := getStreamCost(len(p.bytes))
	if err := s.waitForCredit(cost); err != nil {
		return err
	}
	if len(p.bytes) > maxInlineSize && !p.isInBuffer() {
		// The caller may reuse its slice before the peer has read it.
		p = clonePayload(p.bytes, true)
	}
	outbound := frame{kind: messageFrame, id: s.id}
	exported, sendErr := s.link.setMessage(&outbound, p)
	if exported.segment != nil {
		exported.buffer, p.buffer = p.buffer, nil
		if err := s.addExport(exported); err != nil {
			return err
		}
	}
	if sendErr == nil {
		sendErr = s.link.sendFrame(s.ctx, &outbound, "")
	}
	if sendErr != nil {
		// The message has been counted, so no later one may follow.
		return s.closeSend(sendErr)
	}
	return nil
}

func (s *stream) waitForCredit(cost uint64) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	for s.sendErr == nil && s.sentCost-s.creditedCost >= streamWindow {
		if err := checkMayWait(s.link.endpoint); err != nil {
			return err
		}
		s.sendable.Wait()
	}
	s.sentCost += cost
	return s.sendErr
}

func (s *stream) addExport(x export) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.sendErr != nil {
		x.close()
	} else {
		s.exports = append(s.exports, streamExport{x, s.sentCost})
	}
	return s.sendErr
}

// onCredit handles the peer's report that it has consumed messages up to a cost.
func (s *stream) onCredit(consumedCost uint64) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if consumedCost < s.creditedCost || consumedCost > s.sentCost {
		return fmt.Errorf("a stream got the credit %d, expected %d to %d", consumedCost, s.creditedCost, s.sentCost)
	}
	s.creditedCost = consumedCost
	s.closeExports(consumedCost)
	s.sendable.Signal()
	return nil
}

// closeExports closes the references up to a cost. The caller holds s.mu.
func (s *stream) closeExports(endCost uint64) {
	for len(s.exports) > 0 && s.exports[0].endCost <= endCost {
		s.exports[0].close()
		s.exports[0], s.exports = streamExport{}, s.exports[1:]
	}
}

func (s *stream) onMessage(f *frame) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.receiveErr != nil {
		return nil
	}
	if unreported := s.receivedCost - s.reportedCost; unreported >= streamWindow {
		return fmt.Errorf("a stream got a message with %d bytes unconsumed, over its window of %d", unreported, streamWindow)
	}
	if s.queueStart > len(s.queue)/2 {
		remaining := copy(s.queue, s.queue[s.queueStart:])
		clear(s.queue[remaining:])
		s.queue, s.queueStart = s.queue[:remaining], 0
	}
	message := f.copyMessage(s.isPooled)
	s.queue = append(s.queue, message)
	s.receivedCost += getStreamCost(message.size())
	s.wakeReceiver()
	return nil
}

// receiveMessage returns the next message. If that cannot be decoded, the error has invalidCode. Any error is final.
func receiveMessage[T any](s *stream, f *format, invalidCode Code) (message T, err error) {
	s.receiveMu.Lock()
	defer s.receiveMu.Unlock()
	received, err := s.takeMessage()
	if err != nil {
		return message, err
	}
	var p payload
	failure := s.receiveLimit.check(received.size())
	if failure == nil {
		p, failure = s.link.fetch(s.ctx, &received, s.isPooled)
	}
	if failure == nil {
		s.returnCredit(&received)
		message, err = decode[T](f, p)
	}
	if err != nil {
		failure = newError(invalidCode, "the %s cannot be decoded: %w", s.receiveLimit.what, err)
	}
	if failure != nil {
		return message, s.failReceive(failure)
	}
	return message, nil
}

func (s *stream) wakeReceiver() {
	select {
	case s.available <- struct{}{}:
	default:
	}
}

func (s *stream) takeMessage() (message inbound, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for s.queueStart == len(s.queue) {
		if s.receiveErr != nil {
			return message, s.receiveErr
		}
		s.mu.Unlock()
		// The end of s.ctx sets receiveErr.
		_, err := s.link.endpoint.AwaitChannel(context.Background(), s.available)
		s.mu.Lock()
		if err != nil {
			return message, convertWaitError(err)
		}
	}
	message, s.queue[s.queueStart] = s.queue[s.queueStart], inbound{}
	s.queueStart++
	return message, nil
}

// returnCredit reports a reference at once, so that its sender frees it, and other messages in batches.
func (s *stream) returnCredit(consumed *inbound) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.consumedCost += getStreamCost(consumed.size())
	if consumed.isReference() || s.consumedCost-s.reportedCost >= streamWindow/4 {
		s.reportedCost = s.consumedCost
		s.link.startFrame(frame{kind: creditFrame, id: s.id, value: s.consumedCost})
	}
}

// closeSend fails later sends with cause, unless they fail already. It returns their error.
func (s *stream) closeSend(cause error) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.sendErr == nil {
		s.sendErr = cause
	}
	s.sendable.Signal()
	return s.sendErr
}

// hasExports reports whether the peer has yet to consume a reference.
func (s *stream) hasExports() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.exports) > 0
}

// abortSend is closeSend, but also revokes the references that have been sent.
func (s *stream) abortSend(cause error) {
	_ = s.closeSend(cause)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closeExports(s.sentCost)
}

// closeReceive has receives fail with cause once the queue is empty, unless they have another error.
func (s *stream) closeReceive(cause error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.receiveErr == nil {
		s.receiveErr = cause
	}
	s.wakeReceiver()
}

// failReceive drops the queue, and has receives fail with cause, which it returns. That
// replaces an earlier io.EOF, which would hide the loss of the messages.
func (s *stream) failReceive(cause error) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, message := range s.queue[s.queueStart:] {
		message.buffer.Release()
	}
	s.queue, s.queueStart, s.receiveErr = nil, 0, cause
	s.wakeReceiver()
	return cause
}
