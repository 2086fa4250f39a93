//go:build softroce

package rdma

import (
	"testing"

	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/internal/transport/tcp"
	"github.com/weft/weft/internal/transport/transporttest"
	"github.com/weft/weft/rdma/internal/verbs"
)

func TestConformance(t *testing.T) {
	transporttest.Run(t, func() transport.Transport {
		rdmaProvider := &provider{library: verbs.SystemLibrary}
		if err := rdmaProvider.Start(); err != nil {
			panic(err)
		}
		t.Cleanup(func() {
			if err := rdmaProvider.Close(); err != nil {
				t.Error(err)
			}
		})
		return transporttest.WithProvider(new(tcp.Transport), rdmaProvider)
	})
}
