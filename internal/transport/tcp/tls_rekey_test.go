package tcp

import (
	"bytes"
	"crypto/tls"
	"errors"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"
	"golang.org/x/sys/unix"

	"github.com/weft/weft/internal/identity"
	"github.com/weft/weft/internal/socketpair"
	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/internal/transport/transporttest"
	"github.com/weft/weft/internal/wire"
)

var testKeyLimits = keyLimits{startRekey: 16, requestFlush: 32, fail: 64}

// openRekeyingLinks opens links with the key from the secret if version is 0, and otherwise with a user's configuration.
func openRekeyingLinks(t testing.TB, version uint16, limits keyLimits) [2]*socketLink {
	tr := &Transport{Plaintext: PlaintextNever, keyLimits: limits}
	if version != 0 {
		config, err := identity.Config([]byte("the user's certificate"))
		requireNoError(t, err)
		config.MinVersion, config.MaxVersion = version, version
		config.DynamicRecordSizingDisabled, config.SessionTicketsDisabled = false, false
		tr.TLS = config
	}
	return openLinkPairWith(t, tr)
}

func sendData(l *socketLink, payload []byte) { sendFrames(l, payload, []int{len(payload)}) }

// receiveData returns the next size bytes of Data frames, or fewer and the link's error.
func receiveData(t testing.TB, l *socketLink, size int) (data []byte, err error) {
	for deadline := time.Now().Add(30 * time.Second); len(data) < size; {
		h, body := l.Next()
		if h.Kind() == wire.LinkFailed {
			return data, l.Err()
		}
		data = append(data, body...)
		if time.Now().After(deadline) {
			t.Fatalf("received %d of %d bytes", len(data), size)
		}
	}
	return data, nil
}

func transferData(t testing.TB, from, to *socketLink, payload []byte) {
	t.Helper()
	sendData(from, payload)
	data, err := receiveData(t, to, len(payload))
	if err != nil || !bytes.Equal(data, payload) {
		t.Fatalf("received %d bytes that differ from the %d sent, and error %v", len(data), len(payload), err)
	}
}

// A tlsTap is between a link and its socket, so that a test can read and change the records that the link writes.
type tlsTap struct {
	t                testing.TB
	tapFD, forwardFD int
}

func newTLSTap(t testing.TB, l *socketLink) tlsTap {
	fds, err := socketpair.New(unix.SOCK_STREAM)
	requireNoError(t, err)
	t.Cleanup(func() { requireNoError(t, errors.Join(unix.Close(fds[0]), unix.Close(fds[1]))) })
	l.sender.tls.fd = fds[0]
	return tlsTap{t, fds[1], l.sender.fd}
}

func (tap tlsTap) readRecords() (records [][]byte) {
	stream := make([]byte, 128<<10)
	n, _ := readVector(tap.tapFD, stream, nil)
	for stream = stream[:n]; len(stream) > 0; {
		size := recordHeaderSize + getRecordBodySize(stream)
		records, stream = append(records, stream[:size]), stream[size:]
	}
	return records
}

func (tap tlsTap) forward(stream []byte) {
	if n, err := unix.Write(tap.forwardFD, stream); n != len(stream) {
		tap.t.Fatalf("forwarded %d of %d bytes: %v", n, len(stream), err)
	}
}

func isSwitchRecord(record []byte) bool { return record[0] == switchRecord }

// The records of each key are counted on the wire. They reach the reader in fragments, so that reads end inside every part.
func TestNoKeyExceedsItsLimit(t *testing.T) {
	defer goleak.VerifyNone(t, goleak.IgnoreCurrent())
	for name, test := range map[string]struct {
		version           uint16
		maxSize, endCount int
	}{
		"short frames": {0, 8, 2}, "long frames": {0, 40 << 10, 2}, "one direction": {0, 8, 1},
		"user's TLS 1.2": {tls.VersionTLS12, 20 << 10, 2}, "user's TLS 1.3": {tls.VersionTLS13, 20 << 10, 2},
		"user's TLS 1.2, one direction": {tls.VersionTLS12, 8, 1},
	} {
		t.Run(name, func(t *testing.T) {
			links := openRekeyingLinks(t, test.version, testKeyLimits)
			source := rand.NewChaCha8([32]byte{})
			random := rand.New(source)
			var recordCounts, switchCounts [2]int
			var taps [2]tlsTap
			for i := range test.endCount {
				taps[i] = newTLSTap(t, links[i])
			}
			for range 1000 {
				if slices.Min(switchCounts[:test.endCount]) > maxConsecutiveControlRecords {
					return
				}
				for i, tap := range taps[:test.endCount] {
					payload := make([]byte, 1+random.IntN(test.maxSize))
					_, _ = source.Read(payload)
					sendData(links[i], payload)
					records := tap.readRecords()
					for _, record := range records {
						if isSwitchRecord(record) {
							recordCounts[i] = 0
							switchCounts[i]++
						} else if record[0] < clientHandshakeRecord {
							recordCounts[i]++
						}
						if recordCounts[i] > testKeyLimits.fail {
							t.Fatalf("end %d has encrypted %d records with one key", i, recordCounts[i])
						}
					}
					var data []byte
					for stream := slices.Concat(records...); len(stream) > 0; {
						size := 1 + random.IntN(len(stream))
						tap.forward(stream[:size])
						stream = stream[size:]
						_, body := links[1-i].Next()
						data = append(data, body...)
					}
					rest, err := receiveData(t, links[1-i], len(payload)-len(data))
					if err != nil || !bytes.Equal(append(data, rest...), payload) {
						t.Fatalf("end %d received wrong data, and error %v", 1-i, err)
					}
					if test.endCount == 1 && links[0].Receive() {
						t.Fatalf("the sender received a frame, or error %v", links[0].Err())
					}
				}
			}
			t.Errorf("the ends replaced their sessions only %v times", switchCounts)
		})
	}
}

