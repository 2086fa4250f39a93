//go:build libfabric

package ofi

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ebitengine/purego"

	"github.com/weft/weft"
	"github.com/weft/weft/internal/config"
	"github.com/weft/weft/internal/device"
	"github.com/weft/weft/internal/device/devicetest"
	"github.com/weft/weft/internal/memory"
	"github.com/weft/weft/internal/nic"
	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/wefttest"
)

// withHMEM is libfabric 2.6 with CUDA.
var withHMEM = settings{"offers_hmem": 1, "version": 2<<16 | 6}

// deviceSegmentSize takes each of an access's bounce buffers, and the first twice.
const deviceSegmentSize = 2*device.BounceBufferSize + 4097

// deviceJob is two ranks with a device segment each, which rank 1 binds. Each rank uses the device with its own index.
type deviceJob struct {
	t        *testing.T
	rights   weft.Rights
	devices  [2]devicetest.Device
	logs     [2]strings.Builder
	worlds   [2]*weft.Team
	segments [2]*weft.DeviceSegment
	// own and remote are rank 0's views of the segments.
	own    weft.Buffer[byte]
	remote weft.Remote[byte]
}

func newDeviceJob(t *testing.T) *deviceJob {
	j := &deviceJob{t: t, rights: weft.ReadWrite}
	j.devices[1].Index = 1
	return j
}

func (j *deviceJob) getBytes(rank int) []byte {
	return j.devices[rank].GetBytes(uint64(j.segments[rank].Address()), deviceSegmentSize)
}

func (j *deviceJob) countStaged() int64 {
	return j.devices[0].StagedSize.Load() + j.devices[1].StagedSize.Load()
}

// run runs body as rank 0, once that has the remote key. Rank 1 waits outside weft, so body may act for it too.
func (j *deviceJob) run(transport weft.Option, body func(ctx context.Context)) {
	addDevice := func(c *config.Config) {
		c.Devices = func(index int) (device.Driver, error) { return &j.devices[index], nil }
		c.Logger = slog.New(slog.NewTextHandler(&j.logs[c.Job.Rank()], nil))
	}
	keys, done := make(chan weft.Key, 1), make(chan struct{})
	wefttest.Run(j.t, 2, func(ctx context.Context, world *weft.Team) error {
		rank := world.Rank()
		j.worlds[rank], j.segments[rank] = world, requireValue(world.Endpoint().NewDeviceSegment(rank, deviceSegmentSize))
		if rank == 1 {
			keys <- requireValue(j.segments[1].Bind(j.rights))
			<-done
			return nil
		}
		defer close(done)
		ctx, cancel := context.WithTimeout(ctx, jobTimeout)
		defer cancel()
		j.own, j.remote = weft.OnDevice[byte](j.segments[0]), weft.RemoteAt[byte](world.Peer(1), <-keys, 0)
		// The second put requests the remote key, if the first has preceded the connection. The third leases it.
		for range 3 {
			requireNoError(j.t, j.remote.PutBuffer(ctx, 0, j.own.Slice(0, 1)))
		}
		body(ctx)
		return nil
	}, transport, addDevice)
}

func (j *deviceJob) expectBytes(description string, actual, expected []byte) {
	j.t.Helper()
	if !bytes.Equal(actual, expected) {
		j.t.Errorf("%s has the wrong result", description)
	}
}

// verifyContiguous makes puts and gets between each kind of memory.
func (j *deviceJob) verifyContiguous(ctx context.Context) {
	data := newRandomBytes(deviceSegmentSize, 1)
	copy(j.getBytes(0), data)
	requireNoError(j.t, j.remote.PutBuffer(ctx, 3, j.own.Slice(1, deviceSegmentSize-2)))
	j.expectBytes("a put between devices", j.getBytes(1)[3:], data[1:deviceSegmentSize-2])
	requireValue(j.remote.StartGetBuffer(j.own.Slice(0, deviceSegmentSize-5), 5).Wait(ctx))
	j.expectBytes("a get between devices", j.getBytes(0)[:deviceSegmentSize-5], j.getBytes(1)[5:])
	requireNoError(j.t, putAndGet(ctx, j.remote, data))
	j.expectBytes("a put from the host", j.getBytes(1), data)
}

