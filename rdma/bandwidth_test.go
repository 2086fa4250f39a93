//go:build softroce

package rdma

import (
	"testing"

	"github.com/weft/weft"
)

// BenchmarkBandwidth keeps several transfers of 1 MiB in flight, as ib_write_bw and ib_read_bw do.
func BenchmarkBandwidth(b *testing.B) {
	const size, window = 1 << 20, 8
	for name, start := range map[string]func(weft.Remote[byte], []byte) weft.Request{
		"put": func(r weft.Remote[byte], buffer []byte) weft.Request { return r.StartPut(0, buffer) },
		"get": func(r weft.Remote[byte], buffer []byte) weft.Request { return r.StartGet(buffer, 0) },
	} {
		for kind, memory := range []string{"ordinary", "registered"} {
			b.Run(name+"/"+memory, func(b *testing.B) {
				runInProcess(b, func(s testRank) {
					remote := weft.RemoteAt[byte](s.peer, s.receiveKey(), 0)
					buffer := fillPattern(s.newBuffers(size)[kind], 1)
					requests := make([]weft.Request, window)
					b.SetBytes(window * size)
					for b.Loop() {
						for i := range requests {
							requests[i] = start(remote, buffer)
						}
						requireNoError(weft.WaitAll(s.ctx, requests...))
					}
					s.sendWord(0)
				}, func(s testRank) {
					s.sendKey(requireValue(s.Endpoint().Bind(requireValue(weft.NewSegment(size)), weft.ReadWrite)))
					s.receiveWord()
				})
			})
		}
	}
}
