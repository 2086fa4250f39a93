// Netrpc runs a service case of "weft bench" on the standard library's net/rpc, and prints the same JSON.
// It starts the server as a child process. All callers share one connection, as in weft.
//
//	netrpc [-transport shm|tcp|tls] [-case service] [-size 64] [-goroutines 1] [-round 20ms]
//
// For shm, the transport within a host, it uses a Unix socket.
package main

import (
	"crypto/rand"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"io"
	"net/rpc"
	"os"
	"os/exec"
	"time"

	"github.com/weft/weft/bench/internal/sockets"
	"github.com/weft/weft/internal/bench"
)

// A serverInfo is what the server prints for its client.
type serverInfo struct {
	sockets.Config
	Address string
}

func main() {
	c := bench.Case{Ranks: 2}
	transport := flag.String("transport", "shm", "shm, tcp or tls")
	flag.StringVar(&c.Benchmark, "case", "service", "the name of a service case")
	flag.IntVar(&c.Bytes, "size", 64, "the size of a request in bytes")
	flag.IntVar(&c.Goroutines, "goroutines", 1, "the number of callers; 0 for the service-cpu cases")
	roundTime := flag.Duration("round", bench.RoundTime, "the minimum time of a round")
	isServer := flag.Bool("serve", false, "be the server")
	flag.Parse()

	err := validate(*transport, c)
	if err == nil && *isServer {
		err = runServer(*transport)
	} else if err == nil {
		err = runClient(c, *roundTime)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "netrpc:", err)
		os.Exit(1)
	}
}

func validate(transport string, c bench.Case) error {
	if err := sockets.ValidateTransport(transport); err != nil {
		return err
	}
	if !c.IsService() {
		return fmt.Errorf("%q is not a service case", c.Benchmark)
	}
	cases, err := bench.Plan([]string{c.Benchmark}, []int{c.Bytes})
	if err == nil && cases[0].Goroutines > 0 {
		_, err = bench.WithGoroutines(cases, []int{c.Goroutines})
	}
	return err
}

type echoService struct{}

// Echo is the method that the client calls.
func (echoService) Echo(request []byte, response *[]byte) error {
	*response = request
	return bench.ServeEcho(request)
}

// runServer serves until its standard input closes, so that it never outlives the client.
func runServer(transport string) error {
	directory, err := os.MkdirTemp("", "netrpc")
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(directory) }()
	config := sockets.Config{Transport: transport, Directory: directory, Secret: []byte(rand.Text())}
	listener, err := config.Listen()
	if err != nil {
		return err
	}
	info := serverInfo{config, listener.Addr().String()}
	if err := errors.Join(rpc.RegisterName("Service", echoService{}), json.NewEncoder(os.Stdout).Encode(info)); err != nil {
		return err
	}
	go rpc.Accept(listener)
	_, err = io.Copy(io.Discard, os.Stdin)
	return err
}

func runClient(c bench.Case, roundTime time.Duration) (err error) {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	server := exec.Command(self, append([]string{"-serve"}, os.Args[1:]...)...)
	server.Stderr = os.Stderr
	serverInput, inputErr := server.StdinPipe()
	serverOutput, outputErr := server.StdoutPipe()
	if err := errors.Join(inputErr, outputErr, server.Start()); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, serverInput.Close(), server.Wait()) }()
	var info serverInfo
	if err := json.NewDecoder(serverOutput).Decode(&info); err != nil {
		return fmt.Errorf("reading the server's address: %w", err)
	}
	conn, err := info.Dial(info.Address)
	if err != nil {
		return err
	}
	client := rpc.NewClient(conn)
	result, err := bench.TimeEcho(c, roundTime, func() bench.EchoFunc {
		var response []byte // gob reuses its capacity
		return func(request []byte) ([]byte, error) {
			err := client.Call("Service.Echo", request, &response)
			return response, err
		}
	})
	if err := errors.Join(err, client.Close()); err != nil {
		return err
	}
	return bench.Printer{Output: os.Stdout, JSON: true}.Print(result)
}
