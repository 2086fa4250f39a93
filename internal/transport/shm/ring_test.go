package shm

import (
	"bytes"
	"math"
	"runtime"
	"testing"

	"pgregory.net/rapid"

	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/internal/transport/transporttest"
	"github.com/weft/weft/internal/wire"
)

// newHeapLinks returns the ends of a link on the heap, where the race detector sees it.
// Its rings hold size bytes of frames, and can expand to three times that.
func newHeapLinks(size int) (a, b *ringLink) {
	forward, backward, buffers := make([]byte, controlSize+3*size), make([]byte, controlSize+3*size), new(bufferPool)
	a, b = newLink(backward, forward, controlSize+size, buffers), newLink(forward, backward, controlSize+size, buffers)
	a.doorbell, b.doorbell, a.readySet, b.readySet = -1, -1, new(readySet), new(readySet)
	return a, b
}

func newFrame(number, size int) (wire.Header, []byte) {
	// A body of ones would be parsed as a header if stale bytes were ever read.
	return wire.Header{Meta: wire.Meta(wire.Short, 0, 0), Word: uint64(number)}, bytes.Repeat([]byte{1 + byte(number%2)}, size)
}

// buildFrame is Send, but builds the body in the ring where the writer allows that.
func (w *writer) buildFrame(h wire.Header, body []byte) transport.SendResult {
	reserved, isFull := w.Reserve(len(body))
	switch {
	case isFull:
		return transport.WouldBlock
	case reserved == nil:
		return w.Send(h, body)
	}
	copy(reserved, body)
	w.Commit(h, len(body))
	return transport.Sent
}

func TestRingIsAQueue(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		size := rapid.IntRange(16, 64).Draw(t, "lines") * lineSize
		a, b := newHeapLinks(size)
		w, r := &a.writer, &b.reader
		// The count of bytes wraps during the test.
		w.base = math.MaxUint64 - uint64(size)
		r.base, w.cachedConsumed, *w.consumed = w.base, w.base, w.base
		var queued []int
		sent := 0
		t.Repeat(map[string]func(*rapid.T){
			"send": func(t *rapid.T) {
				length := rapid.OneOf(rapid.IntRange(0, size/4), rapid.IntRange(0, 2*size)).Draw(t, "length")
				isAsleep := len(queued) == 0 && b.Arm() != transport.NotArmed
				clear(a.readySet[:])
				send := w.Send
				if rapid.Bool().Draw(t, "isBuiltInPlace") {
					send = w.buildFrame
				}
				if send(newFrame(sent, length)) != transport.WouldBlock {
					queued = append(queued, length)
					sent++
				} else if isAsleep {
					t.Fatal("Send returned WouldBlock on an empty ring")
				}
				if isAsleep && *a.readySet == (readySet{}) {
					t.Fatal("a sleeping reader got no wakeup")
				}
				b.Disarm(false)
			},
			"expand": func(*rapid.T) {
				if w.tail > 0 {
					w.setSize(len(w.mapping))
				}
			},
			"shrink": func(*rapid.T) {
				if w.getSize() > w.initialSize {
					w.shrink()
				}
			},
			"receive": func(t *rapid.T) {
				h, body := r.Next()
				for attempt := 0; h.Kind() == wire.None && attempt < 100; attempt++ {
					w.Flush()
					h, body = r.Next()
				}
				expected, expectedBody := wire.Header{}, []byte(nil)
				if len(queued) > 0 {
					expected, expectedBody = newFrame(sent-len(queued), queued[0])
					queued = queued[1:]
				}
				if h != expected.WithSize(len(expectedBody)) || !bytes.Equal(body, expectedBody) {
					t.Fatalf("got %+v %v, expected %+v %v", h, body, expected, expectedBody)
				}
			},
		})
	})
}

func TestRingBetweenGoroutines(t *testing.T) {
	const frames, longest = 20000, 400
	w, r := newHeapLinks(2048)
	go func() {
		for i := range frames {
			send := w.Send
			if i%3 == 0 {
				send = w.buildFrame
			}
			for send(newFrame(i, i%longest)) == transport.WouldBlock {
				runtime.Gosched()
			}
		}
	}()
	for i := 0; i < frames; {
		h, body := r.Next()
		if h.Kind() == wire.None {
			runtime.Gosched()
			continue
		}
		if _, expected := newFrame(i, i%longest); h.Word != uint64(i) || !bytes.Equal(body, expected) {
			t.Fatalf("frame %d is %+v %v", i, h, body)
		}
		i++
	}
}

func TestHalvesRunConcurrentlyOnTheHeap(t *testing.T) {
	for _, size := range []int{4096, mediumRingSize} {
		a, b := newHeapLinks(size)
		transporttest.RunHalves(t, a, b)
	}
}

// A peer can write anything to the ring. That may fail the link, but must not crash the process.
func FuzzRingContents(f *testing.F) {
	h, body := newFrame(1, 20)
	f.Add(append(h.WithSize(len(body)).Append(make([]byte, controlSize)), body...))
	f.Add(wire.Header{Meta: uint64(wire.Wrap)}.Append(make([]byte, controlSize)))
	f.Add(wire.Header{Meta: uint64(wire.Fragment)}.WithSize(500).Append(make([]byte, controlSize)))
	f.Add(bytes.Repeat([]byte{0xfe}, 1000))
	f.Fuzz(func(t *testing.T, contents []byte) {
		memory := make([]byte, controlSize+1024)
		copy(memory, contents)
		l := newLink(memory, memory, len(memory), new(bufferPool))
		l.doorbell, l.readySet = -1, new(readySet)
		for i := range 100 {
			if h, body := l.Next(); len(body) != h.Size() || h.Kind() == wire.Wrap || h.Kind() == wire.Fragment {
				t.Fatalf("header %+v came with %d bytes", h, len(body))
			}
			l.Send(newFrame(i, 5*i))
		}
	})
}
