package launch

import (
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"pgregory.net/rapid"
)

func newRelays(count int) ([]*relay, *strings.Builder) {
	var out strings.Builder
	to := newSink(&out, false, nil)
	relays := make([]*relay, count)
	for i := range relays {
		relays[i] = &relay{sink: to, tag: fmt.Sprint(i, ":")}
	}
	return relays, &out
}

func TestInterleavedFragmentsFormWholeLines(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		relays, out := newRelays(3)
		written := make([]string, len(relays))
		for range rapid.IntRange(0, 50).Draw(t, "writes") {
			i, fragment := rapid.IntRange(0, len(relays)-1).Draw(t, "relay"), rapid.StringMatching(`[ab\n]{0,6}`).Draw(t, "fragment")
			relays[i].write([]byte(fragment))
			written[i] += fragment
		}
		for _, r := range relays {
			r.flush()
		}

		got, expected := make([][]string, len(relays)), make([][]string, len(relays))
		for line := range strings.Lines(out.String()) {
			got[line[0]-'0'] = append(got[line[0]-'0'], strings.TrimSuffix(line[2:], "\n"))
		}
		for i, text := range written {
			for line := range strings.Lines(text) {
				expected[i] = append(expected[i], strings.TrimSuffix(line, "\n"))
			}
		}
		if !slices.EqualFunc(got, expected, slices.Equal) {
			t.Fatalf("got %q, expected %q", got, expected)
		}
	})
}

func TestLongLinesAreNotSplit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		relays, out := newRelays(3)
		chunk := []byte(strings.Repeat("x", maxChunk))
		const chunkCount = 3 * maxBufferedLine / maxChunk
		var writers sync.WaitGroup
		for _, r := range relays {
			writers.Go(func() {
				for range chunkCount {
					r.write(chunk)
					time.Sleep(time.Millisecond)
				}
				r.write([]byte("\n"))
			})
		}
		writers.Wait()
		for line := range strings.Lines(out.String()) {
			if expected := len("0:\n") + chunkCount*maxChunk; len(line) != expected {
				t.Fatalf("a line has %d bytes, expected %d", len(line), expected)
			}
		}
	})
}

func TestEndlessLineNeitherFillsMemoryNorBlocksOtherRanks(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		relays, out := newRelays(2)
		chunk := []byte(strings.Repeat("x", maxChunk))
		const chunkCount = 3 * maxBufferedLine / maxChunk
		for i := range chunkCount {
			relays[0].write(chunk)
			relays[0].mu.Lock()
			buffered := len(relays[0].partialLine)
			relays[0].mu.Unlock()
			if buffered > maxBufferedLine {
				t.Fatalf("%d bytes are buffered", buffered)
			}
			if i == chunkCount/2 {
				relays[1].write([]byte("y\n"))
				synctest.Wait()
			}
		}
		relays[0].flush()
		rest := strings.ReplaceAll(out.String(), "x", "")
		if rest != "0:\n1:y\n0:" || out.Len()-len(rest) != chunkCount*maxChunk {
			t.Errorf("got %d bytes around %q", out.Len()-len(rest), rest)
		}
	})
}

func TestProgressBarIsWrittenBeforeItsLineEnds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		relays, out := newRelays(2)
		relays[0].write([]byte("unterminated"))
		relays[1].write([]byte("\r1/2"))
		time.Sleep(2 * promptDelay)
		relays[1].write([]byte("\r2/2"))
		time.Sleep(2 * promptDelay)
		synctest.Wait()
		if expected := "1:\r1/2\r2/2"; out.String() != expected {
			t.Errorf("got %q, expected %q", out, expected)
		}
	})
}
