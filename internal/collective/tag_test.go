package collective

import (
	"reflect"
	"testing"

	"pgregory.net/rapid"

	"github.com/weft/weft/internal/arith"
	"github.com/weft/weft/internal/engine"
)

func TestTagRecoversSequenceAfterWraparound(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		sequence := uint64(1)<<rapid.IntRange(sequenceBits, 62).Draw(t, "power") + uint64(rapid.IntRange(-3, 3).Draw(t, "offset"))
		near := sequence + uint64(rapid.IntRange(-checkpointInterval, checkpointInterval).Draw(t, "distance"))
		if tag, _ := (&Call{Kind: Barrier}).computeTag(sequence, 2); tag.getSequence(near) != sequence {
			t.Fatalf("sequence %d, decoded near %d, gives %d", sequence, near, tag.getSequence(near))
		}
	})
}

func TestCountsThatDifferOnlyInHighBitsHaveDifferentTags(t *testing.T) {
	seen := map[tag]int{}
	for power := 20; power < 50; power++ {
		count := 1<<power + 5
		tag, _ := (&Call{Kind: Broadcast, Element: reflect.Uint8, Count: count, Root: 4095}).computeTag(7, 4096)
		if other, ok := seen[tag]; ok || uint64(tag)&engine.OutOfBand != 0 {
			t.Errorf("the count %d has the tag %#x, like %d", count, tag, other)
		}
		seen[tag] = count
	}
}

func TestTagDescribesItsCall(t *testing.T) {
	combine := func(_, _, _ []byte) {}
	for expected, c := range map[string]Call{
		"Barrier": {Kind: Barrier},
		"Broadcast of 4294967296 uint8 with root 2": {Kind: Broadcast, Element: reflect.Uint8, Count: 1 << 32, Root: 2},
		"Reduce of 9 float32 by Max with root 1":    {Kind: Reduce, Function: arith.Max.On(arith.Float32), Count: 9, Root: 1},
		"AllgatherV of 6 int64":                     {Kind: AllgatherV, Element: reflect.Int64, Count: 6, Counts: []int{1, 2, 3}},
		"Scan of 2 struct by an Operator":           {Kind: Scan, Element: reflect.Struct, Count: 2, Shape: 99, Combine: combine},
	} {
		if tag, argumentHash := c.computeTag(1, 3); tag.describe(3, argumentHash) != expected {
			t.Errorf("got %q, expected %q", tag.describe(3, argumentHash), expected)
		}
	}
}

// A peer's tag is described whatever its bits.
func FuzzDescribe(f *testing.F) {
	f.Add(^uint64(0), uint64(0))
	f.Fuzz(func(t *testing.T, word, argumentHash uint64) {
		if tag(word).describe(5, Digest(argumentHash)) == "" {
			t.Errorf("the tag %#x has no description", word)
		}
	})
}

func TestLaneIsNotPartOfTheSignature(t *testing.T) {
	seen := map[tag]bool{}
	for power := 28; power < 36; power++ {
		c := Call{Kind: Allreduce.OnBuffers(), Function: arith.Sum.On(arith.Float32), Count: 1<<power + 5}
		signature, argumentHash := c.computeTag(1, 3)
		inLastLane := signature | laneMask
		if seen[signature] || signature&laneMask != 0 || inLastLane.withoutLane() != signature ||
			inLastLane.describe(3, argumentHash) != signature.describe(3, argumentHash) {
			t.Errorf("the count %d has the tag %#x", c.Count, signature)
		}
		seen[signature] = true
	}
}

func TestChecksumInTagIsNotAMismatch(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		c, checksum := Call{Kind: AlltoallLayout, Shape: Digest(rapid.Uint64().Draw(t, "shape"))}, rapid.Uint64().Draw(t, "checksum")
		local, _ := c.computeTag(7, 3)
		later, _ := c.computeTag(8, 3)
		var v Views
		remote := local.addToExtent(checksum)
		if v.takeChecksum(local, remote) != local || (v.checksum-checksum)%(1<<extentBits) != 0 || uint64(remote)&engine.OutOfBand != 0 {
			t.Fatalf("the tag %#x gives the checksum %#x", remote, v.checksum)
		}
		if barrier := newTag(Barrier, 7); local.matchesWithChecksum(later) || barrier.matchesWithChecksum(barrier.addToExtent(1)) {
			t.Fatal("the tag of another call matches")
		}
	})
}
