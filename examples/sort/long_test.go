//go:build long

package main

import (
	"testing"

	"github.com/weft/weft"
)

func TestLongPublishedValues(t *testing.T) {
	requireVerified(t, "A", 4)
	requireVerified(t, "A", 3, weft.WithTransport("tcp"))
	requireVerified(t, "B", 2)
}
