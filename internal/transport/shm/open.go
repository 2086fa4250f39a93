package shm

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"

	"golang.org/x/sys/unix"

	"github.com/weft/weft/internal/memory"
	"github.com/weft/weft/internal/transport"
)

// Open implements transport.Session. The dialer sends the file of its ready set. The listener sends its status and, on
// success, the ring sizes, the ring file and the file of its own ready set. The dialer then sends its status, so that each
// end learns of a failure at the other. The ring file has two rings, of which the first carries the dialer's frames.
func (s session) Open() (transport.Link, error) {
	if s.isDialer {
		return s.openAsDialer()
	}
	return s.openAsListener()
}

func (s session) openAsListener() (transport.Link, error) {
	readyFile, err := s.ReceiveFile()
	if err != nil {
		return nil, s.reportReceiveError(err)
	}
	defer readyFile.Close() //nolint:errcheck // nothing was written through it
	sizes := s.transport.budget.sizes
	ringFile, err := newRingFile(sizes)
	if err != nil {
		return nil, s.sendStatus(err)
	}
	defer ringFile.Close() //nolint:errcheck // nothing was written through it
	link, err := s.mapLink(sizes, ringFile, readyFile)
	if err != nil {
		return nil, s.sendStatus(err)
	}
	err = s.sendRings(sizes, ringFile)
	if err == nil {
		err = s.receiveStatus()
	}
	if err != nil {
		return nil, errors.Join(err, link.Close())
	}
	return link, nil
}

func (s session) sendRings(sizes ringSizes, ringFile *os.File) error {
	err := s.sendStatus(nil)
	if err == nil {
		err = binary.Write(s, binary.LittleEndian, [2]uint32{uint32(sizes.initial), uint32(sizes.capacity)})
	}
	if err == nil {
		err = s.SendFile(ringFile)
	}
	if err == nil {
		err = s.SendFile(s.transport.links.readyFile)
	}
	return err
}

func (s session) openAsDialer() (transport.Link, error) {
	var sizes [2]uint32
	err := s.SendFile(s.transport.links.readyFile)
	if err == nil {
		err = s.receiveStatus()
	}
	if err == nil {
		err = binary.Read(s, binary.LittleEndian, &sizes)
	}
	if err != nil {
		return nil, err
	}
	// Both files are read even if the first fails, so that the listener gets as far as reading the status.
	ringFile, ringErr := s.ReceiveFile()
	readyFile, readyErr := s.ReceiveFile()
	defer func() { _, _ = ringFile.Close(), readyFile.Close() }() // either may be nil, and nothing was written through them
	if err := cmp.Or(ringErr, readyErr); err != nil {
		return nil, s.reportReceiveError(err)
	}
	link, err := s.mapLink(ringSizes{int(sizes[0]), int(sizes[1])}, ringFile, readyFile)
	if err != nil {
		return nil, s.sendStatus(err)
	}
	if err := s.sendStatus(nil); err != nil {
		return nil, errors.Join(err, link.Close())
	}
	return link, nil
}

// reportReceiveError tells the peer of an error from ReceiveFile that leaves the connection usable.
func (s session) reportReceiveError(err error) error {
	if errors.Is(err, unix.EMFILE) {
		return s.sendStatus(err)
	}
	return err
}

// sendStatus sends the text of failure after a 2-byte length, which is 0 for success.
// It returns failure wrapped in transport.ErrUnusable, or else the error of the write.
func (s session) sendStatus(failure error) error {
	var text string
	if failure != nil {
		text = fmt.Sprintf("%.1000v", failure)
	}
	_, err := s.Write(append(binary.LittleEndian.AppendUint16(nil, uint16(len(text))), text...))
	if failure != nil {
		return fmt.Errorf("shared memory is %w: %w", transport.ErrUnusable, failure)
	}
	return err
}

// receiveStatus returns nil if the peer reports success.
func (s session) receiveStatus() error {
	var size uint16
	if err := binary.Read(s, binary.LittleEndian, &size); err != nil || size == 0 {
		return err
	}
	text := make([]byte, size)
	if _, err := io.ReadFull(s, text); err != nil {
		return err
	}
	return fmt.Errorf("shared memory is %w at the peer: %s", transport.ErrUnusable, text)
}

// mapLink returns this end of a link over the rings in ringFile. readyFile has the peer's ready set.
func (s session) mapLink(sizes ringSizes, ringFile, readyFile *os.File) (*ringLink, error) {
	if sizes.initial == 0 || sizes.initial > sizes.capacity || sizes.capacity > largeRingSize ||
		(sizes.initial|sizes.capacity)%os.Getpagesize() != 0 {
		return nil, fmt.Errorf("invalid ring size %d with capacity %d", sizes.initial, sizes.capacity)
	}
	rings, err := memory.Map(ringFile, 2*sizes.capacity)
	if err != nil {
		return nil, fmt.Errorf("mapping the ring file of %d bytes: %w", 2*sizes.capacity, err)
	}
	ready, err := memory.Map(readyFile, os.Getpagesize())
	if err != nil {
		return nil, errors.Join(fmt.Errorf("mapping the peer's ready set: %w", err), memory.Unmap(rings))
	}
	unmap := func() error { return errors.Join(memory.Unmap(rings), memory.Unmap(ready)) }
	doorbell, err := transport.Detach(s)
	if err != nil {
		return nil, errors.Join(err, unmap())
	}
	in, out := rings[:sizes.capacity], rings[sizes.capacity:]
	if s.isDialer {
		in, out = out, in
	}
	l := s.transport.newLink(in, out, sizes.initial)
	l.doorbellIn, l.doorbell, l.readySet, l.release = doorbell, doorbell, asReadySet(ready), unmap
	return l, nil
}

// newLink returns a link whose rings can expand, and which belongs to the transport's Interface.
func (t *Transport) newLink(in, out []byte, initialSize int) *ringLink {
	l := newLink(in, out, initialSize, &t.buffers)
	l.links = t.links
	l.writer.lease = lease{quota: t.budget.outbound, reclaim: l.reclaimPages}
	l.reader.lease = lease{quota: t.budget.inbound, reclaim: l.revokeGrant}
	return l
}

// newRingFile returns a ring file in which only the initial part of each ring has pages.
func newRingFile(sizes ringSizes) (*os.File, error) {
	file, err := newSparseFile(2 * sizes.capacity)
	if err != nil {
		return nil, err
	}
	err = cmp.Or(memory.AllocatePages(file, 0, sizes.initial), memory.AllocatePages(file, sizes.capacity, sizes.initial))
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return file, nil
}

func newSparseFile(size int) (*os.File, error) {
	file, err := memory.NewSparseFile(size)
	// The kernel also raises SIGXFSZ, which the Go runtime ignores.
	if errors.Is(err, unix.EFBIG) {
		var limit unix.Rlimit
		_ = unix.Getrlimit(unix.RLIMIT_FSIZE, &limit) // fails only on bad arguments
		return nil, fmt.Errorf("%w: the file size limit (ulimit -f) is %d bytes", err, limit.Cur)
	}
	return file, err
}