// verifyMessages sends a long message from rank 0 to rank 1, between each kind of memory.
func (j *deviceJob) verifyMessages(ctx context.Context) {
	var buffers [2][2]weft.Buffer[byte]
	var contents [2][2][]byte
	for rank, world := range j.worlds {
		contents[rank] = [2][]byte{j.getBytes(rank)[1+rank:][:deviceSegmentSize-2], requireValue(weft.Make[byte](world.Endpoint(), deviceSegmentSize-2))}
		buffers[rank] = [2]weft.Buffer[byte]{weft.OnDevice[byte](j.segments[rank]).Slice(1+rank, deviceSegmentSize-1+rank), weft.OnHost(contents[rank][1])}
	}
	for seed, kinds := range [][2]int{{0, 0}, {0, 1}, {1, 0}} {
		copy(contents[0][kinds[0]], newRandomBytes(deviceSegmentSize, byte(10+seed)))
		receive := weft.StartRecvBuffer(j.worlds[1].Peer(0), 0, buffers[1][kinds[1]])
		requireNoError(j.t, weft.SendBuffer(ctx, j.worlds[0].Peer(1), 0, buffers[0][kinds[0]]))
		requireValue(receive.Wait(ctx))
		j.expectBytes(fmt.Sprint("message ", seed), contents[1][kinds[1]], contents[0][kinds[0]])
	}
}

// verifyScattered makes a put and a get whose runs differ between the ends, and cross the bounce buffers' ends.
func (j *deviceJob) verifyScattered(ctx context.Context) (size int) {
	const runSize, runCount = 3000, 1400
	newRuns := func(start, size int) weft.Layout {
		return weft.Strided(start, weft.Dim{Count: runCount * runSize / size, Stride: size + size/2}, weft.Dim{Count: size, Stride: 1})
	}
	pack := func(memory []byte, start, size int) (packed []byte) {
		for ; len(packed) < runCount*runSize; start += size + size/2 {
			packed = append(packed, memory[start:][:size]...)
		}
		return packed
	}
	copy(j.getBytes(0), newRandomBytes(deviceSegmentSize, 2))
	words := requireValue(weft.NewSegment(8))
	defer func() { requireNoError(j.t, words.Close()) }()
	word := weft.RemoteAt[uint64](j.worlds[0].Peer(1), requireValue(j.worlds[1].Endpoint().Bind(words, weft.ReadWrite)), 0)
	signal := weft.Signal{Words: word, Op: weft.Sum, Operand: 7}
	requireValue(j.remote.StartPutBufferLayoutSignal(newRuns(1, runSize), j.own, newRuns(2, runSize/2), signal).Wait(ctx))
	j.expectBytes("a put of blocks", pack(j.getBytes(1), 1, runSize), pack(j.getBytes(0), 2, runSize/2))
	if value := requireValue(word.GetValue(ctx, 0)); value != 7 {
		j.t.Errorf("the signal is %d, expected 7", value)
	}
	requireNoError(j.t, j.remote.GetBufferLayout(ctx, j.own, newRuns(5, 2*runSize), newRuns(0, runSize)))
	j.expectBytes("a get of blocks", pack(j.getBytes(0), 5, 2*runSize), pack(j.getBytes(1), 0, runSize))
	host := make([]byte, deviceSegmentSize)
	requireNoError(j.t, j.remote.GetLayout(ctx, host, newRuns(4, 100*runSize), newRuns(0, 70*runSize)))
	j.expectBytes("a get of blocks to the host", pack(host, 4, 100*runSize), pack(j.getBytes(1), 0, 70*runSize))
	return runSize * runCount
}

