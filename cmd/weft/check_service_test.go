package main

import (
	"bufio"
	"strings"
	"testing"
)

const checkSecret = "WEFT_SECRET=the secret of the check tests"

// runCheckPair runs "weft check" as a server and as its client.
func runCheckPair(t *testing.T, serverArguments, clientArguments string) (server, client jobResult) {
	serverJob := newJob(t, strings.Fields("check --listen 127.0.0.1:0 "+serverArguments)...)
	logReader, logWriter := serverJob.newPipe()
	serverJob.Env, serverJob.Stderr = append(serverJob.Env, checkSecret), logWriter
	serverJob.start()
	_ = logWriter.Close()
	line, err := bufio.NewReader(logReader).ReadString('\n')
	address, isListening := strings.CutPrefix(line, "listening at ")
	if !isListening {
		t.Fatalf("the server wrote %q, %v", line, err)
	}
	clientJob := newJob(t, strings.Fields("check --dial "+address+clientArguments)...)
	clientJob.Env = append(clientJob.Env, checkSecret)
	client = clientJob.run()
	return serverJob.wait(), client
}

func TestCheckBetweenAClientAndAServer(t *testing.T) {
	t.Parallel()
	const arguments = "atomics -o sum -z int64 --transport tcp"
	server, client := runCheckPair(t, arguments+" --seed 5", arguments)
	client.expectLines(t, "passed")
	if server.status != 0 || !strings.HasPrefix(server.stdout, "ranks 2, seed 5") || !strings.HasSuffix(server.stdout, "passed\n") {
		t.Errorf("the server ended with %v", server)
	}
	server, client = runCheckPair(t, "atomics", "am")
	client.expectFailure(t, 2, `runs "check am", but the other runs "check atomics"`)
	if server.status != 2 {
		t.Errorf("the server ended with %v", server)
	}
	runWeft(t, "check", "--dial", "127.0.0.1:1").expectFailure(t, 2, "WEFT_SECRET")
}
