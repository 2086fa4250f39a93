package backoff

import "testing"

func TestRetry(t *testing.T) {
	countAttempts := func(r *Retry, succeeds bool) (attemptCount int) {
		for range 100_000 {
			if r.IsDue() {
				attemptCount++
				r.Record(succeeds)
			}
		}
		return attemptCount
	}
	var r Retry
	if count := countAttempts(&r, false); count < 90 || count > 110 {
		t.Errorf("%d of 100,000 attempts were made while all failed, expected about 100", count)
	}
	if count := countAttempts(&r, true); count < 100_000-1023 {
		t.Errorf("only %d of 100,000 attempts were made once they succeeded", count)
	}
}
