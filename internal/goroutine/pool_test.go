package goroutine

import (
	"testing"
	"testing/synctest"
)

// synctest.Test fails if a goroutine outlives Close.
func TestPoolKeepsBoundedGoroutinesUntilClose(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var p Pool
		release := make(chan struct{})
		for range 2 * maxIdleCount {
			p.Go(func() { <-release })
		}
		close(release)
		synctest.Wait()
		if len(p.idle) != maxIdleCount {
			t.Errorf("%d goroutines are idle after a burst, expected %d", len(p.idle), maxIdleCount)
		}
		ran := make(chan struct{})
		run := func() { ran <- struct{}{} }
		p.Go(run)
		if len(p.idle) != maxIdleCount-1 {
			t.Error("an idle goroutine was not reused")
		}
		p.Close()
		p.Go(run)
		<-ran
		<-ran
	})
}
