package weftgrpc_test

import (
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"net"
	"net/url"
	"regexp"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	pb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"

	"github.com/weft/weft"
	"github.com/weft/weft/weftgrpc"
)

// testCredentials sends its token, and the arguments that it was given.
type testCredentials struct {
	token            string
	err              error
	requiresSecurity bool
}

var portPattern = regexp.MustCompile(`:\d+`)

func (c testCredentials) RequireTransportSecurity() bool { return c.requiresSecurity }

func (c testCredentials) GetRequestMetadata(ctx context.Context, audience ...string) (map[string]string, error) {
	info, _ := credentials.RequestInfoFromContext(ctx)
	uri := portPattern.ReplaceAllString(audience[0], ":PORT")
	return map[string]string{"Token": c.token, "audience": uri, "method": info.Method}, c.err
}

func TestPerRPCCredentials(t *testing.T) {
	all := []testCredentials{
		{token: "valid"}, {token: "not printable\n"}, {err: errors.New("no status")},
		{err: status.Error(codes.PermissionDenied, "allowed code")}, {err: status.Error(codes.NotFound, "restricted code")},
	}
	for _, ofConn := range all {
		compareWithGRPC(t, func(r *trial) {
			r.start(setup{credentials: ofConn, service: &testService{
				unary: func(ctx context.Context, _ *unaryRequest) (*unaryResponse, error) {
					r.atServer.record(metadata.FromIncomingContext(ctx))
					return nil, nil
				},
				duplex: func(stream duplexStream) error {
					r.atServer.record(metadata.FromIncomingContext(stream.Context()))
					return nil
				},
			}})
			for _, ofCall := range all {
				r.atClient.record(r.client.UnaryCall(r.ctx, nil, grpc.PerRPCCredentials(ofCall)))
			}
			stream, err := r.client.FullDuplexCall(metadata.AppendToOutgoingContext(r.ctx, "token", "of the context"))
			if err == nil {
				_, err = stream.Recv()
			}
			r.atClient.record(err)
		})
	}
}

const spiffeID = "spiffe://example.com/test"

// newTLSOption returns mutual TLS with one self-signed certificate for both ends.
func newTLSOption(t *testing.T) weft.Option {
	public, private, err := ed25519.GenerateKey(nil)
	requireNoError(t, err)
	id, err := url.Parse(spiffeID)
	requireNoError(t, err)
	template := &x509.Certificate{NotAfter: time.Now().Add(time.Hour), IPAddresses: []net.IP{{127, 0, 0, 1}}, URIs: []*url.URL{id}}
	encoded, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
	requireNoError(t, err)
	certificate, err := x509.ParseCertificate(encoded)
	requireNoError(t, err)
	roots := x509.NewCertPool()
	roots.AddCert(certificate)
	return weft.WithTLS(&tls.Config{
		Certificates: []tls.Certificate{{Certificate: [][]byte{encoded}, PrivateKey: private}},
		RootCAs:      roots, ClientCAs: roots, ClientAuth: tls.RequireAndVerifyClientCert,
	})
}

func TestPeerAndTransportSecurity(t *testing.T) {
	for authType, authentication := range map[string]weft.Option{"weft": withSecret, "tls": newTLSOption(t)} {
		for transport, isPrivate := range map[string]bool{"shm": true, "tls": true, "tcp": false} {
			t.Run(authType+" on "+transport, func(t *testing.T) {
				checkPeers(t, []weft.Option{authentication, weft.WithTransport(transport), weft.WithPlaintext()}, authType, isPrivate)
			})
		}
	}
}

func checkPeers(t *testing.T, endpointOptions []weft.Option, authType string, isPrivate bool) {
	ctx, clients := newContext(t), make(chan *peer.Peer, 2)
	conn := connect(t, &testService{duplex: echoDuplex, unary: func(ctx context.Context, _ *unaryRequest) (*unaryResponse, error) {
		client, _ := peer.FromContext(ctx)
		clients <- client
		return nil, nil
	}}, endpointOptions)
	var server peer.Peer
	_, err := pb.NewTestServiceClient(conn).UnaryCall(ctx, nil, grpc.Peer(&server))
	requireNoError(t, err)
	client := <-clients
	if client.Addr.String() != server.LocalAddr.String() || client.LocalAddr.String() != server.Addr.String() ||
		client.Addr.String() == server.Addr.String() {
		t.Errorf("the server has the peer %v, and the client %v", client, &server)
	}
	ofStream, _ := peer.FromContext(openDuplex(ctx, t, conn).Context())
	for _, p := range []*peer.Peer{client, &server, ofStream} {
		levelErr := credentials.CheckSecurityLevel(p.AuthInfo, credentials.PrivacyAndIntegrity)
		if p.AuthInfo.AuthType() != authType || (levelErr == nil) != isPrivate {
			t.Errorf("a peer has the AuthInfo %+v", p.AuthInfo)
		}
		if authType != "tls" {
			continue
		}
		if info := p.AuthInfo.(credentials.TLSInfo); len(info.State.VerifiedChains) != 1 || info.SPIFFEID.String() != spiffeID {
			t.Errorf("a peer has %d verified chains, and the SPIFFE id %v", len(info.State.VerifiedChains), info.SPIFFEID)
		}
	}

	secure := testCredentials{requiresSecurity: true}
	_, ofCallErr := pb.NewTestServiceClient(conn).UnaryCall(ctx, nil, grpc.PerRPCCredentials(secure))
	secureConn := dial(t, server.Addr.String(), endpointOptions, weftgrpc.WithPerRPCCredentials(secure))
	_, ofConnErr := pb.NewTestServiceClient(secureConn).UnaryCall(ctx, nil)
	expectedCode, expectedCallCount := codes.Unauthenticated, 0
	if isPrivate {
		expectedCode, expectedCallCount = codes.OK, 2
	}
	requireCode(t, ofCallErr, expectedCode)
	requireCode(t, ofConnErr, expectedCode)
	if len(clients) != expectedCallCount {
		t.Errorf("the server got %d calls with credentials, expected %d", len(clients), expectedCallCount)
	}
}