func TestMockNICAccessesDeviceMemory(t *testing.T) {
	cxi := settings{"provider": 1, "hmem_mr_mode": 0, "p2p_error": int64(unix.ENOPROTOOPT)}
	for name, c := range map[string]struct {
		profile, overrides settings
		exportErr          error
		usesDMABuf         bool
	}{
		"efa-direct":      {profile: profiles["efa-direct"], overrides: settings{"lacks_peermem": 1}, usesDMABuf: true},
		"cxi":             {profile: profiles["cxi"], overrides: cxi, usesDMABuf: true},
		"API 1.17":        {profile: strictest, overrides: settings{"version": 1<<16 | 17}},
		"API 1.18":        {profile: strictest, overrides: settings{"version": 1<<16 | 18}},
		"NIC, no dma-buf": {profile: strictest, overrides: settings{"lacks_dmabuf": 1}},
		"GPU, no dma-buf": {profile: strictest, exportErr: errors.ErrUnsupported},
	} {
		t.Run(name, func(t *testing.T) {
			m, j := newMock(t, withHMEM, c.profile, c.overrides), newDeviceJob(t)
			j.devices[0].ExportErr, j.devices[1].ExportErr = c.exportErr, c.exportErr
			j.run(m.option, func(ctx context.Context) {
				staged, direct := j.countStaged(), m.get("device_bytes")
				j.verifyContiguous(ctx)
				if size := j.countStaged() - staged; size != 0 {
					t.Errorf("%d bytes were staged", size)
				}
				expected := int64(6*deviceSegmentSize - 2*3 - 2*5 + 5*j.verifyScattered(ctx))
				if size := m.get("device_bytes") - direct; size != expected {
					t.Errorf("the NICs accessed %d bytes of the devices, expected %d", size, expected)
				}
			})
			if byFile, byAddress := m.get("dmabuf_regions"), m.get("peermem_regions"); (byFile > 0) != c.usesDMABuf || byFile*byAddress != 0 {
				t.Errorf("%d regions had a dma-buf and %d had none", byFile, byAddress)
			}
			if log := j.logs[0].String() + j.logs[1].String(); log != "" {
				t.Errorf("the log is %q", log)
			}
		})
	}
}

func TestMockNICReadsMessagesOnDevices(t *testing.T) {
	for _, nicCount := range []int64{1, 2} {
		m, j := newMock(t, withHMEM, profiles["efa-direct"], settings{"nic_count": nicCount}), newDeviceJob(t)
		j.run(m.option, func(ctx context.Context) {
			staged := j.countStaged()
			j.verifyMessages(ctx)
			if size := j.countStaged() - staged; size != 0 {
				t.Errorf("%d bytes were staged with %d NICs", size, nicCount)
			}
		})
	}
}

func TestMockBufferingAMessageFromADeviceIsLogged(t *testing.T) {
	j := newDeviceJob(t)
	j.run(newMock(t, withHMEM, strictest).option, func(ctx context.Context) {
		const size = 1 << 17
		send := weft.StartSendBuffer(j.worlds[1].Peer(0), 0, weft.OnDevice[byte](j.segments[1]).Slice(0, size))
		sent := make(chan error, 1)
		go func() {
			_, err := send.Wait(ctx)
			sent <- errors.Join(err, weft.Send(ctx, j.worlds[1].Peer(0), 1, []byte{0}))
		}()
		requireValue(weft.Recv(ctx, j.worlds[0].Peer(1), 1, []byte{0}))
		requireValue(weft.RecvBuffer(ctx, j.worlds[0].Peer(1), 0, j.own))
		requireNoError(t, <-sent)
	})
	j.expectLogged("buffered in host memory")
}

func TestMockPutFromADeviceToTheHostIsNotStaged(t *testing.T) {
	m, j := newMock(t, withHMEM, strictest), newDeviceJob(t)
	j.run(m.option, func(ctx context.Context) {
		target := requireValue(weft.NewSegment(deviceSegmentSize))
		remote := weft.RemoteAt[byte](j.worlds[0].Peer(1), requireValue(j.worlds[1].Endpoint().Bind(target, weft.ReadWrite)), 0)
		requireNoError(t, putAndGet(ctx, remote, make([]byte, 1)))
		staged, data := j.countStaged(), newRandomBytes(deviceSegmentSize, 1)
		copy(j.getBytes(0), data)
		requireNoError(t, remote.PutBuffer(ctx, 0, j.own))
		clear(j.getBytes(0))
		requireNoError(t, errors.Join(remote.GetBuffer(ctx, j.own, 0), target.Close()))
		j.expectBytes("a put and a get", j.getBytes(0), data)
		if size := j.countStaged() - staged; size != 0 {
			t.Errorf("%d bytes were staged", size)
		}
	})
}

