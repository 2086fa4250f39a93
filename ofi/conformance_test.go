//go:build libfabric

package ofi

import (
	"testing"

	"github.com/weft/weft/internal/nic"
	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/internal/transport/tcp"
	"github.com/weft/weft/internal/transport/transporttest"
	"github.com/weft/weft/ofi/internal/fabric"
)

// startProvider returns a provider on library that the end of the test closes.
func startProvider(tb testing.TB, library string, policy nic.Policy) *provider {
	p := &provider{library: library, policy: policy}
	if err := p.Start(); err != nil {
		panic(err)
	}
	tb.Cleanup(func() {
		if err := p.Close(); err != nil {
			tb.Error(err)
		}
	})
	return p
}

func runConformance(t *testing.T, library string) {
	transporttest.Run(t, func() transport.Transport {
		return transporttest.WithProvider(new(tcp.Transport), startProvider(t, library, nic.Policy{IsSingleHost: true}))
	})
}

func TestConformance(t *testing.T) { runConformance(t, fabric.SystemLibrary) }

func TestMockConformance(t *testing.T) {
	for name, profile := range profiles {
		t.Run(name, func(t *testing.T) {
			m := newMock(t, profile)
			runConformance(t, m.path)
			if m.get("reordered") == 0 {
				t.Error("the mock has reordered nothing")
			}
		})
	}
}
