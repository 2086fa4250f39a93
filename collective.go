package weft

import (
	"context"
	"math"
	"reflect"

	"github.com/weft/weft/internal/collective"
	"github.com/weft/weft/internal/raw"
)

// Barrier returns once every member has called it. It first completes this rank's earlier
// one-sided operations on the team, and returns the failure of one that could not report it
// itself. That failure is local, and [Team.Flush] reports it too.
//
// Like all collectives, it is matched in call order: every member makes the same calls on a team,
// in the same order, whether blocking or started. Two blocking collectives at once on one team are
// an [ErrMismatch] on every member: give each goroutine a team of its own. If a collective fails
// on one member, by cancellation, a rank failure or [ErrMismatch], it and all later ones fail on
// the others. An invalid argument does not have that effect if every member passes one.
//
// A collective's dst and src may overlap. That costs a copy, unless they are the
// same vector of a reduction, or the shorter is the caller's block of the longer.
func (t *Team) Barrier(ctx context.Context) error {
	return wrapError("Barrier", t.collectives.Barrier(ctx))
}

// StartBarrier starts a [Team.Barrier].
//
// Like all started collectives, it is ordered among the team's collectives at once, never waits,
// and makes progress while the caller computes. A team runs its collectives one at a time. A
// call's slices, counts included, must not be accessed until it has completed.
func (t *Team) StartBarrier() Request { return t.startCollective(&call{Kind: collective.Barrier}) }

// Broadcast is a collective that copies buf from the member root to all the others.
func Broadcast[T any](ctx context.Context, t *Team, buf []T, root int) error {
	if isScalar[T]() && uint(root) < uint(t.Size()) {
		if called, err := t.collectives.TryBroadcast(ctx, normalizeKind(kindOf[T]()), len(buf), root, raw.Bytes(buf)); called {
			return wrapError("Broadcast", err)
		}
	}
	return t.runCollective(ctx, setBuffers(t, &call{Kind: collective.Broadcast, Root: root}, buf, nil))
}

// StartBroadcast starts a [Broadcast].
func StartBroadcast[T any](t *Team, buf []T, root int) Request {
	return t.startCollective(setBuffers(t, &call{Kind: collective.Broadcast, Root: root}, buf, nil))
}

// Gather is a collective that concatenates the members' src, in rank order, in the root's dst,
// which is Size times as long. On the other members dst is ignored.
func Gather[T any](ctx context.Context, t *Team, dst, src []T, root int) error {
	return t.runCollective(ctx, setBuffers(t, &call{Kind: collective.Gather, Root: root}, dst, src))
}

// StartGather starts a [Gather].
func StartGather[T any](t *Team, dst, src []T, root int) Request {
	return t.startCollective(setBuffers(t, &call{Kind: collective.Gather, Root: root}, dst, src))
}

// GatherV is a [Gather] in which rank i's src has counts[i] elements. Every member passes the same counts.
func GatherV[T any](ctx context.Context, t *Team, dst, src []T, counts []int, root int) error {
	return t.runCollective(ctx, setBuffers(t, &call{Kind: collective.GatherV, Counts: counts, Root: root}, dst, src))
}

// StartGatherV starts a [GatherV].
func StartGatherV[T any](t *Team, dst, src []T, counts []int, root int) Request {
	return t.startCollective(setBuffers(t, &call{Kind: collective.GatherV, Counts: counts, Root: root}, dst, src))
}

// Scatter is a collective that splits the root's src into Size equal blocks, and puts block i in
// rank i's dst. On the other members src is ignored.
func Scatter[T any](ctx context.Context, t *Team, dst, src []T, root int) error {
	return t.runCollective(ctx, setBuffers(t, &call{Kind: collective.Scatter, Root: root}, dst, src))
}

// StartScatter starts a [Scatter].
func StartScatter[T any](t *Team, dst, src []T, root int) Request {
	return t.startCollective(setBuffers(t, &call{Kind: collective.Scatter, Root: root}, dst, src))
}

// ScatterV is a [Scatter] in which block i has counts[i] elements. Every member passes the same counts.
func ScatterV[T any](ctx context.Context, t *Team, dst, src []T, counts []int, root int) error {
	return t.runCollective(ctx, setBuffers(t, &call{Kind: collective.ScatterV, Counts: counts, Root: root}, dst, src))
}

// StartScatterV starts a [ScatterV].
func StartScatterV[T any](t *Team, dst, src []T, counts []int, root int) Request {
	return t.startCollective(setBuffers(t, &call{Kind: collective.ScatterV, Counts: counts, Root: root}, dst, src))
}

// Allgather is a collective that concatenates the members' src, in rank order, in every member's
// dst, which is Size times as long.
func Allgather[T any](ctx context.Context, t *Team, dst, src []T) error {
	if isScalar[T]() && len(dst) == len(src)*t.Size() {
		element := normalizeKind(kindOf[T]())
		if called, err := t.collectives.TryAllgather(ctx, element, len(src), raw.Bytes(dst), raw.Bytes(src)); called {
			return wrapError("Allgather", err)
		}
	}
	return t.runCollective(ctx, setBuffers(t, &call{Kind: collective.Allgather}, dst, src))
}

