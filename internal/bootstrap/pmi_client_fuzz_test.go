package bootstrap

import (
	"strings"
	"testing"
	"time"
)

// scriptedLauncher returns fixed replies to any request, and then end of file.
type scriptedLauncher struct{ *strings.Reader }

func (scriptedLauncher) Write(b []byte) (int, error)     { return len(b), nil }
func (scriptedLauncher) Close() error                    { return nil }
func (scriptedLauncher) SetReadDeadline(time.Time) error { return nil }

// For any replies, a rank gets a secret and addresses of valid size, or an error.
func FuzzLauncherReplies(f *testing.F) {
	const initReply, putReply, barrierReply = "cmd=response_to_init kvsname=job\n", "cmd=put_result rc=0\n", "cmd=barrier_out\n"
	secret := "cmd=get_result value=w" + strings.Repeat("A", 43) + "\n"
	const address = "cmd=get_result value=mb25l\ncmd=get_result value=wb25l\n"
	f.Add(initReply+putReply+barrierReply+secret+address+"cmd=finalize_ack\n", uint8(1))
	f.Add(initReply+putReply+putReply+barrierReply+address, uint8(0))
	f.Add("cmd=response_to_init blame=1\ncmd=my_kvsname\n"+putReply+barrierReply+secret+"cmd=get_result rc=-1 msg=no_such_key\n",
		uint8(1))
	f.Fuzz(func(t *testing.T, replies string, rank uint8) {
		j := &pmiJob{rank: int(rank % 2), size: 2, client: newPMIClient(scriptedLauncher{strings.NewReader(replies)})}
		defer func() { _ = j.Close() }()
		if j.initialize(t.Context()) != nil {
			return
		}
		if secret, err := j.Exchange(t.Context(), []byte("address")); err == nil && len(secret) != SecretSize {
			t.Errorf("the secret has %d bytes", len(secret))
		}
		if address, err := j.LookupAddress(t.Context(), 1-j.rank); err == nil && checkAddressSize(address) != nil {
			t.Errorf("an address has %d bytes", len(address))
		}
	})
}
