package weftnet_test

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"os"

	"github.com/weft/weft"
	"github.com/weft/weft/weftnet"
)

// The server and its client would usually be two programs, each with an endpoint.
func Example() {
	endpoint, err := weft.Open(weft.WithSecret([]byte(rand.Text())))
	if err != nil {
		log.Fatal(err)
	}
	listener, err := weftnet.Listen(endpoint, "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	server := http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprintln(w, "you asked for", r.URL.Path)
	})}
	go server.Serve(listener) //nolint:errcheck // it ends with Close

	client := http.Client{Transport: &http.Transport{
		DialContext: func(ctx context.Context, _, addr string) (net.Conn, error) {
			return weftnet.Dial(ctx, endpoint, addr)
		},
	}}
	response, err := client.Get("http://" + listener.Addr().String() + "/weft")
	if err != nil {
		log.Fatal(err)
	}
	_, err = io.Copy(os.Stdout, response.Body)
	if err := errors.Join(err, response.Body.Close(), server.Close(), endpoint.Close(context.Background())); err != nil {
		log.Fatal(err)
	}
	// Output: you asked for /weft
}
