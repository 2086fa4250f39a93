package device

import (
	"context"
	"slices"
)

// MaxBatchCount is the most copies that share a wait.
const MaxBatchCount = 64

// CopyPair is Copy for each index of dst and src, which are on devices and do not overlap. Short copies to one device share a wait.
func CopyPair(ctx context.Context, dst, src [2]Span) error {
	if dst[0].Region.Device != dst[1].Region.Device || dst[0].Size+dst[1].Size > maxCopySize {
		if err := Copy(ctx, dst[0], src[0]); err != nil {
			return err
		}
		return Copy(ctx, dst[1], src[1])
	}
	return CopyBatch(ctx, dst[:], src[:])
}

// CopyBatch is CopyPair for up to MaxBatchCount short copies to one device.
func CopyBatch(ctx context.Context, dst, src []Span) error {
	regions := make([]*Region, 0, 2*MaxBatchCount)
	for i := range dst {
		for _, r := range [...]*Region{dst[i].Region, src[i].Region} {
			if r != dst[0].Region && !slices.Contains(regions, r) {
				regions = append(regions, r)
			}
		}
	}
	return dst[0].Region.runWith(ctx, regions, func(w *worker) (err error) {
		for i := 0; i < len(dst) && err == nil; i++ {
			err = w.copyRange(dst[i], src[i])
		}
		return err
	})
}

// runWith is run for work that also accesses other regions.
func (r *Region) runWith(ctx context.Context, others []*Region, submit func(*worker) error) error {
	if len(others) == 0 {
		return r.run(ctx, submit)
	}
	if err := others[0].Acquire(); err != nil {
		return err
	}
	defer others[0].Release()
	return r.runWith(ctx, others[1:], submit)
}
