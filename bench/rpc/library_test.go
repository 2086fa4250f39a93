package main

import (
	"context"
	"crypto/rand"
	"errors"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weft/weft/bench/internal/sockets"
)

// runOneCallEach runs a server in this process, and one call for each caller of c.
func runOneCallEach(t *testing.T, l library, c benchmarkCase, handle handlerFunc) (round, error) {
	config := sockets.Config{Transport: sockets.TCP, Secret: []byte(rand.Text())}
	address, err := l.serve(config, handle)
	requireNoError(t, err)
	load, err := newLoad(t.Context(), l, c, config, address)
	requireNoError(t, err)
	return load(0)
}

func TestEveryServerRunsHandlersConcurrently(t *testing.T) {
	c := benchmarkCase{Pattern: callersPattern, Count: 20, Size: 64}
	for _, l := range libraries {
		t.Run(l.name, func(t *testing.T) {
			allStarted, markAllStarted := context.WithTimeout(t.Context(), time.Minute)
			defer markAllStarted()
			var startedCount atomic.Int64
			result, err := runOneCallEach(t, l, c, func(payload []byte) error {
				if len(payload) != c.Size {
					return nil // a call that only connects
				}
				if startedCount.Add(1) == int64(c.Count) {
					markAllStarted()
				}
				<-allStarted.Done()
				return nil
			})
			requireNoError(t, err)
			if result.CallCount != c.Count || !errors.Is(allStarted.Err(), context.Canceled) {
				t.Errorf("made %d calls, expected %d at once; the handlers' wait ended with %v", result.CallCount, c.Count, allStarted.Err())
			}
		})
	}
}

func TestWrongResponseFailsTheRound(t *testing.T) {
	corruptLastWord := func(payload []byte) error {
		payload[len(payload)-8]++
		return nil
	}
	for _, l := range libraries {
		for _, p := range []pattern{callersPattern, streamPattern} {
			if !l.supportsPattern(p) {
				continue
			}
			t.Run(l.name+"/"+string(p), func(t *testing.T) {
				_, err := runOneCallEach(t, l, benchmarkCase{Pattern: p, Count: 1, Size: 136}, corruptLastWord)
				requireError(t, err, "at offset 128")
			})
		}
	}
}
