package shm

import (
	"context"
	"crypto/hmac"
	"crypto/rand"
	"errors"
	"io"
	"net"
	"os"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weft/weft/internal/identity"
	"github.com/weft/weft/internal/memory"
	"github.com/weft/weft/internal/transport"
)

// Transport is the transport.Transport named "shm". One value serves one endpoint.
type Transport struct {
	links          *linkSet
	expansionLimit int
	budget         budget
	buffers        bufferPool
	closeOnce      sync.Once
}

// New returns a transport whose rings expand by at most expansionLimit bytes in all, or why this process cannot share memory.
func New(expansionLimit int) (*Transport, error) {
	if err := memory.CanShare(); err != nil {
		return nil, transport.NotPresentError{Cause: err}
	}
	// This detects a file size limit that is too low.
	file, err := newSparseFile(2 * largeRingSize)
	if err == nil {
		err = file.Close()
	}
	if err != nil {
		return nil, err
	}
	links, err := newLinkSet()
	if err != nil {
		return nil, err
	}
	return &Transport{links: links, expansionLimit: expansionLimit, budget: newBudget(1, expansionLimit)}, nil
}

// SetLocalRankCount sizes the rings for count ranks on this host. It must precede the first link.
func (t *Transport) SetLocalRankCount(count int) { t.budget = newBudget(count, t.expansionLimit) }

// Close frees the transport. Every link must be closed first. Later calls do nothing.
func (t *Transport) Close() (err error) {
	t.closeOnce.Do(func() { err = t.links.close() })
	return err
}

// Listen implements transport.Transport. The socket is abstract, so it leaves no file.
func (*Transport) Listen() (net.Listener, error) {
	return net.ListenUnix("unix", &net.UnixAddr{Name: "@weft-" + rand.Text()})
}

// Connect implements transport.Transport.
func (*Transport) Connect(ctx context.Context, address string) (net.Conn, error) {
	const retryInterval = 5 * time.Millisecond
	for {
		// Unlike TCP, a Unix socket does not wait for space in the listener's backlog.
		conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: address})
		if !errors.Is(err, syscall.EAGAIN) {
			return conn, err
		}
		select {
		case <-ctx.Done():
			return nil, ctx.Err()
		case <-time.After(retryInterval):
		}
	}
}

const nonceSize = 32

// Authenticate implements transport.Transport by challenge and response with
// HMAC-SHA256. Each proof covers its sender's role, both nonces and the
// listener's address, so it cannot be reflected, replayed or relayed.
func (t *Transport) Authenticate(conn net.Conn, secret []byte, isDialer bool) (transport.Session, error) {
	listener := conn.LocalAddr()
	if isDialer {
		listener = conn.RemoteAddr()
	}
	var nonces [2 * nonceSize]byte
	localNonce, peerNonce := nonces[:nonceSize], nonces[nonceSize:]
	if !isDialer {
		localNonce, peerNonce = peerNonce, localNonce
	}
	_, _ = rand.Read(localNonce) // never fails
	if err := exchangeBytes(conn, localNonce, peerNonce); err != nil {
		return nil, err
	}
	computeProof := func(byDialer bool) []byte {
		return identity.ComputeProof(secret, "weft shm %t %x %s", byDialer, nonces, listener)
	}
	peerProof := make([]byte, identity.ProofSize)
	if err := exchangeBytes(conn, computeProof(isDialer), peerProof); err != nil {
		return nil, err
	}
	if !hmac.Equal(peerProof, computeProof(!isDialer)) {
		return nil, identity.ErrWrongSecret
	}
	return session{conn.(*net.UnixConn), isDialer, t}, nil
}

func exchangeBytes(conn net.Conn, out, in []byte) error {
	if _, err := conn.Write(out); err != nil {
		return err
	}
	_, err := io.ReadFull(conn, in)
	return err
}

type session struct {
	*net.UnixConn
	isDialer  bool
	transport *Transport
}

// SendFile implements transport.FileSession.
func (s session) SendFile(file *os.File) error {
	raw, err := file.SyscallConn()
	if err != nil {
		return err
	}
	// Control keeps the descriptor open even if the file's owner closes it now.
	controlErr := raw.Control(func(fd uintptr) {
		_, _, err = s.WriteMsgUnix([]byte{0}, unix.UnixRights(int(fd)), nil)
	})
	return errors.Join(controlErr, err)
}

// ReceiveFile implements transport.FileSession.
func (s session) ReceiveFile() (*os.File, error) {
	control := make([]byte, unix.CmsgSpace(4))
	n, controlLen, flags, _, err := s.ReadMsgUnix(make([]byte, 1), control)
	switch {
	case err != nil:
		return nil, err
	case n == 0:
		return nil, io.EOF
	case controlLen == 0 && flags&unix.MSG_CTRUNC != 0:
		// MSG_CTRUNC means that the kernel could not install the descriptor.
		return nil, os.NewSyscallError("recvmsg", unix.EMFILE)
	}
	var fds []int
	messages, err := unix.ParseSocketControlMessage(control[:controlLen])
	if err == nil && len(messages) == 1 {
		fds, err = unix.ParseUnixRights(&messages[0])
	}
	if len(fds) != 1 {
		for _, fd := range fds {
			err = errors.Join(err, unix.Close(fd))
		}
		return nil, errors.Join(errors.New("the peer did not send one memory file"), err)
	}
	return os.NewFile(uintptr(fds[0]), "weft"), nil
}
