package transport

import (
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
)

// maxStepSize bounds the JSON text of a step.
const maxStepSize = 64 << 10

// StepError is a failure that both ends of a handshake know of. They are still synchronized, and can try something else.
type StepError struct{ error }

// step is what each end sends at each step of a provider's handshake, as JSON after its length in 32 bits.
type step[T any] struct {
	Message T
	// Error says why the step failed at the sender.
	Error string
}

// ExchangeStep sends local, with the text of stepErr, and returns the peer's message. If the step
// has failed at either end, the error is a StepError.
func ExchangeStep[T any](s io.ReadWriter, local T, stepErr error) (peer T, err error) {
	sent, received := step[T]{Message: local}, step[T]{}
	if stepErr != nil {
		sent.Error = stepErr.Error()
	}
	text, err := json.Marshal(sent)
	if err == nil {
		_, err = s.Write(append(binary.LittleEndian.AppendUint32(nil, uint32(len(text))), text...))
	}
	if err == nil {
		err = readStep(s, &received)
	}
	switch {
	case err != nil:
	case stepErr != nil:
		err = StepError{stepErr}
	case received.Error != "":
		err = StepError{fmt.Errorf("at the peer: %s", received.Error)}
	}
	return received.Message, err
}

func readStep(r io.Reader, step any) error {
	var size uint32
	if err := binary.Read(r, binary.LittleEndian, &size); err != nil {
		return err
	}
	if size > maxStepSize {
		return fmt.Errorf("the peer's handshake message of %d bytes is over the limit of %d", size, maxStepSize)
	}
	text := make([]byte, size)
	if _, err := io.ReadFull(r, text); err != nil {
		return err
	}
	return json.Unmarshal(text, step)
}
