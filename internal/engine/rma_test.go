package engine

import (
	"context"
	"errors"
	"log/slog"
	"strings"
	"testing"

	"github.com/weft/weft/internal/memory"
	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/internal/wire"
)

// mockNIC is a transport.RMA whose operations end when the test says so. The engine lock guards it.
type mockNIC struct {
	e        *Engine
	member   *Member
	sent     map[wire.Kind]int
	started  []transport.RMAOp
	startErr error
	// endedContext and endedErr are the next result of PollRMA.
	endedContext uint64
	endedErr     error
}

// newMockNIC connects an engine to a peer that never responds.
func newMockNIC(t *testing.T) *mockNIC {
	n := &mockNIC{sent: map[wire.Kind]int{}}
	n.e = newEngineWithStoppingPeer(t, &stoppingPeer{onSend: func(h wire.Header, _ []byte) { n.sent[h.Kind()]++ }})
	n.member = n.e.World().Member(1)
	if err := n.member.Send(t.Context(), wire.TaggedChannel, 0, nil, 0, false); err != nil {
		t.Fatal(err)
	}
	n.e.RunLocked(func() { n.member.conn.rma = &offloadState{link: n} })
	return n
}

func (n *mockNIC) RMAFeatures() transport.RMAFeatures { return transport.RMAFeatures{} }
func (n *mockNIC) CancelRMA(uint64)                   {}

func (n *mockNIC) StartRMA(request transport.RMAOp) error {
	if n.startErr == nil {
		n.started = append(n.started, request)
	}
	return n.startErr
}

func (n *mockNIC) PollRMA() (context uint64, err error) {
	context, n.endedContext = n.endedContext, 0
	return context, n.endedErr
}

func (n *mockNIC) receiveFrame(kind wire.Kind, word uint64, body []byte) {
	n.e.RunLocked(func() { n.e.dispatchFrame(n.member.conn, newHeader(kind, wire.ControlChannel, 0, word), body) })
}

func (n *mockNIC) failOperation(index int, err error) {
	n.e.RunLocked(func() { n.endedContext, n.endedErr = n.started[index].Context, err })
	n.receiveFrame(wire.RMACompletion, 0, nil)
}

func (n *mockNIC) countSent(kind wire.Kind) (count int) {
	n.e.RunLocked(func() { count = n.sent[kind] })
	return count
}

func (n *mockNIC) startPut(key uint64) Request {
	return n.member.StartPut(Location{Key: key, Offset: 5, Flags: memory.RemoteKeyOnRequest}, []byte{1}, false, nil)
}

func TestARemoteKeyIsRequestedOnceAndAgainAfterAFailure(t *testing.T) {
	const key, remoteKey, base = 7, 0xabcd << 48, 4096
	n := newMockNIC(t)
	requireCounts := func(step string, requests, messages, offloads int) {
		t.Helper()
		if actual := [...]int{n.countSent(wire.RemoteKeyRequest), n.countSent(wire.Put), len(n.started)}; actual !=
			[...]int{requests, messages, offloads} {
			t.Fatalf("%s: the key requests, messages and RMA operations are %v, expected %d, %d and %d",
				step, actual, requests, messages, offloads)
		}
	}
	n.startPut(key)
	n.startPut(key)
	requireCounts("before the response", 1, 2, 0)
	n.receiveFrame(wire.RemoteKey, key, memory.AppendRegions(nil, []memory.Region{{}, {NIC: 3, Address: base, RemoteKey: remoteKey}}))
	n.startPut(key)
	requireCounts("after the response", 1, 2, 1)
	expected := memory.Region{NIC: 3, Address: base + 5, RemoteKey: remoteKey}
	if actual, _ := n.started[0].Remote.Find(3); actual != expected {
		t.Errorf("the put went to %x, expected %x", actual, expected)
	}
	n.failOperation(0, errors.New("remote access error"))
	n.startPut(key)
	requireCounts("after a failure", 2, 4, 1)
	n.receiveFrame(wire.RemoteKey, key, nil)
	n.startPut(key)
	requireCounts("with no remote key", 2, 5, 1)
}

