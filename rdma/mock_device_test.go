//go:build softroce

package rdma

import (
	"bytes"
	"errors"
	"io/fs"
	"log/slog"
	"strings"
	"testing"

	"github.com/weft/weft"
	"github.com/weft/weft/internal/config"
	gpu "github.com/weft/weft/internal/device"
	"github.com/weft/weft/internal/device/devicetest"
)

// noDMABuf is a flag of testdata/mock/mock.h.
const noDMABuf = 1 << 16

// deviceJob is two ranks with a device segment each. body runs on rank 0.
type deviceJob struct {
	devices  [2]devicetest.Device
	segments [2]*weft.DeviceSegment
	// target is rank 1, which waits for the end of body.
	target testRank
	logs   [2]strings.Builder
	// root replaces the root of sysfs unless it is nil.
	root   fs.FS
	own    weft.Buffer[byte]
	remote weft.Remote[byte]
	revoke func() error
}

const deviceSegmentSize = 3 << 20

func (j *deviceJob) getBytes(rank int) []byte {
	return j.devices[rank].GetBytes(uint64(j.segments[rank].Address()), deviceSegmentSize)
}

func (j *deviceJob) countStaged() int64 {
	return j.devices[0].StagedSize.Load() + j.devices[1].StagedSize.Load()
}

func (j *deviceJob) run(f *mockFabric, body func(s testRank)) {
	addDevice := func(c *config.Config) {
		c.Devices = func(int) (gpu.Driver, error) { return &j.devices[c.Job.Rank()], nil }
		c.NICs.Root = j.root
		c.Logger = slog.New(slog.NewTextHandler(&j.logs[c.Job.Rank()], nil))
	}
	isBound := make(chan struct{})
	f.run([]weft.Option{addDevice}, func(s testRank) {
		j.segments[0] = requireValue(s.Endpoint().NewDeviceSegment(0, deviceSegmentSize))
		j.own = weft.OnDevice[byte](j.segments[0])
		j.remote = weft.RemoteAt[byte](s.peer, s.receiveKey(), 0)
		<-isBound
		body(s)
		s.sendWord(0)
	}, func(s testRank) {
		j.target, j.segments[1] = s, requireValue(s.Endpoint().NewDeviceSegment(0, deviceSegmentSize))
		key := requireValue(j.segments[1].Bind(weft.ReadWrite | weft.Revocable))
		j.revoke = func() error { return s.Endpoint().Revoke(key) }
		close(isBound)
		s.sendKey(key)
		s.receiveWord()
	})
}

func TestMockNICAccessesDeviceMemory(t *testing.T) {
	for _, nicCount := range []int{1, 2} {
		j, f := new(deviceJob), newMockFabric(t, make([]int, nicCount)...)
		j.run(f, func(s testRank) {
			s.repeatUntilRMA(func() error { return j.remote.PutBuffer(s.ctx, 0, j.own.Slice(0, 8)) })
			stagedBefore, data := j.countStaged(), fillPattern(make([]byte, deviceSegmentSize), 1)
			copy(j.getBytes(0), data)
			requireNoError(j.remote.PutBuffer(s.ctx, 1, j.own.Slice(0, deviceSegmentSize-1)))
			require(bytes.Equal(j.getBytes(1)[1:], data[:deviceSegmentSize-1]), "the put is wrong")

			const blockSize, blockCount = 1 << 10, 1024
			evenBlocks := weft.Strided(0, weft.Dim{Count: blockCount, Stride: 2 * blockSize}, weft.Dim{Count: blockSize, Stride: 1})
			oddBlocks := weft.Strided(blockSize, weft.Dim{Count: blockCount, Stride: 2 * blockSize}, weft.Dim{Count: blockSize, Stride: 1})
			requireValue(j.remote.StartGetBufferLayout(j.own, oddBlocks, evenBlocks).Wait(s.ctx))
			for start := 0; start < 2*blockCount*blockSize; start += 2 * blockSize {
				copy(data[start+blockSize:][:blockSize], j.getBytes(1)[start:])
			}
			require(bytes.Equal(j.getBytes(0), data), "the get of blocks is wrong")

			got := make([]byte, deviceSegmentSize)
			requireNoError(j.remote.Get(s.ctx, got, 0))
			require(bytes.Equal(got, j.getBytes(1)), "the get to the host is wrong")
			require(j.countStaged() == stagedBefore, "%d bytes were staged", j.countStaged()-stagedBefore)

			// The NIC rejects this, and the target's engine then says why.
			requireNoError(j.revoke())
			err := j.remote.PutBuffer(s.ctx, 0, j.own)
			require(errors.Is(err, weft.ErrInvalid) && bytes.Equal(got, j.getBytes(1)), "a put with a revoked key gives %v", err)
		})
		require(f.sum(userRegions) == 0, "%d regions remain", f.sum(userRegions))
	}
}

