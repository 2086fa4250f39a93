package engine

import (
	"bytes"
	"errors"
	"testing"

	"github.com/weft/weft/internal/wire"
)

// Each frame responds to a get that was never made, and so causes a NACK.
func TestAPeerThatSendsButDoesNotReadIsDropped(t *testing.T) {
	const responseChannelWithMore, maxRepeats, notReading = byte(wire.ResponseChannel) | byte(wire.More>>8), 247, 192
	step := []byte{byte(wire.Response) - 1, responseChannelWithMore, 0, 0, 100, 0, 0, 0, 0, maxRepeats, notReading, 0}
	if err := runRecipe(t, bytes.Repeat(step, 200), true); !errors.Is(err, errControlQueueOverflow) {
		t.Errorf("the peer ended with %v", err)
	}
}
