package main

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/weft/weft"
	"github.com/weft/weft/rpc"
)

const secret = "the secret of this test"

// startServer returns the address of a server that lasts as long as the test.
func startServer(t *testing.T) string {
	printed, out := io.Pipe()
	result := make(chan error)
	go func() {
		err := run(t.Context(), []string{"serve", "127.0.0.1:0"}, secret, nil, out)
		result <- errors.Join(err, out.Close())
	}()
	t.Cleanup(func() {
		if err := <-result; err != nil {
			t.Error(err)
		}
	})
	line, _ := bufio.NewReader(printed).ReadString('\n')
	return strings.TrimSpace(strings.TrimPrefix(line, "listening on"))
}

func TestCommands(t *testing.T) {
	address := startServer(t)
	for _, size := range []int{0, 64 << 10, 64<<10 + 1, 5 << 20, 3} {
		value := strings.Repeat("0123456", size)[:size]
		var got strings.Builder
		putErr := run(t.Context(), []string{"put", address, "name"}, secret, strings.NewReader(value), nil)
		getErr := run(t.Context(), []string{"get", address, "name"}, secret, nil, &got)
		if err := errors.Join(putErr, getErr); err != nil || got.String() != value {
			t.Errorf("put %d bytes, and got %d: %v", size, got.Len(), err)
		}
	}
	var names strings.Builder
	if err := run(t.Context(), []string{"list", address}, secret, nil, &names); err != nil || names.String() != "name\n" {
		t.Errorf("got the names %q, %v", names.String(), err)
	}
	if err := run(t.Context(), []string{"get", address, "other"}, secret, nil, nil); rpc.GetCode(err) != rpc.NotFound {
		t.Errorf("got %v, expected NotFound", err)
	}
	if err := run(t.Context(), []string{"get", address}, secret, nil, nil); !errors.Is(err, errUsage) {
		t.Errorf("got %v, expected the usage", err)
	}
}

func TestMain(m *testing.M) {
	if os.Getenv("KV_SECRET") == secret {
		main()
		return
	}
	m.Run()
}

func TestInterruptStopsAClientWaitingForInput(t *testing.T) {
	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Second)
	defer cancel()
	put := exec.CommandContext(ctx, os.Args[0], "put", startServer(t), "name")
	put.Env = append(put.Environ(), "KV_SECRET="+secret)
	in, err := put.StdinPipe()
	if err = cmp.Or(err, put.Start()); err != nil {
		t.Fatal(err)
	}
	// This is more than a pipe holds, so the client has begun to read.
	_, err = in.Write(make([]byte, 2<<20))
	if err = errors.Join(err, put.Process.Signal(os.Interrupt)); err != nil {
		t.Fatal(err)
	}
	if err := put.Wait(); fmt.Sprint(err) != "signal: interrupt" {
		t.Errorf("the client ended with %v", err)
	}
}

func TestAValueIsNeverTorn(t *testing.T) {
	const size = 1 << 20
	address := startServer(t)
	clients, ctx := errgroup.WithContext(t.Context())
	for i, transport := range []string{"auto", "auto", "tcp"} {
		clients.Go(func() error {
			endpoint, err := weft.Open(weft.WithSecret([]byte(secret)), weft.WithTransport(transport))
			if err != nil {
				return err
			}
			client, err := rpc.Dial(ctx, endpoint, address)
			for round := 0; round < 20 && err == nil; round++ {
				var value bytes.Buffer
				err = cmp.Or(put(ctx, client, "name", bytes.NewReader(bytes.Repeat([]byte{byte(3*round + i)}, size))),
					get(ctx, client, "name", &value))
				if err == nil && bytes.Count(value.Bytes(), value.Bytes()[:1]) != size {
					err = fmt.Errorf("round %d read a torn value", round)
				}
			}
			return errors.Join(err, endpoint.Close(context.WithoutCancel(ctx)))
		})
	}
	if err := clients.Wait(); err != nil {
		t.Fatal(err)
	}
}