func TestRekeyingWithConcurrentHalves(t *testing.T) {
	links := openRekeyingLinks(t, 0, keyLimits{startRekey: 4, requestFlush: 8, fail: math.MaxInt})
	firstSession := links[0].sender.tls.conn
	transporttest.RunHalves(t, links[0], links[1])
	if links[0].sender.tls.conn == firstSession || links[0].receiver.tls.conn == firstSession {
		t.Error("a direction has kept its first session")
	}
}

func TestConformanceWhileRekeying(t *testing.T) {
	transporttest.Run(t, func() transport.Transport {
		return &Transport{Plaintext: PlaintextNever, keyLimits: keyLimits{startRekey: 2, requestFlush: 1 << 10, fail: math.MaxInt}}
	})
}

func TestUnansweredHandshakeFailsTheLink(t *testing.T) {
	links := openRekeyingLinks(t, 0, testKeyLimits)
	newTLSTap(t, links[1]) // discards the response
	for range 2 * testKeyLimits.fail {
		sendData(links[0], []byte{1})
	}
	if data, err := receiveData(t, links[1], math.MaxInt); len(data) > testKeyLimits.fail {
		t.Errorf("received %d records with one key, and error %v", len(data), err)
	}
	requireNoError(t, unix.Shutdown(links[1].sender.fd, unix.SHUT_WR))
	_, err := receiveData(t, links[0], 1)
	if !errors.Is(err, transport.ErrDisconnected) || !strings.Contains(err.Error(), "has not answered the handshake") {
		t.Errorf("got %v", err)
	}
}

// An end that has sent its last frame must write nothing more, or the peer's close would be a reset.
func TestResponseWaitsForAFrame(t *testing.T) {
	links := openRekeyingLinks(t, 0, testKeyLimits)
	tap := newTLSTap(t, links[1])
	for range testKeyLimits.requestFlush {
		transferData(t, links[0], links[1], []byte{1})
	}
	if records := tap.readRecords(); len(records) > 0 || links[1].receiver.tls.next == nil {
		t.Errorf("the reader has written %d records, or has no handshake", len(records))
	}
}

func TestLostRecordsAtASwitchFailTheLink(t *testing.T) {
	// The records are: the last of the old session, the writer's Finished, close_notify, the switch, and the first of the new.
	for _, lost := range [][]int{nil, {0}, {1}, {2}, {3}, {0, 2}, {2, 3}, {1, 2, 3}} {
		links := openRekeyingLinks(t, 0, testKeyLimits)
		for links[0].sender.tls.next == nil {
			transferData(t, links[0], links[1], []byte{1})
		}
		tap := newTLSTap(t, links[0])
		sendData(links[0], []byte{2})
		transferData(t, links[1], links[0], []byte{1})
		sendData(links[0], []byte{3})
		records := tap.readRecords()
		if len(records) != 5 || !isSwitchRecord(records[3]) {
			t.Fatalf("the switch has the records %x", records)
		}
		for _, index := range lost {
			records[index] = nil
		}
		tap.forward(slices.Concat(records...))
		requireNoError(t, unix.Shutdown(tap.forwardFD, unix.SHUT_WR))
		if data, err := receiveData(t, links[1], 2); slices.Contains(data, 3) != (lost == nil) {
			t.Errorf("without records %v, received %v and error %v", lost, data, err)
		}
	}
}

func TestControlRecordFloodFailsTheLink(t *testing.T) {
	links := openRekeyingLinks(t, 0, testKeyLimits)
	newTLSTap(t, links[0]).forward(bytes.Repeat(appendControlRecord(nil, flushRecord, nil), 100))
	if _, err := receiveData(t, links[1], 1); !errors.Is(err, errUnexpectedControlRecord) {
		t.Errorf("got %v", err)
	}
}

// No bytes but the peer's ciphertext make a frame, a panic or a handshake that outlives its link.
func FuzzControlRecords(f *testing.F) {
	for contentType := range byte(5) {
		f.Add(appendControlRecord(nil, clientHandshakeRecord+contentType, nil))
		f.Add(appendControlRecord(nil, clientHandshakeRecord+contentType, []byte{22, 3, 1, 0, 4, 1, 0, 0, 0}))
	}
	f.Fuzz(func(t *testing.T, stream []byte) {
		links := openRekeyingLinks(t, 0, testKeyLimits)
		newTLSTap(t, links[0]).forward(stream[:min(len(stream), 8<<10)])
		requireNoError(t, unix.Shutdown(links[0].sender.fd, unix.SHUT_WR))
		if data, err := receiveData(t, links[1], 1); len(data) > 0 || !errors.Is(err, transport.ErrDisconnected) {
			t.Errorf("received %v and error %v", data, err)
		}
	})
}
