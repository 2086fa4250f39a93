package inflight

import (
	"errors"
	"net"
	"testing"
	"testing/synctest"
)

func TestCloseRejectsNewOperationsAndWaits(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var group Group
		if err := group.Begin(); err != nil {
			t.Fatal(err)
		}
		returned := make(chan struct{}, 1)
		go func() {
			group.CloseAndWait()
			returned <- struct{}{}
		}()
		synctest.Wait()
		if err := group.Begin(); !errors.Is(err, net.ErrClosed) || len(returned) > 0 {
			t.Errorf("Begin returned %v, expected net.ErrClosed; CloseAndWait returned early: %t", err, len(returned) > 0)
		}
		group.End()
		<-returned
	})
}