func TestRemoteKeysTakeBoundedMemory(t *testing.T) {
	n, response := newMockNIC(t), make([]byte, memory.EncodedRegionSize)
	for key := range uint64(2 * maxRemoteKeyRequests) {
		n.startPut(key).Cancel()
	}
	if count := n.countSent(wire.RemoteKeyRequest); count != maxRemoteKeyRequests {
		t.Errorf("%d requests are outstanding, expected %d", count, maxRemoteKeyRequests)
	}
	for key := range uint64(2 * maxCachedRemoteKeys) {
		n.receiveFrame(wire.RemoteKey, key, response)
		n.e.RunLocked(func() { n.e.resolveLocation(n.member.conn, Location{Key: ^key, Flags: memory.RemoteKeyOnRequest}) })
	}
	if count := len(n.member.conn.rma.remoteKeys.regions); count > maxCachedRemoteKeys || n.member.Err() != nil {
		t.Errorf("%d keys are cached, expected at most %d; the connection's error is %v", count, maxCachedRemoteKeys, n.member.Err())
	}
	for range maxRemoteKeyRequests + 1 {
		n.receiveFrame(wire.RemoteKey, 1, response)
	}
	if n.member.Err() == nil {
		t.Error("a remote key that was not requested was accepted")
	}
}

func TestEachCauseOfAFallbackToMessagesIsLoggedOnce(t *testing.T) {
	var output strings.Builder
	n := newMockNIC(t)
	n.e.RunLocked(func() { n.e.diagnostics.logs.handler = slog.NewTextHandler(&output, nil) })
	at, accessErr := Location{Regions: []memory.Region{{RemoteKey: 1}}}, errors.New("remote access error")
	n.member.StartGet(make([]byte, 1), at)
	n.failOperation(0, accessErr)
	for _, n.startErr = range []error{accessErr, errors.New("no queue pair"), transport.ErrDisconnected} {
		n.member.StartGet(make([]byte, 1), at)
		n.member.StartGet(make([]byte, 1), at)
	}
	n.e.waitForLogs(t.Context())
	for text, expected := range map[string]int{"level=WARN": 2, `peer="rank 1"`: 2, "remote access error": 1, "no queue pair": 1} {
		if strings.Count(output.String(), text) != expected {
			t.Errorf("expected %q %d times in:\n%s", text, expected, &output)
		}
	}
}

func TestAFlushInProgressReportsAGetThatItsIssuerCancels(t *testing.T) {
	markerIDs := make(chan uint64, 3)
	e := newEngineWithStoppingPeer(t, &stoppingPeer{onSend: func(h wire.Header, _ []byte) {
		if h.Kind() == wire.Flush {
			markerIDs <- h.Word
		}
	}})
	team, member := e.World(), e.World().Member(1)
	err := member.Send(t.Context(), wire.TaggedChannel, 0, nil, 0, false)
	if err = errors.Join(err, member.GetImplicit(t.Context(), make([]byte, 1), Location{Key: 1})); err != nil {
		t.Fatal(err)
	}
	results := make(chan error)
	flush := func() { results <- team.Flush(t.Context(), nil, ScopeAll) }
	go flush()
	response := newHeader(wire.Response, wire.ResponseChannel, 0, <-markerIDs)

	canceled, cancel := context.WithCancel(t.Context())
	cancel()
	if err := team.Flush(canceled, nil, ScopeAll); !errors.Is(err, context.Canceled) {
		t.Errorf("the issuer's Flush returned %v, expected context.Canceled", err)
	}
	e.RunLocked(func() { e.dispatchFrame(member.conn, response, nil) })
	if err := <-results; !errors.Is(err, ErrAborted) {
		t.Errorf("the Flush in progress returned %v, expected ErrAborted", err)
	}
	go flush()
	if err := errors.Join(<-results, team.Flush(t.Context(), nil, ScopeAll)); err != nil {
		t.Errorf("a later Flush returned %v", err)
	}
}
