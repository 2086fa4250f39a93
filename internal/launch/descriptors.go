package launch

import (
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weft/weft/internal/pmi"
)

const (
	descriptorsPerRank = 4 // stdout, stderr, PMI, monitor
	spareDescriptors   = 32
)

// reserveDescriptors checks RLIMIT_NOFILE against the needs of rankCount ranks, and returns a descriptor number above
// those that they will use. A process that inherits that descriptor never has to grow its descriptor table, which on
// Linux stalls a multithreaded process for many milliseconds at each doubling.
func reserveDescriptors(rankCount int) (int, error) {
	var limit unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_NOFILE, &limit); err != nil {
		return 0, fmt.Errorf("read the limit on open files: %w", err)
	}
	needed := descriptorsPerRank*rankCount + spareDescriptors
	if uint64(needed) > limit.Cur {
		return 0, fmt.Errorf("launching the job needs %d open files, but the limit is %d (ulimit -n)", needed, limit.Cur)
	}
	// ForkExec needs a few descriptor numbers above the highest one that it passes.
	return needed - 8, nil
}

// listInheritedFiles returns the first count entries of a child's descriptor table, which pass on the descriptors that
// this process inherited.
func listInheritedFiles(count int) []uintptr {
	const closed = ^uintptr(0)
	files := make([]uintptr, count, count+1)
	for fd := range files {
		files[fd] = closed
		if pmi.Inherited(fd) {
			files[fd] = uintptr(fd)
		}
	}
	return files
}

// maxDrainBytes exceeds the capacity of a pipe. It keeps a writer that could not be killed from delaying the end of a job.
const maxDrainBytes = 16 << 20

// localStream is the supervisor's end of a pipe or socket to a rank. The rank's
// children may share the other end, so its exit need not bring end of file.
type localStream struct {
	fd           int
	file         *os.File
	drainedBytes int // bytes read since beginDrain
}

// newLocalStream wraps parentEnd, and sets close-on-exec on both ends.
func newLocalStream(parentEnd, childEnd int) (*localStream, error) {
	unix.CloseOnExec(parentEnd)
	unix.CloseOnExec(childEnd)
	if err := unix.SetNonblock(parentEnd, true); err != nil {
		return nil, err
	}
	return &localStream{fd: parentEnd, file: os.NewFile(uintptr(parentEnd), "rank")}, nil
}

func newPipe() (parentEnd *localStream, childEnd int, err error) {
	var ends [2]int
	if err := unix.Pipe(ends[:]); err != nil {
		return nil, 0, err
	}
	parentEnd, err = newLocalStream(ends[0], ends[1])
	return parentEnd, ends[1], err
}

func newSocket() (parentEnd *localStream, childEnd int, err error) {
	ends, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM, 0)
	if err != nil {
		return nil, 0, err
	}
	parentEnd, err = newLocalStream(ends[0], ends[1])
	return parentEnd, ends[1], err
}

// beginDrain makes Read stop waiting: it returns what has been written, then io.EOF.
func (s *localStream) beginDrain() { _ = s.file.SetReadDeadline(time.Unix(1, 0)) }

func (s *localStream) tryWrite(line []byte) bool {
	// Any other error means that the rank has exited, which is reported separately.
	var err error
	conn, _ := s.file.SyscallConn() // fails only for a nil file
	_ = conn.Control(func(fd uintptr) { _, err = unix.Write(int(fd), line) })
	return !errors.Is(err, unix.EAGAIN)
}

// Read closes the stream at its end, since a job can outlast any number of its ranks.
func (s *localStream) Read(p []byte) (int, error) {
	n, err := s.file.Read(p)
	if os.IsTimeout(err) {
		n, _ = unix.Read(s.fd, p)
		if n > 0 && s.drainedBytes <= maxDrainBytes {
			s.drainedBytes += n
			return n, nil
		}
	} else if err == nil {
		return n, nil
	}
	_ = s.file.Close()
	return 0, io.EOF
}
