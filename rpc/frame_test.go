package rpc

import (
	"bytes"
	"context"
	"encoding/binary"
	"reflect"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/weft/weft"
)

// rawPeer is one end of a connection, whose frames a test writes.
type rawPeer struct {
	*fixture
	link   link
	frames chan frame
}

func (f *fixture) newRawPeer(team *weft.Team, own, other weft.HandlerID, hasHandler bool) *rawPeer {
	p := &rawPeer{f, newLink(team, 1-team.Rank(), other), make(chan frame, 1<<12)}
	if hasHandler {
		team.Handle(own, func(m *weft.Message) {
			var received frame
			if received.parse(bytes.Clone(m.Header), bytes.Clone(m.Payload)) == nil && len(p.frames) < cap(p.frames) {
				p.frames <- received
			}
		})
	}
	return p
}

func (f *fixture) dialRaw(hasHandler bool) *rawPeer {
	team, err := f.openEndpoint().Dial(f.ctx, f.address)
	f.requireNoError(err)
	return f.newRawPeer(team, toClient, toServer, hasHandler)
}

func (p *rawPeer) send(f frame, method string) { _ = p.link.sendFrame(p.ctx, &f, method) }

// waitForFrame returns the text of the next frame of a kind.
func (p *rawPeer) waitForFrame(kind frameKind) string {
	p.Helper()
	for {
		if f := p.receive(p.frames); f.kind == kind {
			return string(f.message) + string(f.extension)
		}
	}
}

func newKey(size uint64) []byte {
	return binary.LittleEndian.AppendUint64(binary.LittleEndian.AppendUint64(bytes.Repeat([]byte{7}, 8), size),
		uint64(weft.Readable))
}

func TestMalformedRequestFailsItsCall(t *testing.T) {
	runOnTransports(t, func(f *fixture) {
		f.registerBlock()
		raw := f.dialRaw(true)
		for expected, open := range map[string]frame{
			"it has 3 bytes, expected 8":     {message: make([]byte, 3)},
			"extension is truncated":         {message: make([]byte, 8), extension: []byte{255, 255, 255, 255, 1}},
			"bytes after its last field":     {message: make([]byte, 8), extension: make([]byte, 21)},
			"not a multiple of 24":           {message: make([]byte, 8), extension: (&extension{keys: "key"}).encode()},
			"1099511627776 bytes, over the ": {flags: isReference, message: newKey(1 << 40)},
			"the key is revoked":             {flags: isReference, message: newKey(1 << 20)},
		} {
			open.kind, open.signature = openFrame, block.definition.signature
			raw.send(open, block.Name())
			text := raw.waitForFrame(endFrame)
			f.require(strings.Contains(text, expected), "got %q, expected %q", text, expected)
		}
	})
}

func TestProtocolViolationEndsOnlyItsConnection(t *testing.T) {
	openBlock := frame{kind: openFrame, signature: block.definition.signature, message: make([]byte, 8)}
	openStream := frame{kind: openFrame, signature: echoStream.definition.signature}
	names := map[uint32]string{openBlock.signature: block.Name(), openStream.signature: echoStream.Name()}
	runOnTransports(t, func(f *fixture) {
		f.registerBlock()
		f.server.RegisterStream(echoStream, func(ctx context.Context, _ *ServerStream[[]byte, []byte]) error {
			<-ctx.Done()
			return nil
		})
		client := f.dial()
		for expected, frames := range map[string][]frame{
			"unknown kind 99":         {{kind: 99}},
			"server got a frame":      {{kind: helloFrame}},
			"inline message of 65537": {{kind: openFrame, message: make([]byte, maxInlineSize+1)}},
			"has an extension of":     {{kind: openFrame, extension: make([]byte, 2*MaxMetadataSize)}},
			"reference of 1 bytes":    {{kind: openFrame, flags: isReference, message: []byte{1}}},
			"reference of 24 bytes":   {{kind: openFrame, flags: isReference, message: newKey(1 << 63)}},
			"over the limit of 1024":  {{kind: openFrame, id: defaultCallsPerClient}},
			"slot 0, which is in use": {openBlock, openBlock},
			"unary call got a frame":  {openBlock, {kind: messageFrame}},
			"credit 1, expected 0":    {openStream, {kind: creditFrame, value: 1}},
			"over its window": append([]frame{openStream},
				slices.Repeat([]frame{{kind: messageFrame, message: make([]byte, maxInlineSize)}}, 17)...),
			"header has 5 bytes":       nil,
			"protocol version 12336, ": nil,
		} {
			raw := f.dialRaw(true)
			for _, sent := range frames {
				raw.send(sent, names[sent.signature])
			}
			if frames == nil {
				length := map[bool]int{true: 5, false: frameHeaderSize}[strings.Contains(expected, "5 bytes")]
				f.requireNoError(raw.link.peer.Post(f.ctx, toServer, bytes.Repeat([]byte("0"), length)))
			}
			text := raw.waitForFrame(abortFrame)
			f.require(strings.Contains(text, expected), "got %q, expected %q", text, expected)
			f.receive(raw.link.peer.Done())
		}
		f.requireEcho(client)
	})
}

