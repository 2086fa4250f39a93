package faults

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"runtime"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/weft/weft"
)

// recordChannel is a log destination.
type recordChannel chan string

func (c recordChannel) Write(record []byte) (int, error) {
	c <- string(record)
	return len(record), nil
}

func captureWarnings() (recordChannel, []weft.Option) {
	records := make(recordChannel, 100)
	handler := slog.NewTextHandler(records, &slog.HandlerOptions{Level: slog.LevelWarn})
	return records, []weft.Option{weft.WithLogger(slog.New(handler))}
}

func (c recordChannel) expectRecord(message, cause string) error {
	record := <-c
	if !strings.Contains(record, message) || !strings.Contains(record, cause) {
		return fmt.Errorf("got the record %q, expected %q and %q", record, message, cause)
	}
	return nil
}

func setSoftLimit(resource int, value uint64) error {
	var limit unix.Rlimit
	if err := unix.Getrlimit(resource, &limit); err != nil {
		return err
	}
	limit.Cur = min(value, limit.Max)
	return unix.Setrlimit(resource, &limit)
}

// readMemoryUse returns the sizes of the address space and of the resident set, in bytes.
func readMemoryUse() (virtual, resident uint64) {
	statm, _ := os.ReadFile("/proc/self/statm")
	_, _ = fmt.Sscan(string(statm), &virtual, &resident)
	return virtual * uint64(os.Getpagesize()), resident * uint64(os.Getpagesize())
}

func TestUnshareableMemoryFallsBackToMessages(t *testing.T) {
	for _, c := range []struct {
		cause                string
		resource             int
		limit                uint64
		arrayCount, elements int
	}{
		{"file too large", unix.RLIMIT_FSIZE, 8 << 20, 1, 2 << 20},
		{"too many open files", unix.RLIMIT_NOFILE, 128, 150, 1},
	} {
		t.Run(c.cause, func(t *testing.T) {
			records, options := captureWarnings()
			job{ranks: 2, transport: "auto", options: options}.run(t, func(ctx context.Context, world *weft.Team) error {
				if err := setSoftLimit(c.resource, c.limit); err != nil {
					return err
				}
				for range c.arrayCount {
					array, err := weft.NewArray[uint64](ctx, world, c.elements)
					if err != nil {
						return err
					}
					err = array.At(1-world.Rank()).Put(ctx, 0, fillPattern(make([]uint64, c.elements), world.Rank()))
					if err := cmp.Or(err, world.Barrier(ctx), verifyPattern(array.Local(), 1-world.Rank())); err != nil {
						return err
					}
				}
				created, err := weft.Make[uint64](world.Endpoint(), c.elements)
				return cmp.Or(err, weft.Free(world.Endpoint(), created), records.expectRecord("cannot share a segment", c.cause))
			})
		})
	}
}

func TestDemandedSharedMemoryFailsWithCause(t *testing.T) {
	job{ranks: 1, transport: "shm"}.run(t, func(_ context.Context, world *weft.Team) error {
		if err := setSoftLimit(unix.RLIMIT_FSIZE, 8<<20); err != nil {
			return err
		}
		segment, err := weft.NewSegment(9 << 20)
		if err != nil {
			return err
		}
		_, bindErr := world.Endpoint().Bind(segment, weft.ReadWrite)
		_, makeErr := weft.Make[byte](world.Endpoint(), 9<<20)
		if !errors.Is(bindErr, unix.EFBIG) || !errors.Is(makeErr, unix.EFBIG) {
			return fmt.Errorf("got %q from Bind and %q from Make, expected EFBIG", fmt.Sprint(bindErr), fmt.Sprint(makeErr))
		}
		return nil
	})
}

// Rank 0 cannot map rank 1's part at first. Once it can, no mapped atomic may overtake an earlier Update.
func TestFailedMappingKeepsAtomicsInOrder(t *testing.T) {
	const size, updateCount = 256 << 20, 1000
	records, options := captureWarnings()
	job{ranks: 2, transport: "shm", options: options}.run(t, func(ctx context.Context, world *weft.Team) error {
		array, err := weft.NewArray[uint64](ctx, world, world.Rank()*size/8)
		if err != nil {
			return err
		}
		segmentKeys, err := publishSmallSegments(ctx, world, 20)
		if err != nil || world.Rank() == 1 {
			return cmp.Or(err, array.Close(ctx))
		}
		virtual, _ := readMemoryUse()
		remote := array.At(1)
		err = cmp.Or(setSoftLimit(unix.RLIMIT_AS, virtual+size-size/8), remote.PutValue(ctx, 0, 0))
		if _, sliceErr := remote.Slice(ctx); !errors.Is(sliceErr, errors.ErrUnsupported) {
			return fmt.Errorf("got %q from Slice, expected ErrUnsupported", fmt.Sprint(sliceErr))
		}
		err = cmp.Or(err, records.expectRecord("cannot map a peer's segment", "mmap"), setSoftLimit(unix.RLIMIT_AS, unix.RLIM_INFINITY))
		view, sliceErr := remote.Slice(ctx)
		if err := cmp.Or(err, sliceErr); err != nil {
			return err
		}
		for count := uint64(1); count <= updateCount && err == nil; count++ {
			err = weft.Update(ctx, remote, 0, weft.Sum, 1)
			if view[0] != count {
				return fmt.Errorf("the element is %d after %d updates", view[0], count)
			}
			// Cache misses make the failed mapping be retried.
			if count%(updateCount/20) == 0 {
				err = cmp.Or(err, weft.RemoteAt[byte](world.Peer(1), segmentKeys[count/(updateCount/20)-1], 0).PutValue(ctx, 0, 1))
			}
		}
		return cmp.Or(err, array.Close(ctx))
	})
}

// publishSmallSegments makes count segments on every rank, and returns the keys of the next rank.
func publishSmallSegments(ctx context.Context, world *weft.Team, count int) ([]weft.Key, error) {
	keys := make([]weft.Key, count)
	for i := range keys {
		segment, err := weft.NewSegment(8)
		if err != nil {
			return nil, err
		}
		keys[i], err = world.Endpoint().Bind(segment, weft.ReadWrite)
		if err != nil {
			return nil, err
		}
	}
	err := world.Publish(ctx, keys...)
	return world.Peer((world.Rank() + 1) % world.Size()).Keys(), err
}

func TestClosedArraysReturnTheirMemory(t *testing.T) {
	const size, rounds, maxResident = 16 << 20, 60, 16 * 16 << 20
	job{ranks: 2, transport: "shm"}.run(t, func(ctx context.Context, world *weft.Team) error {
		for round := range rounds {
			array, err := weft.NewArray[byte](ctx, world, size)
			if err != nil {
				return err
			}
			view, err := array.At(1 - world.Rank()).Slice(ctx)
			for i := 0; i < len(view); i += os.Getpagesize() {
				view[i], array.Local()[i+1] = 1, 1
			}
			if err := cmp.Or(err, array.Close(ctx)); err != nil {
				return err
			}
			var stats runtime.MemStats
			runtime.ReadMemStats(&stats)
			if _, resident := readMemoryUse(); resident > maxResident && !raceDetector || stats.HeapAlloc > maxResident {
				return fmt.Errorf("after %d rounds, %d bytes are resident and the heap has %d", round, resident, stats.HeapAlloc)
			}
		}
		return nil
	})
}
