package engine

import (
	"context"
	"math"
	"slices"
	"testing"

	"github.com/weft/weft/internal/memory"
)

// Team numbers are the engine's one counter that is narrow enough to wrap.
func TestTeamNumbersWrapAroundThoseInUse(t *testing.T) {
	e, err := New(Config{Size: 1, Segments: new(memory.Table), BufferLimit: 1 << 20, NewCollectiveHook: newNoCollectives})
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _, _ = e.Close(context.Background(), func() {}) }()
	held := e.NewTeam().id
	// On a client-server connection, 0 stands for the dialed team even once the world is gone.
	e.World().Free(false)
	e.teams.lastID = math.MaxUint32 - 1
	if got := []uint32{held, e.NewTeam().id, e.NewTeam().id}; !slices.Equal(got, []uint32{1, math.MaxUint32, 2}) {
		t.Errorf("the teams have the numbers %v", got)
	}
}
