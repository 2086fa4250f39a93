package weft_test

import (
	"bytes"
	"context"
	"errors"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/weft/weft"
)

// These tests compare the recipes of example_recipe_test.go with serial references.

func TestMultiReceivePacksEachSendersMessagesInOrder(t *testing.T) {
	runOnTransports(t, oneToNineRanks, func(r rank) {
		script := drawScript(r.Size())
		queue, waitForSends := r.startScript(script)
		for len(queue) > 0 {
			buffer, offset := make([]byte, 100<<10), 0
			ctx, cancel := context.WithCancel(r.ctx)
			err := receiveMany(ctx, r.Any(), buffer, 16<<10, func(status weft.Status, _ []byte) {
				position := slices.IndexFunc(queue, func(i int) bool { return script[i].From == status.From })
				index := queue[position]
				require(status.Tag == script[index].Tag && bytes.Equal(buffer[offset:][:status.Len], randomBytes(index, script[index].Size)),
					"got %+v, expected %+v", status, script[index])
				queue, offset = slices.Delete(queue, position, position+1), offset+status.Len
				if len(queue) == 0 {
					cancel()
				}
			})
			cancel()
			_, isTruncated := errors.AsType[*weft.TruncatedError](err)
			require(err == nil || isTruncated || len(queue) == 0, "%v", err)
		}
		waitForSends()
	})
}

// Each rank forwards the running sums of the previous one, once it has received enough of them.
func TestTriggeredSendsFollowTheirThresholds(t *testing.T) {
	runOnTransports(t, oneToNineRanks, func(r rank) {
		const length = 20
		thresholds := slices.Sorted(slices.Values(rapid.SliceOfN(rapid.IntRange(0, length), length, length).Example(r.Size())))
		received, sent := r.Endpoint().NewCounter(), r.Endpoint().NewCounter()
		inputs, outputs, expected := make([]int, length), make([]int, length), make([]int, length)
		sumFirst := func(values []int, count int) (sum int) {
			for _, value := range values[:count] {
				sum += value
			}
			return sum + 1
		}
		var triggers []trigger
		for i := range length {
			count := min(thresholds[i], i)
			expected[i] = sumFirst(expected, count)
			received.Track(weft.StartRecv(r.previous, 1, inputs[i:][:1]))
			triggers = append(triggers, trigger{uint64(count), func() weft.Request {
				outputs[i] = sumFirst(inputs, count)
				return weft.StartSend(r.next, 1, outputs[i:][:1])
			}})
		}
		requireNoError(errors.Join(runTriggers(r.ctx, received, sent, triggers...), received.Wait(r.ctx, length), sent.Wait(r.ctx, length)))
		require(slices.Equal(inputs, expected), "got %v, expected %v", inputs, expected)
	})
}
