package engine

import (
	"slices"
	"testing"
	"time"
)

func TestASlowFloodDoesNotDelayAnotherPeer(t *testing.T) {
	const floodLength, lightSentAt = 200, 10
	// A handler that has GetBuffer takes its messages from a queue.
	for _, getBuffer := range []func(int, []byte, int) []byte{nil, func(int, []byte, int) []byte { return nil }} {
		e, links := newEngineWithPausingLinks(t)
		flood, light := newAMFrame(1, 1), newAMFrame(2, 1)
		floodCount, floodCountAtLight := 0, make(chan int, 1)
		e.World().Handle(1, &Handler{GetBuffer: getBuffer, Run: func(_ HandlerCall, from int, _, _ []byte) {
			if from == 2 {
				floodCountAtLight <- floodCount
				return
			}
			time.Sleep(4 * handlerQuantum)
			floodCount++
			if floodCount == lightSentAt {
				links[2].deliver(light)
			}
		}})
		links[1].deliver(slices.Repeat([]frame{flood}, floodLength)...)
		if delay := <-floodCountAtLight - lightSentAt; delay > 2*initialBatchSize {
			t.Errorf("the message waited for %d handlers of the flood", delay)
		}
	}
}