// StartAllgather starts an [Allgather].
func StartAllgather[T any](t *Team, dst, src []T) Request {
	return t.startCollective(setBuffers(t, &call{Kind: collective.Allgather}, dst, src))
}

// AllgatherV is an [Allgather] in which rank i's src has counts[i] elements. Every member passes the same counts.
func AllgatherV[T any](ctx context.Context, t *Team, dst, src []T, counts []int) error {
	return t.runCollective(ctx, setBuffers(t, &call{Kind: collective.AllgatherV, Counts: counts}, dst, src))
}

// StartAllgatherV starts an [AllgatherV].
func StartAllgatherV[T any](t *Team, dst, src []T, counts []int) Request {
	return t.startCollective(setBuffers(t, &call{Kind: collective.AllgatherV, Counts: counts}, dst, src))
}

// Alltoall is a collective in which src and dst each consist of Size equal
// blocks. Block j of rank i's src becomes block i of rank j's dst.
func Alltoall[T any](ctx context.Context, t *Team, dst, src []T) error {
	if count := len(src) / t.Size(); isScalar[T]() && len(dst) == len(src) && len(src) == count*t.Size() {
		element := normalizeKind(kindOf[T]())
		if called, err := t.collectives.TryAlltoall(ctx, element, count, count*sizeOf[T](), raw.Bytes(dst), raw.Bytes(src)); called {
			return wrapError("Alltoall", err)
		}
	}
	return t.runCollective(ctx, setBuffers(t, &call{Kind: collective.Alltoall}, dst, src))
}

// StartAlltoall starts an [Alltoall].
func StartAlltoall[T any](t *Team, dst, src []T) Request {
	return t.startCollective(setBuffers(t, &call{Kind: collective.Alltoall}, dst, src))
}

// AlltoallV is an [Alltoall] in which block i of dst has dstCounts[i] elements, and
// block i of src has srcCounts[i]. If rank i's srcCounts[j] is not rank j's
// dstCounts[i], that is an [ErrMismatch].
func AlltoallV[T any](ctx context.Context, t *Team, dst, src []T, dstCounts, srcCounts []int) error {
	c := &call{Kind: collective.AlltoallV, Counts: dstCounts, SrcCounts: srcCounts}
	return t.runCollective(ctx, setBuffers(t, c, dst, src))
}

// StartAlltoallV starts an [AlltoallV].
func StartAlltoallV[T any](t *Team, dst, src []T, dstCounts, srcCounts []int) Request {
	return t.startCollective(setBuffers(t, &call{Kind: collective.AlltoallV, Counts: dstCounts, SrcCounts: srcCounts}, dst, src))
}

type call = collective.Call

// isScalar reports whether T is a boolean or a number, which its kind describes in full.
func isScalar[T any]() bool { return kindOf[T]() <= reflect.Complex128 }

// setBuffers sets the buffers of c and their element type.
func setBuffers[T any](t *Team, c *call, dst, src []T) *call {
	c.Dst, c.Src, c.ElementSize, c.Element = raw.Bytes(dst), raw.Bytes(src), sizeOf[T](), normalizeKind(kindOf[T]())
	if !isValidElement[T]() {
		c.ValidationErr = checkElement[T]()
	} else if c.Element == reflect.Struct || c.Element == reflect.Array {
		c.Shape = t.getTypeDigest(reflect.TypeFor[T]())
	}
	return c
}

// setReduction sets the buffers of c and a built-in operator.
func setReduction[T Number](c *call, dst, src []T, op Op) *call {
	c.Dst, c.Src, c.ElementSize, c.Function = raw.Bytes(dst), raw.Bytes(src), sizeOf[T](), getFunction[T](op)
	if !c.Function.Reduces() {
		c.ValidationErr = newUnsupportedError(c.Function)
	}
	return c
}

// normalizeKind makes int and uint the same as int64 and uint64, as reductions do.
func normalizeKind(kind reflect.Kind) reflect.Kind {
	if kind == reflect.Int || kind == reflect.Uint {
		return kind + reflect.Int64 - reflect.Int
	}
	return kind
}

// getTypeDigest returns a digest of a type's layout. Names are ignored, since different programs may be in one team.
func (t *Team) getTypeDigest(of reflect.Type) collective.Digest {
	if known, ok := t.typeDigests.Load(of); ok {
		return known.(collective.Digest)
	}
	digest := collective.Digest(0).With(uint64(normalizeKind(of.Kind()))).With(uint64(of.Size()))
	switch of.Kind() {
	case reflect.Array:
		digest = digest.With(uint64(t.getTypeDigest(of.Elem())))
	case reflect.Struct:
		for field := range of.Fields() {
			digest = digest.With(uint64(t.getTypeDigest(field.Type)))
		}
	}
	t.typeDigests.Store(of, digest)
	return digest
}

func (t *Team) runCollective(ctx context.Context, c *call) error {
	if err := t.checkCall(c); err != nil {
		return t.rejectCollective(c.Kind.String(), err)
	}
	if err := t.collectives.Run(ctx, c); err != nil {
		return wrapError(c.Kind.String(), err)
	}
	return nil
}

