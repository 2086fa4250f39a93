package engine

import (
	"fmt"

	"github.com/weft/weft/internal/wire"
)

// dispatchFrame handles any frame but a short active message.
func (e *Engine) dispatchFrame(c *conn, h wire.Header, body []byte) {
	if h.Channel() >= wire.ChannelCount {
		e.failProtocol(c, h)
		return
	}
	switch h.Kind() {
	case wire.Short:
		e.onShortMessage(c, h, body)
	case wire.Data:
		e.onData(c, h, body, keepLock)
	case wire.Eager, wire.RTS:
		e.onTransfer(c, h, body)
	case wire.CTS:
		e.onCTS(c, h)
	case wire.ATS:
		e.onATS(c, h)
	case wire.FIN:
		e.onFIN(c, h)
	case wire.NACK:
		e.onNACK(c, h)
	case wire.Abort:
		e.onAbort(c, h)
	case wire.Put, wire.Get, wire.PutStrided, wire.GetStrided, wire.Atomic:
		e.onRMARequest(c, h, body)
	case wire.Flush:
		e.onFlush(c, h)
	case wire.Response:
		e.onResponse(c, h, body)
	case wire.Credit:
		e.onCredit(c, h)
	case wire.CreditRequest:
		e.onCreditRequest(c, h)
	case wire.WindowRequest, wire.WindowGrant, wire.WindowRelease:
		e.onWindowFrame(c, h)
	case wire.AMRejected:
		e.onAMRejected(c, h)
	case wire.CloseTeam:
		e.onCloseTeam(c, h)
	case wire.Suspend:
		e.onSuspend(c, h)
	case wire.Resume:
		e.onResume(c, h)
	case wire.DeadlockProbe:
		e.onDeadlockProbe(h)
	case wire.Wakeup:
		e.onWakeup(c, h)
	case wire.RMACompletion:
		e.onRMACompletion(c, h)
	case wire.RemoteKeyRequest:
		e.onRemoteKeyRequest(c, h)
	case wire.RemoteKey:
		e.onRemoteKey(c, h, body)
	case wire.Revoke:
		e.onRevoke(c, h, body)
	case wire.CheckSignature:
		e.onCheckSignature(c, h, body)
	case wire.Agree:
		e.onAgree(c, h, body)
	case wire.PeerFailed:
		e.onPeerFailed(c, h, body)
	case wire.PeerJoined:
		e.onPeerJoined(c, h, body)
	case wire.DialRequest:
		e.onDialRequest(c, h)
	case wire.Closing:
		e.onClosing(c)
	case wire.CloseToken:
		e.onCloseToken(c)
	case wire.Disconnect:
		e.onDisconnect(c)
	case wire.LinkFailed:
		e.failConnection(c, c.link.Err())
	default:
		e.failProtocol(c, h)
	}
}

// failProtocol fails the connection of a peer that has violated the protocol.
func (e *Engine) failProtocol(c *conn, h wire.Header) {
	e.failConnection(c, fmt.Errorf("protocol violation: invalid frame of kind %d on channel %d", h.Kind(), h.Channel()))
}
