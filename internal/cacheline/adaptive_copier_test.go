package cacheline

import (
	"bytes"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/weft/weft/internal/raw"
)

func TestAdaptiveCopierCopiesAtAnyAlignment(t *testing.T) {
	src := make([]byte, 300_000)
	_, _ = rand.NewChaCha8([32]byte{}).Read(src)
	for _, state := range []AdaptiveCopier{{}, {score: maxScore}, {score: maxScore, bytesUntilSample: sampleInterval}} {
		for _, size := range []int{0, 63, minNonTemporalSize, SampleSize, SampleSize + 1, SampleSize + 129, len(src) - 7} {
			for _, at := range []int{0, 1, 17, 63} {
				c, dst, expected := state, make([]byte, size+128), make([]byte, size+128)
				c.lastCopy = raw.Address(dst[at:])
				c.Copy(dst[at:], src[7:][:size])
				copy(expected[at:], src[7:][:size])
				if !bytes.Equal(dst, expected) {
					t.Fatalf("%+v: %d bytes at %d were not copied exactly", state, size, at)
				}
			}
		}
	}
}

func TestAdaptiveCopierFollowsSamples(t *testing.T) {
	var c AdaptiveCopier
	for _, phase := range []struct {
		name                string
		samples             int
		nonTemporal, cached time.Duration
		crossesLLC          bool
	}{
		{"a shared cache", 9, 200, 250, false},
		{"one interrupted sample", 1, 200, 90_000, false},
		{"separate caches", 4, 200, 1800, true},
		{"memory contention", 9, 600, 1800, true},
		{"a shared cache again", 3, 200, 250, false},
		{"permanently slow memory", 99, 600, 1800, false},
	} {
		for range phase.samples {
			c.recordSample(phase.nonTemporal, phase.cached)
		}
		if c.CrossesLLC() != phase.crossesLLC {
			t.Errorf("after %s, CrossesLLC is %t", phase.name, c.CrossesLLC())
		}
	}
}