// sendBetweenDevices sends all but the first byte of rank 0's segment to the start of rank 1's.
func (j *deviceJob) sendBetweenDevices(s testRank) {
	const tag = 9
	data := fillPattern(j.getBytes(0), 2)[1:]
	receive := weft.StartRecvBuffer(j.target.peer, tag, weft.OnDevice[byte](j.segments[1]))
	requireNoError(weft.SendBuffer(s.ctx, s.peer, tag, j.own.Slice(1, deviceSegmentSize)))
	requireValue(receive.Wait(s.ctx))
	require(bytes.Equal(j.getBytes(1)[:len(data)], data), "the message is wrong")
}

func TestMockNICReadsMessagesBetweenDevices(t *testing.T) {
	for _, nicCount := range []int{1, 2} {
		j, f := new(deviceJob), newMockFabric(t, make([]int, nicCount)...)
		j.run(f, func(s testRank) {
			// The other paths come up in the background, and a read of one block is then striped over them.
			for f.count(nicCount-1, userBytesLocal) == 0 || f.count(0, userBytesLocal) == 0 {
				before := j.target.peer.Stats().ReceivedBytes
				j.sendBetweenDevices(s)
				size := j.target.peer.Stats().ReceivedBytes - before
				require(j.countStaged() == 0 && size == deviceSegmentSize-1, "%d bytes were staged, and %d counted", j.countStaged(), size)
			}
		})
	}
}

func TestMockACollectiveBetweenDevicesIsNotStaged(t *testing.T) {
	const size = deviceSegmentSize / 3
	j := new(deviceJob)
	j.run(newMockFabric(t, 0), func(s testRank) {
		var expected []byte
		var requests []weft.Request
		for rank, member := range []testRank{s, j.target} {
			whole := weft.OnDevice[byte](j.segments[rank])
			expected = append(expected, fillPattern(j.getBytes(rank)[:size], 3+byte(rank))...)
			requests = append(requests, weft.StartAllgatherBuffer(member.Team, whole.Slice(size, 3*size), whole.Slice(0, size)))
		}
		for rank, request := range requests {
			requireValue(request.Wait(s.ctx))
			require(bytes.Equal(j.getBytes(rank)[size:], expected), "the result of rank %d is wrong", rank)
		}
		require(j.countStaged() == 0, "%d bytes were staged", j.countStaged())
	})
}

func TestMockDeviceMemoryIsStagedWithALoggedCause(t *testing.T) {
	causes := map[int]string{noDMABuf: "ibv_reg_dmabuf_mr: operation not supported", virtualLocalKeys: "cannot access the device"}
	for flags, cause := range causes {
		j := new(deviceJob)
		if flags == virtualLocalKeys {
			j.root = omniPathRoot
		}
		j.run(newMockFabric(t, flags), func(s testRank) {
			if flags != noDMABuf {
				s.repeatUntilRMA(func() error { return j.remote.Put(s.ctx, 0, []byte{1}) })
			}
			fillPattern(j.getBytes(0), 1)
			requireNoError(j.remote.PutBuffer(s.ctx, 0, j.own))
			require(bytes.Equal(j.getBytes(1), j.getBytes(0)) && j.countStaged() >= deviceSegmentSize, "the put is wrong, or was not staged")
			j.sendBetweenDevices(s)
		})
		log := j.logs[0].String() + j.logs[1].String()
		require(strings.Contains(log, cause), "the log is %q", log)
	}
}
