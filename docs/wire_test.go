package docs

import (
	"fmt"
	"go/types"
	"slices"
	"strings"
	"testing"

	"github.com/weft/weft/internal/wire"
)

func TestWireHasEveryKindOfFrame(t *testing.T) {
	page := readFile(t, "wire.md")
	if !strings.Contains(page, fmt.Sprintf("wire version %d,", wire.Version)) {
		t.Errorf("wire.md is not of version %d", wire.Version)
	}
	pkg, err := getImporter(t).Import(module + "/internal/wire")
	if err != nil {
		t.Fatal(err)
	}
	neverSent := []string{"None", "RMACompletion", "Fragment", "Wrap", "LinkFailed"}
	for _, name := range pkg.Scope().Names() {
		kind, isConstant := pkg.Scope().Lookup(name).(*types.Const)
		if isConstant && kind.Type() == pkg.Scope().Lookup("Kind").Type() && !slices.Contains(neverSent, name) &&
			!strings.Contains(page, fmt.Sprintf("| %v | `%s` |", kind.Val(), name)) {
			t.Errorf("wire.md has no row for kind %v, %s", kind.Val(), name)
		}
	}
}
