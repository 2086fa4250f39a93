package weftgrpc

import (
	"context"
	"crypto/x509"
	"net/url"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"

	"github.com/weft/weft"
)

// secretInfo is the credentials.AuthInfo of a peer that only weft.WithSecret has authenticated.
type secretInfo struct{ credentials.CommonAuthInfo }

func (secretInfo) AuthType() string { return "weft" }

func describePeer(p *weft.Peer) *peer.Peer {
	// The transport decides, since a connection can continue in plaintext after its TLS handshake.
	common := credentials.CommonAuthInfo{SecurityLevel: credentials.NoSecurity}
	if transport := p.Stats().Transport; transport == "tls" || transport == "shm" {
		common.SecurityLevel = credentials.PrivacyAndIntegrity
	}
	described := &peer.Peer{Addr: p.Addr(), LocalAddr: p.LocalAddr(), AuthInfo: secretInfo{common}}
	if state := p.TLS(); state != nil {
		described.AuthInfo = credentials.TLSInfo{State: *state, CommonAuthInfo: common, SPIFFEID: findSPIFFEID(state.PeerCertificates)}
	}
	return described
}

// findSPIFFEID returns the identity of a chain whose leaf is an X.509 SVID, or nil.
func findSPIFFEID(chain []*x509.Certificate) *url.URL {
	const maxLength, maxDomainLength = 2048, 255
	if len(chain) == 0 || len(chain[0].URIs) != 1 {
		return nil
	}
	id := chain[0].URIs[0]
	if id.Scheme != "spiffe" || id.User.Username() != "" || id.Host == "" || id.Path == "" ||
		len(id.Host) > maxDomainLength || len(id.String()) > maxLength {
		return nil
	}
	return id
}

// credentialSource is per-RPC credentials, and the code for their errors that have none.
type credentialSource struct {
	credentials.PerRPCCredentials
	errorCode codes.Code
}

// loadCredentials returns the metadata of sources for a call of method on server, which was dialed at address.
func loadCredentials(ctx context.Context, sources []credentialSource, server *weft.Peer, address, method string) (metadata.MD, error) {
	if len(sources) == 0 {
		return nil, nil
	}
	authInfo := describePeer(server).AuthInfo
	ctx = credentials.NewContextWithRequestInfo(ctx, credentials.RequestInfo{Method: method, AuthInfo: authInfo})
	service, _, _ := strings.CutLast(method, "/")
	audience := "https://" + strings.TrimSuffix(address, ":443") + service
	md := metadata.MD{}
	for _, source := range sources {
		if source.RequireTransportSecurity() && credentials.CheckSecurityLevel(authInfo, credentials.PrivacyAndIntegrity) != nil {
			return nil, status.Errorf(codes.Unauthenticated,
				"weftgrpc: the credentials require transport security, and the transport %q is not encrypted", server.Stats().Transport)
		}
		values, err := source.GetRequestMetadata(ctx, audience)
		if err != nil {
			return nil, source.convertError(err)
		}
		for key, value := range values {
			md.Append(key, value)
		}
		if err := validateMetadata(md); err != nil {
			return nil, err
		}
	}
	return md, nil
}

func (s credentialSource) convertError(err error) error {
	given, hasStatus := status.FromError(err)
	if !hasStatus {
		return status.Errorf(s.errorCode, "weftgrpc: the per-RPC credentials failed: %v", err)
	}
	switch given.Code() {
	// gRFC A54 reserves these codes for handlers.
	case codes.OK, codes.InvalidArgument, codes.NotFound, codes.AlreadyExists, codes.FailedPrecondition, codes.Aborted,
		codes.OutOfRange, codes.DataLoss:
		return status.Errorf(codes.Internal, "weftgrpc: the per-RPC credentials failed with a code that they may not use: %v", err)
	}
	return err
}
