package wefttest_test

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"testing"

	"github.com/weft/weft"
	"github.com/weft/weft/wefttest"
)

type recorder struct {
	testing.TB
	message string
}

func (r *recorder) Fatalf(format string, args ...any) { r.message = fmt.Sprintf(format, args...) }

func TestTheFirstFailureIsNamed(t *testing.T) {
	for expected, fail := range map[string]func() error{
		"rank 2 of 4: injected":                            func() error { return errors.New("injected") },
		"rank 2 of 4: its goroutine exited, as by t.Fatal": func() error { runtime.Goexit(); return nil },
		"": func() error { return nil },
	} {
		r := &recorder{TB: t}
		wefttest.Run(r, 4, func(ctx context.Context, world *weft.Team) error {
			if world.Rank() == 2 {
				if err := fail(); err != nil {
					return err
				}
			}
			return world.Barrier(ctx)
		})
		if r.message != expected {
			t.Errorf("got %q, expected %q", r.message, expected)
		}
	}
}
