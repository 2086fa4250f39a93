// Package identity authenticates peers that share a secret, by TLS or by HMAC.
package identity

import (
	"crypto/ed25519"
	"crypto/hkdf"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"math/big"
)

// ErrWrongSecret is wrapped by a handshake whose other side does not hold the secret.
var ErrWrongSecret = errors.New("the peer does not hold the same secret")

// ProofSize is the length of the result of ComputeProof.
const ProofSize = sha256.Size

// ComputeProof returns the HMAC-SHA256 of the formatted challenge. The challenge must include the
// sender's role and a value unique to the connection, so that a proof cannot be reflected or replayed.
func ComputeProof(secret []byte, format string, args ...any) []byte {
	mac := hmac.New(sha256.New, secret)
	fmt.Fprintf(mac, format, args...)
	return mac.Sum(nil)
}

// Config returns the configuration, for clients and servers alike, of a TLS 1.3
// handshake in which both sides must sign with the ed25519 key derived from
// secret. The client is the first to detect a mismatch, as ErrWrongSecret.
func Config(secret []byte) (*tls.Config, error) {
	seed, err := hkdf.Key(sha256.New, secret, nil, "weft tcp identity", ed25519.SeedSize)
	if err != nil {
		return nil, err
	}
	key := ed25519.NewKeyFromSeed(seed)
	public := key.Public().(ed25519.PublicKey)
	template := &x509.Certificate{SerialNumber: big.NewInt(1)}
	certificate, err := x509.CreateCertificate(rand.Reader, template, template, public, key)
	if err != nil {
		return nil, err
	}
	return &tls.Config{
		MinVersion:                  tls.VersionTLS13,
		Certificates:                []tls.Certificate{{Certificate: [][]byte{certificate}, PrivateKey: key}},
		ClientAuth:                  tls.RequireAnyClientCert,
		SessionTicketsDisabled:      true,
		DynamicRecordSizingDisabled: true,
		// The pinned key replaces host names and certificate authorities.
		InsecureSkipVerify: true,
		VerifyConnection: func(state tls.ConnectionState) error {
			if !public.Equal(state.PeerCertificates[0].PublicKey) {
				return ErrWrongSecret
			}
			return nil
		},
	}, nil
}