func TestInvalidResponseFailsItsCall(t *testing.T) {
	f := newFixture(t, []weft.Option{testSecret})
	listener, err := f.endpoint.Listen("127.0.0.1:0")
	f.requireNoError(err)
	client, err := NewClient(f.openEndpoint(), listener.Addr().String())
	f.requireNoError(err)
	defer func() { _ = client.Close(newCanceledContext()) }()
	for _, test := range []struct {
		response frame
		expected string
	}{
		{frame{kind: endFrame, extension: []byte{1}}, "truncated"},
		{frame{kind: messageFrame}, "unary call got a frame"},
		{frame{kind: abortFrame, message: []byte("the cause")}, "the cause"},
		{frame{kind: helloFrame}, "unexpected hello"},
		{frame{kind: endFrame, message: []byte{1}}, "it has 1 bytes, expected 8"},
	} {
		result := startBlock(f.ctx, client, 0)
		team, err := listener.Accept(f.ctx)
		f.requireNoError(err)
		raw := f.newRawPeer(team, toServer, toClient, true)
		raw.send(limits{1, 8}.newHello(), "")
		test.response.id = f.receive(raw.frames).id
		raw.send(frame{kind: endFrame, id: test.response.id + nextGeneration, message: make([]byte, 8)}, "")
		raw.send(test.response, "")
		f.requireError(f.receive(result), Internal, test.expected)
	}
}

func TestExtensionRoundTrip(t *testing.T) {
	metadata := rapid.Custom(func(t *rapid.T) Metadata {
		if m := rapid.MapOf(rapid.String(), rapid.SliceOf(rapid.String())).Draw(t, "metadata"); len(m) > 0 {
			return m
		}
		return nil
	})
	rapid.Check(t, func(t *rapid.T) {
		original := extension{
			metadata.Draw(t, "header"), metadata.Draw(t, "trailer"),
			strings.Repeat("k", weft.KeySize*rapid.IntRange(0, 2).Draw(t, "keys")),
			rapid.String().Draw(t, "message"), rapid.String().Draw(t, "details"),
		}
		encoded := string(original.encode())
		var parsed extension
		if err := parsed.parse(encoded); err != nil || !reflect.DeepEqual(parsed, original) {
			t.Fatalf("got %#v, %v; expected %#v", parsed, err, original)
		}
		if len(encoded) > 0 && parsed.parse(encoded[:rapid.IntRange(1, len(encoded)-1).Draw(t, "length")]) == nil {
			t.Fatal("a truncated extension was accepted")
		}
	})
}

func addFrameSeeds(f *testing.F) {
	x := extension{Metadata{"key": {"value"}}, Metadata{"trailer": nil}, string(newKey(9)), "message", "details"}
	for kind := openFrame; kind <= drainedFrame; kind++ {
		for _, seed := range []frame{
			{kind: kind, signature: echoStream.definition.signature, message: []byte("message"), extension: x.encode()},
			{kind: kind, id: 1, signature: echoStream.definition.signature, flags: isReference, message: newKey(1 << 20)},
		} {
			f.Add(seed.appendHeader(nil, echoStream.Name()), slices.Concat(seed.message, seed.extension))
		}
	}
}

func FuzzParseFrame(f *testing.F) {
	addFrameSeeds(f)
	f.Fuzz(func(t *testing.T, header, payload []byte) {
		var parsed frame
		if parsed.parse(header, payload) != nil {
			return
		}
		if !bytes.Equal(parsed.appendHeader(nil, string(parsed.method)), header) ||
			!bytes.Equal(slices.Concat(parsed.message, parsed.extension), payload) {
			t.Fatalf("the frame %+v is not encoded as it was parsed", parsed)
		}
		var first, second extension
		if first.parse(string(parsed.extension)) == nil &&
			(second.parse(string(first.encode())) != nil || !reflect.DeepEqual(first, second)) {
			t.Fatalf("the extension %+v became %+v", first, second)
		}
	})
}

// FuzzServer sends a frame on a connection that has an open stream. The server must still serve that connection, or say why not.
func FuzzServer(f *testing.F) {
	addFrameSeeds(f)
	f.Fuzz(func(t *testing.T, header, payload []byte) {
		fixture := newFixture(t, []weft.Option{testSecret, weft.WithTransport("tcp")}, WithMaxRequestSize(1<<20))
		fixture.registerEchoStream()
		raw := fixture.dialRaw(true)
		raw.send(frame{kind: openFrame, signature: echoStream.definition.signature}, echoStream.Name())
		_ = raw.link.peer.Post(fixture.ctx, toServer, header[:min(len(header), weft.MaxHeader)], payload)
		const probeID = defaultCallsPerClient - 1 + 99*nextGeneration
		raw.send(frame{kind: openFrame, id: probeID, signature: echo.definition.signature}, echo.Name())
		for len(header) == 0 || frameKind(header[0]) != abortFrame {
			if response := fixture.receive(raw.frames); response.id == probeID || response.kind == abortFrame {
				return
			}
		}
	})
}
