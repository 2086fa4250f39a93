package arith

import (
	"bytes"
	"encoding/hex"
	"flag"
	"fmt"
	"hash/fnv"
	"os"
	"slices"
	"strings"
	"testing"
)

var (
	referenceFile = flag.String("reference", "testdata/reference.txt", "the output of testdata/reference.c")
	listCases     = flag.Bool("cases", false, "print each case as testdata/reference.c lists it")
)

// reference is what testdata/reference.c printed.
type reference struct {
	pools   map[string][][]byte
	digests map[string]string
}

func readReference(t *testing.T) reference {
	text, err := os.ReadFile(*referenceFile)
	if err != nil {
		t.Fatal(err)
	}
	r := reference{map[string][][]byte{}, map[string]string{}}
	for line := range strings.Lines(string(text)) {
		words := strings.Fields(line)
		if words[0] != "values" {
			r.digests[strings.Join(words[:3], " ")] = words[3]
			continue
		}
		for _, word := range words[2:] {
			value, err := hex.DecodeString(word)
			if err != nil {
				t.Fatal(err)
			}
			r.pools[words[1]] = append(r.pools[words[1]], value)
		}
	}
	return r
}

// cases are the arguments for all cases of one combination, and their results.
type cases struct {
	combination
	target, operand, compare, expected []byte
}

func newCases(c combination, pool [][]byte) cases {
	all := cases{combination: c}
	row := slices.Concat(pool...)
	for i, value := range pool {
		all.target = append(all.target, bytes.Repeat(value, len(pool))...)
		if c.class == Comparing {
			cut := (i + 1) * len(value)
			all.compare = append(all.compare, row...)
			all.operand = append(append(all.operand, row[cut:]...), row[:cut]...)
		} else if c.f.Op() != Read {
			all.operand = append(all.operand, row...)
		}
	}
	all.expected = bytes.Clone(all.target)
	Apply(c.f, all.expected, all.operand, all.compare, nil)
	return all
}

func TestResultsEqualC(t *testing.T) {
	r := readReference(t)
	if len(r.digests) != len(listCombinations()) {
		t.Errorf("C has %d combinations, not %d", len(r.digests), len(listCombinations()))
	}
	for _, c := range listCombinations() {
		t.Run(c.String(), func(t *testing.T) {
			pool := r.pools[c.f.Type().String()]
			all := newCases(c, pool)
			if *listCases {
				for k, result := range slices.Collect(slices.Chunk(all.expected, c.f.Type().Size())) {
					fmt.Printf("%x %x %x\n", pool[k/len(pool)], pool[k%len(pool)], result)
				}
			}
			digest := fnv.New64a()
			digest.Write(all.expected)
			if got, expected := hex.EncodeToString(digest.Sum(nil)), r.digests[c.String()]; got != expected {
				t.Fatalf("the digest is %s, not %s; testdata/reference.c tells how to find the case", got, expected)
			}
			if c.class != Updating {
				all.checkApply(t, "Apply", Apply, 3)
			}
			if !c.f.Type().Wide() {
				all.checkApply(t, "Atomic", Atomic, 0)
			}
			// TestFloatMinMax has the reductions that differ from C.
			ordersFloats := (c.f.Op() == Min || c.f.Op() == Max) && !And.On(c.f.Type()).Reduces()
			if c.class == Updating && c.f.Reduces() && !ordersFloats {
				all.checkReduceAliasing(t, Kernels(), 0, len(all.expected))
			}
		})
	}
}

// copyUnaligned copies b to an address that is offset bytes past an aligned one.
func copyUnaligned(b []byte, offset int) []byte {
	if b == nil {
		return nil
	}
	return append(make([]byte, offset, offset+len(b)), b...)[offset:]
}

// checkApply runs apply on unaligned arguments, with old aliasing one of them.
func (c cases) checkApply(t *testing.T, name string, apply func(f Function, target, operand, compare, old []byte), offset int) {
	target, operand, compare := copyUnaligned(c.target, offset), copyUnaligned(c.operand, 1), copyUnaligned(c.compare, 5)
	var old []byte
	switch {
	case c.class == Comparing:
		old = compare
	case c.f.Op() == Read:
		old = copyUnaligned(make([]byte, len(target)), 7)
	case c.class == Fetching:
		old = operand
	}
	apply(c.f, target, operand, compare, old)
	c.requireEqual(t, name, target, c.expected)
	if old != nil {
		c.requireEqual(t, name+"'s old value", old, c.target)
	}
}

func (c cases) requireEqual(t *testing.T, what string, got, expected []byte) {
	if bytes.Equal(got, expected) {
		return
	}
	for offset, size := 0, c.f.Type().Size(); ; offset += size {
		if !bytes.Equal(got[offset:offset+size], expected[offset:offset+size]) {
			t.Fatalf("%s in case %d is %x, not %x", what, offset/size, got[offset:offset+size], expected[offset:offset+size])
		}
	}
}
