package rpc

import (
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"fmt"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/weft/weft"
)

func TestMetadata(t *testing.T) {
	runOnTransports(t, func(f *fixture) {
		client, method := f.dial(), NewMethod[Code, int]("metadata")
		f.server.Register(method, func(ctx context.Context, code Code) (int, error) {
			call := GetCall(ctx)
			err := errors.Join(call.AddHeader(call.Metadata()), call.AddTrailer(Metadata{"t": {"1"}}),
				call.AddTrailer(Metadata{"t": {"2"}}))
			if GetCode(call.AddTrailer(Metadata{"t": {strings.Repeat("v", MaxMetadataSize)}})) != ResourceExhausted || err != nil {
				return 0, fmt.Errorf("the limit on metadata is wrong: %w", err)
			}
			if code != OK {
				return 0, Errorf(code, "")
			}
			return 0, nil
		})
		for code, sent := range map[Code]Metadata{
			OK:       {"a": {"1", "", "\x00\xff"}, "": {}},
			NotFound: {"k": {strings.Repeat("v", MaxMetadataSize-17)}},
		} {
			var header, trailer Metadata
			_, err := client.CallWith(f.ctx, method, code, CallOptions{Metadata: sent, Header: &header, Trailer: &trailer})
			f.require(GetCode(err) == code && reflect.DeepEqual(header, sent) &&
				reflect.DeepEqual(trailer, Metadata{"t": {"1", "2"}}),
				"got %.100v, %v, %v", header, trailer, err)
		}
		_, err := client.CallWith(f.ctx, method, OK, CallOptions{Metadata: Metadata{"k": {strings.Repeat("v", MaxMetadataSize-16)}}})
		f.requireError(err, ResourceExhausted, "metadata has 32769 bytes")
		f.require(GetCall(f.ctx) == nil, "a context that is not a handler's has a call")
	})
}

func TestInterceptors(t *testing.T) {
	type userKey struct{}
	authorize := func(ctx context.Context, _ any, next func(context.Context) error) error {
		switch user := GetCall(ctx).Metadata().Get("user"); user {
		case "":
			return Errorf(Unauthenticated, "%s needs a user", GetCall(ctx).Method())
		case "skipped":
			return nil
		default:
			return next(context.WithValue(ctx, userKey{}, user))
		}
	}
	describe := func(ctx context.Context, request any, next func(context.Context) error) error {
		seen := fmt.Sprintf("%v %s", ctx.Value(userKey{}), request)
		return errors.Join(next(ctx), GetCall(ctx).AddTrailer(Metadata{"seen": {seen}}))
	}
	retryAsUser := func(ctx context.Context, call *ClientCall, next func(context.Context) error) error {
		if err := next(ctx); GetCode(err) != Unauthenticated {
			return err
		}
		call.Options.Metadata["user"] = []string{fmt.Sprintf("%s(%s)", call.Method, call.Request)}
		return next(ctx)
	}
	runOnTransports(t, func(f *fixture) {
		plain := f.dial()
		f.requireError(dropValue(plain.Call(f.ctx, echo, nil)), Unauthenticated, "test.Echo needs a user")
		f.requireError(dropValue(plain.CallWith(f.ctx, echo, nil, CallOptions{Metadata: Metadata{"user": {"skipped"}}})),
			Internal, "interceptor")
		f.registerEchoStream()
		f.requireError(dropValue(f.openEchoStream(f.ctx, plain).Recv()), Unauthenticated, "test.EchoStream")

		var trailer Metadata
		own := Metadata{}
		response, err := f.dial(WithClientInterceptors(retryAsUser)).CallWith(f.ctx, echo, []byte("x"),
			CallOptions{Metadata: own, Trailer: &trailer})
		f.require(string(response) == "x" && trailer.Get("seen") == "test.Echo(x) x" && len(own) == 0,
			"got %q, %v, %v", response, trailer, err)
	}, WithServerInterceptors(authorize, describe))
}

func newSelfSignedConfig(t *testing.T, name string) *tls.Config {
	public, key, keyErr := ed25519.GenerateKey(nil)
	template := &x509.Certificate{Subject: pkix.Name{CommonName: name}, NotAfter: time.Now().Add(time.Hour),
		DNSNames: []string{name}}
	der, createErr := x509.CreateCertificate(rand.Reader, template, template, public, key)
	leaf, parseErr := x509.ParseCertificate(der)
	if err := errors.Join(keyErr, createErr, parseErr); err != nil {
		t.Fatal(err)
	}
	config := &tls.Config{Certificates: []tls.Certificate{{Certificate: [][]byte{der}, PrivateKey: key}},
		RootCAs: x509.NewCertPool()}
	config.RootCAs.AddCert(leaf)
	return config
}

func TestHandlerSeesTheClientsAddressAndCertificate(t *testing.T) {
	t.Parallel()
	serverConfig, clientConfig := newSelfSignedConfig(t, "server"), newSelfSignedConfig(t, "client")
	serverConfig.ClientCAs, serverConfig.ClientAuth = clientConfig.RootCAs, tls.RequireAndVerifyClientCert
	clientConfig.RootCAs, clientConfig.ServerName = serverConfig.RootCAs, "server"
	for _, transport := range []string{"shm", "tcp"} {
		f := newFixture(t, []weft.Option{weft.WithTLS(serverConfig), weft.WithTransport(transport)})
		identify := NewMethod[struct{}, string]("identify")
		f.server.Register(identify, func(ctx context.Context, _ struct{}) (string, error) {
			peer := GetCall(ctx).Peer()
			return peer.TLS().VerifiedChains[0][0].Subject.CommonName + " at " + peer.Addr().String(), nil
		})
		f.options[0] = weft.WithTLS(clientConfig)
		client := f.dial()
		identity, err := client.Call(f.ctx, identify, struct{}{})
		expected := "client at " + f.endpoint.Stats().Peers[0].Address
		f.require(identity == expected, "got %q, %v; expected %q", identity, err, expected)
		f.require(client.endpoint.Stats().Peers[0].Address == f.address, "the client has %+v", client.endpoint.Stats().Peers)
	}
}

func TestStatsByMethod(t *testing.T) {
	runOnTransports(t, func(f *fixture) {
		const delay = 2 * time.Millisecond
		client, sleep := f.dial(), NewMethod[bool, int]("sleep")
		f.server.Register(sleep, func(_ context.Context, shouldFail bool) (int, error) {
			time.Sleep(delay)
			if shouldFail {
				return 0, errors.New("failed")
			}
			return 0, nil
		})
		for i := range 5 {
			_, _ = client.Call(f.ctx, sleep, i < 2)
		}
		_, _ = client.Call(f.ctx, NewMethod[int, int]("missing"), 0)
		called, served := client.endpoint.Stats().Called, f.endpoint.Stats().Served
		for _, stats := range []weft.CallStats{called["sleep"], served["sleep"]} {
			f.require(stats.Calls == 5 && stats.Errors == 2 && stats.Total >= 5*delay && stats.P50 >= delay &&
				stats.P99 >= stats.P50, "got %+v", stats)
		}
		f.require(called["missing"].Errors == 1 && len(served) == 1, "got %+v and %+v", called, served)
	})
}
