package goroutine

import "testing"

func TestCurrentMatchesTheStackTraceAndIsNotReused(t *testing.T) {
	if idOffset == 0 {
		t.Fatal("the goroutine number was not found in the runtime's descriptor")
	}
	seen, ids := map[ID]bool{0: true}, make(chan [2]ID)
	for range 1000 {
		go func() { ids <- [2]ID{Current(), ID(parseStackTrace())} }()
		pair := <-ids
		if pair[0] != pair[1] || seen[pair[0]] {
			t.Fatalf("Current returned %d, expected the unused number %d", pair[0], pair[1])
		}
		seen[pair[0]] = true
	}
}
