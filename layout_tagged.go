package weft

import (
	"context"

	"github.com/weft/weft/internal/layout"
	"github.com/weft/weft/internal/raw"
	"github.com/weft/weft/internal/wire"
)

// SendLayout is [Send] for the elements that l selects of src. The message is the same as one
// from a slice of those elements, so any receive can match it.
func SendLayout[T any](ctx context.Context, to *Peer, tag Tag, src []T, l Layout) error {
	if !isValidElement[T]() || !l.fits(len(src)) || !to.isValidDestination(tag) {
		if err := checkMessageSource(to, tag, src, &l); err != nil {
			return wrapError("SendLayout", err)
		}
	}
	m := to.source.Member
	if m.TrySendShortLayout(wire.TaggedChannel, uint64(tag), raw.Bytes(src), &l.l, newReceiveElement[T]()).Started() {
		return nil
	}
	return wrapError("SendLayout", m.SendLayout(ctx, wire.TaggedChannel, uint64(tag), raw.Bytes(src), &l.l, newReceiveElement[T]()))
}

// StartSendLayout starts a [SendLayout]. The selected elements must not change until the request has completed.
func StartSendLayout[T any](to *Peer, tag Tag, src []T, l Layout) Request {
	if err := checkMessageSource(to, tag, src, &l); err != nil {
		return newFailedRequest(err)
	}
	return Request{to.source.Member.StartSendLayout(wire.TaggedChannel, uint64(tag), raw.Bytes(src), &l.l, newReceiveElement[T]())}
}

// RecvLayout is [Recv] into the elements that l selects of dst, of a message from any send. A shorter message fills the
// first of them. No other element is accessed. A layout that selects an element twice is [ErrInvalid].
func RecvLayout[T any](ctx context.Context, from *Peer, tag Tag, dst []T, l Layout) (Status, error) {
	if !isValidElement[T]() || !l.fitsDisjoint(len(dst)) || from.err != nil {
		if err := checkMessageDestination(from, dst, &l); err != nil {
			return skipReceive("RecvLayout", err)
		}
	}
	result, err := from.source.RecvLayout(ctx, uint64(tag), raw.Bytes(dst), &l.l, newReceiveElement[T]())
	return newStatus(result), wrapError("RecvLayout", err)
}

// StartRecvLayout starts a [RecvLayout]. The selected elements must not be accessed until the request has completed.
func StartRecvLayout[T any](from *Peer, tag Tag, dst []T, l Layout) Request {
	if err := checkMessageDestination(from, dst, &l); err != nil {
		return from.newSkippedReceive(err)
	}
	return Request{from.source.StartRecvLayout(uint64(tag), raw.Bytes(dst), &l.l, newReceiveElement[T]())}
}

// fits and fitsDisjoint make the usual check a comparison. Generic code inlines them, but not the methods that they call.
func (l *Layout) fits(length int) bool         { return l.l.Fits(length) }
func (l *Layout) fitsDisjoint(length int) bool { return l.l.Fits(length) && l.l.IsDisjoint() }

// selectView applies the layout of view to slice. name is for an error message.
func selectView[T any](view *layout.View, name string, slice []T) error {
	if !isValidElement[T]() {
		return checkElement[T]()
	}
	if err := view.Select(raw.Bytes(slice), len(slice), sizeOf[T]()); err != nil {
		return newInvalidError("%s: %v", name, err)
	}
	return nil
}

// checkMessageSource checks the arguments of a send. The layout is checked even for the null peer.
func checkMessageSource[T any](to *Peer, tag Tag, src []T, l *Layout) error {
	err := selectView(&layout.View{Layout: &l.l}, "src", src)
	if err == nil && !to.isValidDestination(tag) {
		return newSendArgumentError[T](to, tag)
	}
	return err
}

func checkMessageDestination[T any](from *Peer, dst []T, l *Layout) error {
	view := layout.View{Layout: &l.l}
	err := selectView(&view, "dst", dst)
	if err == nil && !l.l.IsDisjoint() {
		err = from.team.checkDisjoint(view)
	}
	if err != nil {
		return err
	}
	return from.err
}

// checkDisjoint returns an error if the views of a destination, one or one for each rank, select an element twice.
func (t *Team) checkDisjoint(views ...layout.View) error {
	overlap, found := t.endpoint.engine.Overlaps.Find(views)
	switch {
	case !found:
		return nil
	case len(views) == 1:
		return newInvalidError("the destination's layout overlaps itself: it selects index %d twice", overlap.Element)
	}
	return newInvalidError("the destination's layouts overlap: that of rank %d selects index %d again", overlap.View, overlap.Element)
}
