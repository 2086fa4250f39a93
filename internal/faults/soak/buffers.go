package main

import (
	"encoding/binary"
	"fmt"
	"log"
	"math/rand/v2"

	"github.com/weft/weft"
)

// maxWords is the length of the longest payload.
const maxWords = 1 << 16

// idleKey is the key of the pattern in a buffer that is not in use.
const idleKey = 0

// getPatternWord returns word i of the payload with key.
func getPatternWord(key uint64, i int) uint64 {
	return (key*0x9e3779b97f4a7c15 + uint64(i)) * 0xbf58476d1ce4e5b9
}

func fillPattern(words []uint64, key uint64) []uint64 {
	for i := range words {
		words[i] = getPatternWord(key, i)
	}
	return words
}

// verifyPattern panics on a mismatch, since no fault may corrupt data.
func verifyPattern(description string, words []uint64, key uint64) {
	for i, got := range words {
		if expected := getPatternWord(key, i); got != expected {
			log.Panicf("wrong data: word %d of %d of %s is %#x, expected %#x", i, len(words), description, got, expected)
		}
	}
}

func expectEqual(description string, got, expected uint64) {
	if got != expected {
		log.Panicf("wrong data: %s is %d, expected %d", description, got, expected)
	}
}

func patternBytes(key uint64, words int) (b []byte) {
	b = make([]byte, 0, 8*words)
	for i := range words {
		b = binary.LittleEndian.AppendUint64(b, getPatternWord(key, i))
	}
	return b
}

// pickLength returns a roughly log-uniform length up to limit, so that every protocol is used.
func pickLength(random *rand.Rand, limit int) int { return random.IntN(limit>>random.IntN(12) + 1) }

// A buffer is overwritten as soon as a call returns it, so the peer detects a late read
// by weft. It is checked before its next use, so this rank detects a late write.
type buffer struct {
	words []uint64
	used  int
}

func (b *buffer) acquire(n int) []uint64 {
	verifyPattern("a buffer that weft had released", b.words[:max(b.used, n)], idleKey)
	b.used = n
	return b.words[:n]
}

func (b *buffer) release() { fillPattern(b.words[:b.used], idleKey) }

// A bufferPair is a source and a destination.
type bufferPair struct{ src, dst buffer }

func (p *bufferPair) release() {
	p.src.release()
	p.dst.release()
}

// buffers has a pair for each kind of traffic. Long messages between mappable ones use single-copy transfers.
type buffers struct{ messages, mappable, rma, collectives bufferPair }

func (b *buffers) all() []*buffer {
	return []*buffer{&b.mappable.src, &b.mappable.dst, &b.messages.src, &b.messages.dst,
		&b.rma.src, &b.rma.dst, &b.collectives.src, &b.collectives.dst}
}

func (b *buffers) init(e *weft.Endpoint) (err error) {
	for i, buf := range b.all() {
		buf.words = make([]uint64, maxWords)
		if i < 2 {
			if buf.words, err = weft.Make[uint64](e, maxWords); err != nil {
				return fmt.Errorf("allocating buffers: %w", err)
			}
		}
		fillPattern(buf.words, idleKey)
	}
	return nil
}

func (b *buffers) check() {
	for _, buf := range b.all() {
		buf.acquire(maxWords)
	}
}