func TestMockStartedPutsShareAFewBounceBuffers(t *testing.T) {
	m, j := newMock(t, withHMEM, strictest), newDeviceJob(t)
	j.run(m.option, func(ctx context.Context) {
		const putCount, putSize = 100, 1000
		staged, posted := j.countStaged(), m.get("posted_rma")
		copy(j.getBytes(0), newRandomBytes(putCount*putSize, 1))
		m.set("holds_rma", 1)
		var requests []weft.Request
		for start := 0; start < putCount*putSize; start += putSize {
			requests = append(requests, j.remote.StartPutBuffer(start, j.own.Slice(start, start+putSize)))
		}
		waitUntil(t, "4 puts are in flight", func() bool { return m.get("posted_rma") >= posted+4 })
		m.resumeRMA()
		for _, request := range requests {
			requireValue(request.Wait(ctx))
		}
		j.expectBytes("a series of puts", j.getBytes(1), j.getBytes(0))
		if size, count := j.countStaged()-staged, j.devices[0].CountAllocations()-1; size != 0 || count != 4 {
			t.Errorf("%d bytes were staged with %d bounce buffers, expected 0 and 4", size, count)
		}
	})
}

func TestMockPutsThatTimeOutLeaveBounceBuffersForOtherPeers(t *testing.T) {
	m, j := newMock(t, withHMEM, strictest), newDeviceJob(t)
	j.run(m.option, func(ctx context.Context) {
		const maxCount = 8
		startPut := func() weft.Request { return j.remote.StartPutBuffer(0, j.own.Slice(0, 8)) }
		for range maxCount - 1 {
			cancelInFlight(ctx, t, m, startPut)
		}
		for range 3 {
			short, cancel := context.WithTimeout(ctx, 20*time.Millisecond)
			if _, err := startPut().Wait(short); !errors.Is(err, context.DeadlineExceeded) {
				t.Errorf("a put to a stopped peer returned %v", err)
			}
			cancel()
		}
		if count := j.devices[0].CountAllocations() - 1; count > maxCount {
			t.Errorf("one peer has %d bounce buffers, expected at most %d", count, maxCount)
		}
		waiting := startPut()
		m.resumeRMA()
		requireValue(waiting.Wait(ctx))
	})
}

// A write that was still in flight could overwrite a put that follows the repetition.
func TestMockAFailedPutIsStagedOnceAllItsWritesHaveEnded(t *testing.T) {
	m, j := newMock(t, withHMEM, strictest), newDeviceJob(t)
	j.run(m.option, func(ctx context.Context) {
		staged := j.countStaged()
		copy(j.getBytes(0), newRandomBytes(deviceSegmentSize, 1))
		m.set("holds_rma", 1)
		peer := j.worlds[0].Peer(1)
		sent, request := peer.Stats().SentBytes, j.remote.StartPutBuffer(0, j.own)
		waitUntil(t, "the link has both bounce buffers", func() bool { return peer.Stats().SentBytes >= sent+2*device.BounceBufferSize })
		// The first has filled the link's window.
		posted := m.get("posted_rma")
		purego.SyscallN(m.findSymbol("fail_held_writes"))
		waitUntil(t, "the second bounce buffer is in flight", func() bool { return m.get("posted_rma") > posted })
		time.Sleep(50 * time.Millisecond)
		if size := j.countStaged() - staged; size != 0 {
			t.Errorf("%d bytes were staged with a write in flight", size)
		}
		m.resumeRMA()
		requireValue(request.Wait(ctx))
		j.expectBytes("the put", j.getBytes(1), j.getBytes(0))
	})
	j.expectLogged("Input/output error")
}

