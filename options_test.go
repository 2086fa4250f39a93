package weft_test

import (
	"errors"
	"strings"
	"testing"

	"github.com/weft/weft"
)

func TestInvalidNetworkSettings(t *testing.T) {
	for setting, expected := range map[string]string{
		"WEFT_PORTS=many":             "WEFT_PORTS",
		"WEFT_PORTS=9-8":              "9 to 8",
		"WEFT_PORTS=65536":            "65536",
		"WEFT_PLAINTEXT=maybe":        "WEFT_PLAINTEXT",
		"WEFT_KEEPALIVE=30":           "WEFT_KEEPALIVE",
		"WEFT_KEEPALIVE=1s":           "from 2s",
		"WEFT_INTERFACES=ib0,10.0/8":  "10.0/8",
		"WEFT_INTERFACES=eth[0":       "eth[0",
		"WEFT_NICS=mlx5_[0":           "WEFT_NICS",
		"WEFT_TRAFFIC_CLASS=high":     "WEFT_TRAFFIC_CLASS",
		"WEFT_TRAFFIC_CLASS=256":      "traffic class 256",
		"WEFT_SERVICE_LEVEL=16":       "service level 16",
		"WEFT_PARTITION_KEY=0x8000":   "partition key 0x8000",
		"WEFT_TRANSPORT=no-such-name": "no-such-name",
	} {
		t.Run(setting, func(t *testing.T) {
			name, value, _ := strings.Cut(setting, "=")
			t.Setenv(name, value)
			if _, err := weft.Open(); !errors.Is(err, weft.ErrInvalid) || !strings.Contains(err.Error(), expected) {
				t.Errorf("got %v", err)
			}
		})
	}
}

// A rank's clients hold the secret of WithSecret, so it must not let them impersonate a rank.
func TestClientSecretIsNotUsedForTheCoordinator(t *testing.T) {
	for name, value := range map[string]string{"WEFT_RANK": "0", "WEFT_SIZE": "2", "WEFT_COORDINATOR": "127.0.0.1",
		"WEFT_START_TIMEOUT": "10ms"} {
		t.Setenv(name, value)
	}
	if _, err := weft.Join(t.Context(), serviceSecret); err == nil || !strings.Contains(err.Error(), "set WEFT_SECRET") {
		t.Errorf("got %v, expected an error that asks for WEFT_SECRET", err)
	}
}

func TestOptionOverridesItsVariable(t *testing.T) {
	t.Setenv("WEFT_PORTS", "9-8")
	if _, err := weft.Open(weft.WithPorts(7, 6)); !errors.Is(err, weft.ErrInvalid) || !strings.Contains(err.Error(), "7 to 6") {
		t.Errorf("got %v", err)
	}
}

func TestNilOptionIsAnError(t *testing.T) {
	if _, err := weft.Join(t.Context(), nil); !errors.Is(err, weft.ErrInvalid) {
		t.Errorf("Join returned %v", err)
	}
}

func TestInvalidOptionsNameTheirCause(t *testing.T) {
	runRanks(t, 1, func(r rank) {
		for word, option := range map[string]weft.Option{
			"nonexistent": weft.WithTransport("nonexistent"), "WithBudget": weft.WithBudget(-1),
			"stall": weft.WithStallLimit(0), "secret": weft.WithSecret(nil),
			"10.0/8": weft.WithNICs("10.0/8"), "traffic class -1": weft.WithTrafficClass(-1),
			"service level -1": weft.WithServiceLevel(-1), "partition key 0x10000": weft.WithPartitionKey(1 << 16),
		} {
			requireError(dropValue(weft.Join(r.ctx, option)), weft.ErrInvalid, word)
		}
	})
}
