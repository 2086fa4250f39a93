package memory

import (
	"testing"

	"pgregory.net/rapid"
)

func TestPoolWastesAtMostAQuarter(t *testing.T) {
	var pool Pool
	rapid.Check(t, func(t *rapid.T) {
		size := rapid.IntRange(0, 1<<20).Draw(t, "size")
		b := pool.Get(size)
		defer b.Release()
		if len(b.Bytes) != size || cap(b.Bytes) > max(size+size/4, 64) {
			t.Fatalf("got %d of %d bytes", len(b.Bytes), cap(b.Bytes))
		}
	})
}