// cancelInFlight cancels the request that start returns, once the mock holds its first read or write.
func cancelInFlight(ctx context.Context, t *testing.T, m mock, start func() weft.Request) {
	m.set("holds_rma", 1)
	posted, request := m.get("posted_rma"), start()
	waitUntil(t, "the operation is in flight", func() bool { return m.get("posted_rma") > posted })
	request.Cancel()
	if _, err := request.Wait(ctx); !errors.Is(err, context.Canceled) {
		t.Errorf("a canceled request returned %v", err)
	}
}

// The mock also rejects a write whose bounce buffer changes before it takes effect.
func TestMockCanceledAccessesTouchNoUserMemory(t *testing.T) {
	const size = 1 << 16
	m, j := newMock(t, withHMEM, strictest), newDeviceJob(t)
	j.run(m.option, func(ctx context.Context) {
		data := newRandomBytes(deviceSegmentSize, 1)
		copy(j.getBytes(0), data)
		cancelInFlight(ctx, t, m, func() weft.Request { return j.remote.StartPutBuffer(0, j.own.Slice(0, size)) })
		cancelInFlight(ctx, t, m, func() weft.Request { return j.remote.StartGetBuffer(j.own.Slice(0, size), 2*size) })
		cancelInFlight(ctx, t, m, func() weft.Request { return j.remote.StartPutBuffer(size, j.own.Slice(size, 2*size)) })
		overwritten := newRandomBytes(deviceSegmentSize, 2)
		copy(j.getBytes(0), overwritten)
		m.resumeRMA()
		requireNoError(t, j.worlds[0].Peer(1).Flush(ctx))
		j.expectBytes("a canceled get", j.getBytes(0), overwritten)
		j.expectBytes("a canceled put", j.getBytes(1)[:2*size], data[:2*size])
		count := j.devices[0].CountAllocations()
		j.verifyContiguous(ctx)
		if added := j.devices[0].CountAllocations() - count; added != 0 {
			t.Errorf("%d bounce buffers were added to those of the canceled accesses", added)
		}
	})
}

func TestMockACanceledReadLeavesItsMessageToTheNextReceive(t *testing.T) {
	m, j := newMock(t, withHMEM, strictest), newDeviceJob(t)
	j.run(m.option, func(ctx context.Context) {
		copy(j.getBytes(0), newRandomBytes(deviceSegmentSize, 1))
		var send weft.Request
		source := j.worlds[1].Peer(0)
		cancelInFlight(ctx, t, m, func() weft.Request {
			receive := weft.StartRecvBuffer(source, 0, weft.OnDevice[byte](j.segments[1]))
			send = weft.StartSendBuffer(j.worlds[0].Peer(1), 0, j.own)
			return receive
		})
		overwritten, received := newRandomBytes(deviceSegmentSize, 2), make([]byte, deviceSegmentSize)
		copy(j.getBytes(1), overwritten)
		m.resumeRMA()
		requireValue(weft.Recv(ctx, source, 0, received))
		requireValue(send.Wait(ctx))
		j.expectBytes("the second receive", received, j.getBytes(0))
		j.expectBytes("the canceled receive", j.getBytes(1), overwritten)
	})
}

func TestMockASendThatIsCanceledDuringItsReadFailsTheReceive(t *testing.T) {
	m, j := newMock(t, withHMEM, strictest), newDeviceJob(t)
	j.run(m.option, func(ctx context.Context) {
		receive := weft.StartRecvBuffer(j.worlds[1].Peer(0), 0, weft.OnDevice[byte](j.segments[1]))
		cancelInFlight(ctx, t, m, func() weft.Request { return weft.StartSendBuffer(j.worlds[0].Peer(1), 0, j.own) })
		m.resumeRMA()
		if _, err := receive.Wait(ctx); !errors.Is(err, weft.ErrAborted) {
			t.Errorf("the receive returned %v, expected %v", err, weft.ErrAborted)
		}
	})
}

