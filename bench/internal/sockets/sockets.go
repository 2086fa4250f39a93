// Package sockets gives the libraries that weft is compared with the equivalent of each of its transports.
package sockets

import (
	"crypto/tls"
	"fmt"
	"net"
	"path/filepath"

	"github.com/weft/weft/internal/identity"
)

// The transports. For SHM, the one within a host, a peer has a Unix socket.
const (
	SHM = "shm"
	TCP = "tcp"
	TLS = "tls"
)

// LoopbackAddress makes a listener take any free port of the loopback interface.
const LoopbackAddress = "127.0.0.1:0"

// Titles has the name of each transport in a table.
var Titles = map[string]string{SHM: "Shared memory", TCP: "TCP on loopback", TLS: "TLS on loopback"}

// ValidateTransport returns an error unless name is a transport.
func ValidateTransport(name string) error {
	if Titles[name] == "" {
		return fmt.Errorf("unknown transport %q: expected shm, tcp or tls", name)
	}
	return nil
}

// A Config is what a server and its clients must agree on.
type Config struct {
	Transport string
	// Directory holds the Unix socket.
	Directory string
	Secret    []byte
}

// GetNetwork returns the transport's network, as package net names it.
func (c Config) GetNetwork() string {
	if c.Transport == SHM {
		return "unix"
	}
	return "tcp"
}

// NewTLSConfig returns the TLS configuration that weft derives from the secret, or nil for a plaintext transport.
func (c Config) NewTLSConfig() (*tls.Config, error) {
	if c.Transport != TLS {
		return nil, nil
	}
	return identity.Config(c.Secret)
}

// ListenPlaintext is Listen for a library that adds TLS itself.
func (c Config) ListenPlaintext() (net.Listener, error) {
	if c.Transport == SHM {
		return net.Listen("unix", filepath.Join(c.Directory, "socket"))
	}
	return net.Listen("tcp", LoopbackAddress)
}

// Listen returns a listener that only this host can reach.
func (c Config) Listen() (net.Listener, error) {
	tlsConfig, err := c.NewTLSConfig()
	if err != nil {
		return nil, err
	}
	listener, err := c.ListenPlaintext()
	if err != nil || tlsConfig == nil {
		return listener, err
	}
	return tls.NewListener(listener, tlsConfig), nil
}

// Dial connects to the address of a listener.
func (c Config) Dial(address string) (net.Conn, error) {
	tlsConfig, err := c.NewTLSConfig()
	if err != nil {
		return nil, err
	}
	if tlsConfig == nil {
		return net.Dial(c.GetNetwork(), address)
	}
	return tls.Dial(c.GetNetwork(), address, tlsConfig)
}
