package main

import (
	"bufio"
	"errors"
	"io"
	"strings"
	"testing"

	"github.com/weft/weft"
	"github.com/weft/weft/rpc"
)

const secret = "the secret of this test"

// startDecode returns the address of a decode process that lasts as long as the test.
func startDecode(t *testing.T) string {
	printed, out := io.Pipe()
	result := make(chan error)
	go func() {
		err := run(t.Context(), []string{"decode", "127.0.0.1:0"}, secret, out)
		result <- errors.Join(err, out.Close())
	}()
	t.Cleanup(func() {
		if err := <-result; err != nil {
			t.Error(err)
		}
	})
	line, _ := bufio.NewReader(printed).ReadString('\n')
	_, address, _ := strings.Cut(strings.TrimSpace(line), "listening on ")
	return address
}

func TestHandoff(t *testing.T) {
	var out strings.Builder
	if err := run(t.Context(), []string{"prefill", startDecode(t)}, secret, &out); err != nil ||
		!strings.Contains(out.String(), "8388608 bytes verified") {
		t.Errorf("got %q and %v", out.String(), err)
	}
}

func TestWrongPageIsDetected(t *testing.T) {
	endpoint, err := weft.Open(weft.WithSecret([]byte(secret)))
	if err != nil {
		t.Fatal(err)
	}
	p, poolErr := newPool(endpoint)
	client, err := rpc.Dial(t.Context(), endpoint, startDecode(t))
	if err := errors.Join(poolErr, err); err != nil {
		t.Fatal(err)
	}
	_, err = handOff(t.Context(), client, p, func(layer, index int) []byte { return computePage(min(layer, layerCount-2), index) })
	if rpc.GetCode(err) != rpc.DataLoss || !strings.Contains(err.Error(), "page 0 of layer 7") {
		t.Errorf("got %v", err)
	}
	if err := errors.Join(client.Close(t.Context()), endpoint.Close(t.Context())); err != nil {
		t.Error(err)
	}
}