func TestMockClosingADeviceSegmentWaitsForPutsInFlight(t *testing.T) {
	m, j := newMock(t, withHMEM, strictest), newDeviceJob(t)
	j.run(m.option, func(ctx context.Context) {
		cancelInFlight(ctx, t, m, func() weft.Request { return j.remote.StartPutBuffer(0, j.own.Slice(0, 8)) })
		short, cancel := context.WithTimeout(ctx, recallTimeout+50*time.Millisecond)
		defer cancel()
		if err := j.segments[1].Close(short); !errors.Is(err, context.DeadlineExceeded) || j.devices[1].CountAllocations() != 1 {
			t.Errorf("Close returned %v, or freed the memory, under a put in flight", err)
		}
		m.resumeRMA()
		requireNoError(t, j.segments[1].Close(ctx))
		if count := m.get("writable_regions"); count != 0 {
			t.Errorf("peers can write %d regions after Close", count)
		}
		if err := j.remote.PutBuffer(ctx, 0, j.own); !errors.Is(err, weft.ErrInvalid) {
			t.Errorf("a put to the closed segment returned %v", err)
		}
	})
}

// abort ends the connections of a rank, which its peer then sees as failed.
func (j *deviceJob) abort(ctx context.Context, rank int) {
	ended, cancel := context.WithCancel(ctx)
	cancel()
	_ = j.worlds[rank].Endpoint().Close(ended) // it reports that the context has ended
}

func TestMockAFailedRankEndsDeviceAccesses(t *testing.T) {
	for failedRank := range 2 {
		t.Run(fmt.Sprint("rank ", failedRank), func(t *testing.T) {
			m, j := newMock(t, withHMEM, strictest, settings{"expects_stale_keys": 1}), newDeviceJob(t)
			j.run(m.option, func(ctx context.Context) {
				m.set("holds_rma", 1)
				posted := m.get("posted_rma")
				const messageSize = 1 << 17
				requests := []weft.Request{
					j.remote.StartPutBuffer(0, j.own.Slice(0, 8)), j.remote.StartGetBuffer(j.own.Slice(8, 16), 8),
					weft.StartRecvBuffer(j.worlds[0].Peer(1), 0, j.own.Slice(16, messageSize)),
				}
				send := weft.StartSendBuffer(j.worlds[1].Peer(0), 0, weft.OnDevice[byte](j.segments[1]).Slice(16, messageSize))
				waitUntil(t, "the 3 operations are in flight", func() bool { return m.get("posted_rma") == posted+3 })
				j.abort(ctx, failedRank)
				for _, request := range requests {
					_, err := request.Wait(ctx)
					if _, isPeerError := errors.AsType[*weft.PeerError](err); err == nil || isPeerError != (failedRank == 1) {
						t.Errorf("an access returned %v", err)
					}
				}
				if _, err := send.Wait(ctx); err == nil {
					t.Error("the send has succeeded")
				}
				requireNoError(t, j.segments[1-failedRank].Close(ctx))
				if count := m.get("writable_regions"); count != 0 {
					t.Errorf("peers can write %d regions after Close", count)
				}
				m.resumeRMA()
			})
		})
	}
}

// verifyStaged checks that device memory is staged, and that a rank has logged cause.
func (j *deviceJob) verifyStaged(transport weft.Option, cause string) {
	j.run(transport, func(ctx context.Context) {
		j.verifyContiguous(ctx)
		j.verifyMessages(ctx)
		if size := j.countStaged(); size < 2*deviceSegmentSize {
			j.t.Errorf("only %d bytes were staged", size)
		}
	})
	j.expectLogged(cause)
}

func (j *deviceJob) expectLogged(cause string) {
	if log := j.logs[0].String() + j.logs[1].String(); !strings.Contains(log, cause) {
		j.t.Errorf("the log is %q, expected %q", log, cause)
	}
}

