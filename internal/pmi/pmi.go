// Package pmi implements the line format of PMI-1, the Process Management Interface through which ranks exchange
// addresses, and defines the environment variables that a PMI launcher sets.
//
// A message is one line of space-separated fields, in any order:
//
//	cmd=put kvsname=job key=K value=V
//
// A client has one request outstanding at a time.
package pmi

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"strings"

	"golang.org/x/sys/unix"
)

// MaxLine is the length of the longest message, with its newline.
const MaxLine = 2048

// ErrMalformed is wrapped by every error about a line that is not a message.
var ErrMalformed = errors.New("malformed PMI message")

// FailedRankCommand is an extension of weft run, whose reply to init has a field of this name with the value 1. A
// client that sees it may send this command with "rank=R" at any time, to report that if it fails, the root cause is
// the failure of rank R. The command has no reply.
const FailedRankCommand = "blame"

// HostCountField is the field of weft run's reply to init that gives the number of the job's hosts.
const HostCountField = "hosts"

// Message is the fields of one line, by name.
type Message map[string]string

// Command returns the field that says what kind of message m is.
func (m Message) Command() string { return m["cmd"] }

// OK reports whether a reply means success, as it does without an rc field.
func (m Message) OK() bool { return m["rc"] == "" || m["rc"] == "0" }

// Format returns the line for a command and its fields, given as name, value,
// name, value. The order is kept because Slurm depends on it. Names and values
// must not contain white space.
func Format(command string, fields ...string) []byte {
	line := append(make([]byte, 0, 128), "cmd="+command...)
	for i := 0; i+1 < len(fields); i += 2 {
		line = append(line, " "+fields[i]+"="+fields[i+1]...)
	}
	return append(line, '\n')
}

// Parse decodes one line. Words without "=" are dropped: some launchers put
// spaces in the text of an error.
func Parse(line string) (Message, error) {
	m := Message{}
	for field := range strings.FieldsSeq(line) {
		if name, value, ok := strings.Cut(field, "="); ok {
			m[name] = value
		}
	}
	if m.Command() == "" {
		return nil, fmt.Errorf("%w: no command in %.60q", ErrMalformed, line)
	}
	return m, nil
}

// Reader reads messages from a stream, buffering at most MaxLine bytes.
type Reader struct{ lines *bufio.Reader }

// NewReader returns a Reader of r.
func NewReader(r io.Reader) *Reader { return &Reader{bufio.NewReaderSize(r, MaxLine)} }

// Read returns the next message. A stream that ends, even within a line, gives
// io.EOF. After an error of the stream, such as a deadline, nothing is lost.
func (r *Reader) Read() (Message, error) {
	for {
		buffered, _ := r.lines.Peek(r.lines.Buffered())
		if end := bytes.IndexByte(buffered, '\n'); end >= 0 {
			line := string(buffered[:end])
			_, _ = r.lines.Discard(end + 1)
			return Parse(line)
		}
		if len(buffered) == MaxLine {
			_, _ = r.lines.Discard(MaxLine)
			return nil, fmt.Errorf("%w: longer than %d bytes", ErrMalformed, MaxLine)
		}
		if _, err := r.lines.Peek(len(buffered) + 1); err != nil {
			return nil, err
		}
	}
}

// Variables that every PMI-1 launcher sets.
const (
	EnvFD   = "PMI_FD" // an inherited socket, connected to the launcher
	EnvRank = "PMI_RANK"
	EnvSize = "PMI_SIZE"
)

// Variables that weft run adds.
const (
	// EnvLocalRank is the rank's index among the ranks of its host.
	EnvLocalRank = "WEFT_LOCAL_RANK"
	// EnvLocalSize is the number of ranks on its host.
	EnvLocalSize = "WEFT_LOCAL_SIZE"
	// EnvOversubscribed is "true" if the job's ranks outnumber its CPUs, else "false".
	EnvOversubscribed = "WEFT_CROWDED"
	// EnvSocket is the SocketID of the descriptor that EnvFD names. A process may inherit the variables but not the
	// descriptor, whose number may then refer to another file.
	EnvSocket = "WEFT_PMI_SOCKET"
)

// SocketID returns "number:inode" for the socket fd, where number is its descriptor number in the rank's process.
func SocketID(fd, number int) (string, error) {
	var stat unix.Stat_t
	if err := unix.Fstat(fd, &stat); err != nil {
		return "", err
	}
	if stat.Mode&unix.S_IFMT != unix.S_IFSOCK {
		return "", unix.ENOTSOCK
	}
	return fmt.Sprintf("%d:%d", number, stat.Ino), nil
}

// Inherited reports whether fd is open and not close-on-exec. That is true of inherited descriptors, and of none that
// Go opens.
func Inherited(fd int) bool {
	flags, err := unix.FcntlInt(uintptr(fd), unix.F_GETFD, 0)
	return err == nil && flags&unix.FD_CLOEXEC == 0
}