func (t *Team) startCollective(c *call) Request {
	if err := t.checkCall(c); err != nil {
		t.collectives.Skip(wrapError(c.Kind.String(), err))
		return newFailedRequest(err)
	}
	return Request{t.collectives.Start(c)}
}

// rejectCollective reports an invalid collective call, and keeps the other members from waiting for it.
func (t *Team) rejectCollective(name string, err error) error {
	err = wrapError(name, err)
	t.collectives.Skip(err)
	return err
}

// runSetupAllgather runs the Allgather of a setup collective, such as Split or NewArray.
func runSetupAllgather[T any](ctx context.Context, t *Team, kind collective.Kind, all []T, local ...T) error {
	return t.collectives.Run(ctx, &call{
		Kind: kind, Dst: raw.Bytes(all), Src: raw.Bytes(local), ElementSize: sizeOf[T](), Count: len(local),
	})
}

// checkCall validates the arguments of c. It sets c.Count, and clears a buffer that is to be ignored.
func (t *Team) checkCall(c *call) (err error) {
	if c.ValidationErr != nil || c.Kind == collective.Barrier || c.Kind.HasOwnBuffers() {
		return c.ValidationErr
	}
	if c.Kind.Rooted() && uint(c.Root) >= uint(t.Size()) {
		return t.checkRank("root", c.Root)
	}
	// The long buffer has a block for each rank, and the short one has the caller's.
	long, short, longName, shortName := &c.Dst, &c.Src, "dst", "src"
	switch c.Kind.OnSlices() {
	case collective.Broadcast:
		c.Count = c.Elements(c.Dst)
		return nil
	case collective.Alltoall, collective.AlltoallV:
		return t.checkAlltoall(c)
	case collective.Scatter, collective.ScatterV, collective.ReduceScatter, collective.ReduceScatterV:
		long, short, longName, shortName = short, long, shortName, longName
	}
	ignored := c.Kind.Rooted() && c.Root != t.Rank()
	c.Count = c.Elements(*short)
	if ignored {
		*long = nil
	}
	switch c.Kind.OnSlices() {
	case collective.Reduce, collective.Allreduce, collective.Scan, collective.ExclusiveScan:
		if !ignored && len(c.Dst) != len(c.Src) {
			return newInvalidError("dst has %d elements and src has %d", c.Elements(c.Dst), c.Count)
		}
		return nil
	}
	if !c.Kind.Varies() {
		if !ignored && len(*long) != len(*short)*t.Size() {
			return newInvalidError("%s has %d elements, but %d ranks with %d each need %d",
				longName, c.Elements(*long), t.Size(), c.Count, c.Count*t.Size())
		}
		return nil
	}
	c.Count, err = t.sumCounts("counts", c.Counts, c.ElementSize)
	if err != nil {
		return err
	}
	if count := c.Counts[t.Rank()]; len(*short) != count*c.ElementSize {
		return newInvalidError("%s has %d elements, but counts[%d] is %d", shortName, c.Elements(*short), t.Rank(), count)
	}
	if !ignored && len(*long) != c.Count*c.ElementSize {
		return newInvalidError("%s has %d elements, but counts adds up to %d", longName, c.Elements(*long), c.Count)
	}
	return nil
}

func (t *Team) checkAlltoall(c *call) error {
	dst, src := c.Elements(c.Dst), c.Elements(c.Src)
	if c.Kind.OnSlices() == collective.Alltoall {
		c.Count = src / t.Size()
		if dst != src || src != c.Count*t.Size() {
			return newInvalidError("dst has %d elements and src has %d, but both must be the same multiple of %d", dst, src,
				t.Size())
		}
		return nil
	}
	incoming, err := t.sumCounts("dstCounts", c.Counts, c.ElementSize)
	if err != nil {
		return err
	}
	outgoing, err := t.sumCounts("srcCounts", c.SrcCounts, c.ElementSize)
	switch rank := t.Rank(); {
	case err != nil:
		return err
	case dst != incoming:
		return newInvalidError("dst has %d elements, but dstCounts adds up to %d", dst, incoming)
	case src != outgoing:
		return newInvalidError("src has %d elements, but srcCounts adds up to %d", src, outgoing)
	case c.Counts[rank] != c.SrcCounts[rank]:
		return newInvalidError("dstCounts[%d] is %d and srcCounts[%[1]d] is %[3]d, but both are the caller's own block",
			rank, c.Counts[rank], c.SrcCounts[rank])
	}
	return nil
}

// sumCounts validates counts, which has an entry for each rank, and returns its sum.
func (t *Team) sumCounts(name string, counts []int, elementSize int) (total int, err error) {
	if len(counts) != t.Size() {
		return 0, newInvalidError("%s has %d entries for a team of %d", name, len(counts), t.Size())
	}
	maxCount := math.MaxInt / elementSize
	for rank, count := range counts {
		if count < 0 || count > maxCount-total {
			return 0, newInvalidError("%s[%d] cannot be %d", name, rank, count)
		}
		total += count
	}
	return total, nil
}