func TestMockDeviceMemoryIsStagedWithALoggedCause(t *testing.T) {
	for cause, overrides := range map[string]settings{
		"does not offer FI_HMEM":                   {"offers_hmem": 0},
		"only with the providers":                  {"provider": 2},
		"emulates RMA":                             {"emulates_writes": 1},
		"FI_OPT_FI_HMEM_P2P): Operation not":       {"p2p_error": int64(unix.EOPNOTSUPP)},
		"FI_OPT_CUDA_API_PERMITTED): Invalid":      {"cuda_option_error": int64(unix.EINVAL)},
		"fi_mr_regattr: Operation not supported":   {"lacks_dmabuf": 1, "lacks_peermem": 1},
		"where either end has several NICs":        {"nic_count": 2},
		"only if its rights are exactly ReadWrite": {},
	} {
		t.Run(cause, func(t *testing.T) {
			j := newDeviceJob(t)
			if len(overrides) == 0 {
				j.rights |= weft.Revocable
			}
			j.verifyStaged(newMock(t, withHMEM, strictest, overrides).option, cause)
		})
	}
}

// Neither the providers of the tests nor their builds have CUDA.
func TestDeviceMemoryIsStaged(t *testing.T) {
	newDeviceJob(t).verifyStaged(func(c *config.Config) {
		c.Transport = transportName
		Transport()(c)
	}, "cannot access device memory")
}

// contextMemory counts the regions that the mock gains while its context is current.
type contextMemory struct {
	stubMemory
	mock        mock
	regionCount *int64
	// popErr is the error of restoring the thread's context.
	popErr error
}

func (m contextMemory) RunInContext(work func() error) error {
	before := m.mock.get("writable_regions")
	err := work()
	*m.regionCount += m.mock.get("writable_regions") - before
	return errors.Join(err, m.popErr)
}

func TestMockDeviceMemoryIsRegisteredInItsContext(t *testing.T) {
	d := newLeasedDevice(t, strictest)
	var regionCount int64
	for _, popErr := range []error{nil, errors.ErrUnsupported} {
		m := contextMemory{stubMemory{d.address}, d.mock, &regionCount, popErr}
		if _, err := d.target.provider.RegisterDevice(m, 0, memory.Readable|memory.Writable); !errors.Is(err, popErr) {
			t.Errorf("RegisterDevice returned %v, expected %v", err, popErr)
		}
	}
	if openCount := d.mock.get("writable_regions") - 1; regionCount != 2 || openCount != 1 {
		t.Errorf("%d regions were registered in the context and %d are open, expected 2 and 1", regionCount, openCount)
	}
}

func TestMockNICsAreChosenByTheGPUOnlyWithHMEM(t *testing.T) {
	for offersHMEM := range int64(2) {
		m := newMock(t, withHMEM, strictest, settings{"offers_hmem": offersHMEM})
		if p := startProvider(t, m.path, nic.Policy{HasDevices: true}); p.policy.IsGPUDirect != (offersHMEM == 1) {
			t.Errorf("IsGPUDirect is %t with offers_hmem %d", p.policy.IsGPUDirect, offersHMEM)
		}
	}
}

func TestMockHostProgramDoesNotRequestHMEM(t *testing.T) {
	m := newMock(t, withHMEM, strictest)
	m.run(t, func(ctx context.Context, world *weft.Team) error { return sendAndVerify(ctx, world, 8, 0) })
	if calls, domains := m.get("getinfo_calls"), m.get("hmem_domains"); calls != 2 || domains != 0 {
		t.Errorf("2 ranks called fi_getinfo %d times, and opened %d domains with FI_HMEM", calls, domains)
	}
}

// An emulated write would be copied by the target's CPU, which closing the region does not stop.
func TestMockAnOriginThatEmulatesRMADoesNotAccessADevice(t *testing.T) {
	a, _ := openLinks(t, newMock(t, strictest, settings{"emulates_writes": 1}).path)
	remote := transport.RMAAddress{Regions: []memory.Region{{NIC: memory.FirstFabricNIC, RemoteKey: deviceHandleBit}}}
	err := a.StartRMA(transport.RMAOp{Context: 1, Local: make([]byte, 8), Remote: remote, Put: true})
	if err == nil || !strings.Contains(err.Error(), "emulates RMA") {
		t.Errorf("StartRMA returned %v", err)
	}
}
