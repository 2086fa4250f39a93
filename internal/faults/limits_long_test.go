//go:build long

package faults

import (
	"cmp"
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/weft/weft"
)

func TestLongAKilledPeerIsNamedWithinASecond(t *testing.T) { killDuringEveryCall(t, time.Second) }

func TestLongFailingSendersDoNotAffectOthers(t *testing.T) { failSenders(t, 500) }

func TestLongCanceledCollectives(t *testing.T) { cancelCollectives(t, 30) }

func TestLongCanceledTransfers(t *testing.T) { cancelTransfers(t, 64<<20, 16) }

func TestLongTimeoutsLeakNoMemory(t *testing.T) { runTimeouts(t, 100_000) }

func TestLongASleepingReceiverLosesNothing(t *testing.T) {
	floodSleepingReceiver(t, 1_000_000, 256<<20)
}

// This moves 24 GiB and takes a little over 8 GiB of memory, so its name keeps it out of the usual long tests.
func TestMessagesPast32Bits(t *testing.T) {
	const stride = 4093
	runPair(t, func(ctx context.Context, world *weft.Team, other *weft.Peer) error {
		buf, received := make([]byte, 1<<32+1), make(chan int, 1)
		world.HandleInto(0, func(int, []byte, int) []byte { return buf }, func(m *weft.Message) { received <- len(m.Payload) })
		for key, length := range []int{1<<31 - 1, 1<<31 + 1, 1<<32 + 1, 1<<32 - 1} {
			// Every stride-th byte of the payload, counted from its last, depends on its offset.
			samples := func(yield func(*byte, byte) bool) {
				for i := length - 1; i >= 0 && yield(&buf[i], byte(i%251+key+1)); i -= stride {
					continue
				}
			}
			var status weft.Status
			err, useAM := world.Barrier(ctx), key == 3
			if world.Rank() == 0 {
				for b, sample := range samples {
					*b = sample
				}
			}
			switch {
			case err != nil:
			case world.Rank() == 0 && useAM:
				status.Len, err = length, other.Post(ctx, 0, nil, buf[:length])
			case world.Rank() == 0:
				status.Len, err = length, weft.Send(ctx, other, 0, buf[:length])
			case useAM:
				status.Len = <-received
			default:
				status, err = weft.Recv(ctx, other, 0, buf)
			}
			for b, sample := range samples {
				if *b != sample || status.Len != length {
					return cmp.Or(err, fmt.Errorf("a payload of %d bytes arrived corrupted, or with the wrong length (%d)", length, status.Len))
				}
			}
			if err != nil {
				return err
			}
		}
		return nil
	})
}

func TestLongNoWakeupIsLost(t *testing.T) { pingPongWithPauses(t, 1_000_000) }

func TestLongSendsOutliveTheirEndpoint(t *testing.T) { closeAfterSending(t, 1000) }

func TestLongChecksPass(t *testing.T) {
	forEachTransport(t, func(t *testing.T, transport string) { runChecks(t, transport, 1, 2, 3, 8) })
}

func TestLongMessageChecksPassWhenOversubscribed(t *testing.T) { runMessageChecks(t, "32") }
