package device

import (
	"cmp"
	"errors"
	"io"
	"os"

	"golang.org/x/sys/unix"
)

// A message of one byte is the owner's own, and any other is part of an export.
const (
	recall = iota
	exportFailed
)

var (
	errRecalled     = errors.New("the owner has closed the segment")
	errExportFailed = errors.New("the owner's driver could not export all of the memory")
)

func sendMessage(lease *os.File, message []byte, fd int) error {
	var rights []byte
	if fd != NoDescriptor {
		rights = unix.UnixRights(fd)
	}
	socket, err := lease.SyscallConn()
	if err != nil {
		return err
	}
	waitErr := socket.Write(func(socketFD uintptr) bool {
		err = unix.Sendmsg(int(socketFD), message, rights, nil, unix.MSG_NOSIGNAL)
		return !errors.Is(err, unix.EAGAIN) && !errors.Is(err, unix.EINTR)
	})
	return cmp.Or(waitErr, err)
}

// leaseReader is the importer's end of a lease.
type leaseReader struct {
	lease  *os.File
	buffer [MaxMessageSize]byte
	// fd came with the latest message.
	fd int
	// end is set at the recall, or when the socket fails.
	end error
}

// receive is a Receiver.
func (r *leaseReader) receive() (message []byte, fd int, err error) {
	r.closeDescriptor()
	if r.end == nil {
		message, r.end = r.readMessage()
	}
	switch {
	case r.end != nil || len(message) > 1:
	case len(message) == 0:
		r.end = io.EOF
	case message[0] == exportFailed:
		return nil, NoDescriptor, errExportFailed
	default:
		r.end = errRecalled
	}
	return message, r.fd, r.end
}

func (r *leaseReader) readMessage() ([]byte, error) {
	socket, err := r.lease.SyscallConn()
	if err != nil {
		return nil, err
	}
	var size, rightsSize int
	rights := make([]byte, unix.CmsgSpace(4))
	waitErr := socket.Read(func(socketFD uintptr) bool {
		size, rightsSize, _, _, err = unix.Recvmsg(int(socketFD), r.buffer[:], rights, receiveFlags)
		return !errors.Is(err, unix.EAGAIN) && !errors.Is(err, unix.EINTR)
	})
	if err = cmp.Or(waitErr, err); err != nil {
		return nil, err
	}
	controlMessages, _ := unix.ParseSocketControlMessage(rights[:rightsSize]) // The kernel has written them.
	for i := range controlMessages {
		fds, _ := unix.ParseUnixRights(&controlMessages[i])
		for _, fd := range fds {
			r.closeDescriptor()
			r.fd = fd
		}
	}
	return r.buffer[:size], nil
}

func (r *leaseReader) closeDescriptor() {
	if r.fd != NoDescriptor {
		_ = unix.Close(r.fd) // Nothing was written to it.
		r.fd = NoDescriptor
	}
}

// waitForEnd discards messages until the recall, or until the owner exits.
func (r *leaseReader) waitForEnd() {
	for r.end == nil {
		_, _, _ = r.receive()
	}
	r.closeDescriptor()
}
