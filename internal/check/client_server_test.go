package check

import (
	"context"
	"errors"
	"strings"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/weft/weft"
)

func TestChecksPassBetweenClientAndServer(t *testing.T) {
	for _, transport := range []string{"auto", "tls"} {
		t.Run(transport, func(t *testing.T) {
			open := func() *weft.Endpoint {
				e, err := weft.Open(weft.WithSecret([]byte("the secret of this test")), weft.WithTransport(transport))
				if err != nil {
					t.Fatal(err)
				}
				return e
			}
			server, client := open(), open()
			listener, err := server.Listen("127.0.0.1:0")
			if err != nil {
				t.Fatal(err)
			}
			var out strings.Builder
			ends, ctx := errgroup.WithContext(t.Context())
			for _, connect := range []func(context.Context) (*weft.Team, error){
				listener.Accept,
				func(ctx context.Context) (*weft.Team, error) { return client.Dial(ctx, listener.Addr().String()) },
			} {
				ends.Go(func() error {
					team, err := connect(ctx)
					if err != nil {
						return err
					}
					return errors.Join(Run(ctx, team, Config{Alltoall: DefaultAlltoall(), Atomics: DefaultAtomics()}, &out), team.Close(ctx))
				})
			}
			if err := errors.Join(ends.Wait(), client.Close(t.Context()), server.Close(t.Context())); err != nil {
				t.Fatalf("%v\n%s", err, &out)
			}
		})
	}
}
