//go:build !softroce

package weft_test

import (
	"bytes"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/weft/weft"
)

// mapFile returns a mapping of a new file with the given contents, which lasts as long as the test.
func mapFile(t *testing.T, contents []byte, protection int) (*os.File, []byte) {
	file := requireValue(os.Create(filepath.Join(t.TempDir(), "data")))
	requireValue(file.Write(contents))
	mapping := requireValue(syscall.Mmap(int(file.Fd()), 0, len(contents), protection, syscall.MAP_SHARED))
	t.Cleanup(func() { requireNoError(syscall.Munmap(mapping)); requireNoError(file.Close()) })
	return file, mapping
}

func TestFaultInAMappedFileFailsOnlyTheOperation(t *testing.T) {
	const size = 2 << 20
	contents, buffer := randomBytes(1, size), make([]byte, size)
	runServiceOnTransports(t, func(s service) {
		server, client := s.connect()
		server.Handle(1, func(*weft.Message) {})
		expose := func(mapping []byte) (weft.Remote[byte], weft.Remote[uint64]) {
			key := requireValue(s.endpoint.Bind(requireValue(weft.SegmentOf(mapping)), weft.ReadWrite))
			return weft.RemoteAt[byte](client.next, key, 0), weft.RemoteAt[uint64](client.next, key, 0)
		}
		isFault := func(err error) { requireError(err, weft.ErrInvalid, "memory fault") }
		flushAfter := func(err error) error {
			if err != nil {
				return err
			}
			return client.Flush(s.ctx)
		}
		checkWritesFail := func(remote weft.Remote[byte], words weft.Remote[uint64]) {
			for _, length := range []int{1, 16 << 10, size / 2} {
				isFault(remote.Put(s.ctx, size/2, buffer[:length]))
				isFault(flushAfter(remote.Post(s.ctx, 1, nil, size/2, buffer[:length])))
			}
			isFault(remote.PutLayout(s.ctx, weft.Indexed(1, size-1, size-3), buffer[:2], weft.Layout{}))
			isFault(dropValue(weft.Fetch(s.ctx, words, size/8-1, weft.Sum, 1)))
			isFault(dropValue(weft.Fetch(s.ctx, remote, size-1, weft.Sum, 1)))
			isFault(flushAfter(remote.PutSignal(s.ctx, 0, nil,
				weft.Signal{Words: words, Index: size/8 - 1, Op: weft.Sum, Operand: 1})))
		}

		_, readOnly := mapFile(t, contents, syscall.PROT_READ)
		remote, words := expose(readOnly)
		checkWritesFail(remote, words)
		requireNoError(remote.Get(s.ctx, buffer, 0))
		require(bytes.Equal(buffer, contents), "the get returned other data")

		file, writable := mapFile(t, make([]byte, size), syscall.PROT_READ|syscall.PROT_WRITE)
		remote, words = expose(writable)
		requireNoError(remote.Put(s.ctx, 0, contents))
		require(bytes.Equal(writable, contents), "the put wrote other data")
		requireNoError(file.Truncate(size / 2))
		checkWritesFail(remote, words)
		// Only the first frames of this put fault.
		faultFirst := weft.Vector(weft.Span{Index: size / 2, Len: 1}, weft.Span{Index: size / 4, Len: 64 << 10})
		isFault(flushAfter(remote.PutLayoutSignal(s.ctx, faultFirst, contents[size/4-1:][:1+64<<10], weft.Layout{},
			weft.Signal{Words: words, Op: weft.Sum, Operand: 1})))
		require(writable[0] == contents[0], "the signal of a failed put was applied")
		isFault(remote.Get(s.ctx, buffer, 0))
		isFault(remote.Get(s.ctx, buffer[:1], size-1))
		isFault(remote.GetLayout(s.ctx, buffer[:2], weft.Layout{}, weft.Indexed(1, size-1, size-3)))
		requireNoError(remote.Get(s.ctx, buffer[:size/2], 0))
		checkRoundTrip(server, client)
	})
}
