package docs

import (
	"go/types"
	"io/fs"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"
)

func TestSettingsHasEveryOption(t *testing.T) {
	listed, names := findCaptures(codeSpan, strings.Join(findCaptures(firstColumn, readFile(t, "settings.md")), " ")),
		listPublicNames(t)
	for name, object := range names {
		call, isCall := object.Type().(*types.Signature)
		if isCall && call.Results().Len() == 1 && call.Results().At(0).Type() == names["Option"].Type() &&
			!slices.Contains(listed, strings.TrimPrefix(name, "weft.")) {
			t.Errorf("settings.md has no row for %s", name)
		}
	}
}

var (
	variable        = regexp.MustCompile(`\b(WEFT_[A-Z_]+)`)
	variableLiteral = regexp.MustCompile(`"(WEFT_[A-Z_]+)["=]`)
)

// findVariables returns the environment variables that the library and the command use, excluding the
// test and benchmark tools.
func findVariables(t *testing.T) (all []string) {
	err := fs.WalkDir(os.DirFS(".."), ".", func(path string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil:
			return err
		case slices.Contains([]string{"bench", "internal/cluster", "internal/faults"},
			path), entry.Name() == "testdata", entry.IsDir() && path == ".git":
			return fs.SkipDir
		case strings.HasSuffix(path, ".go") && !strings.HasSuffix(path, "_test.go"):
			all = append(all, findCaptures(variableLiteral, readFile(t, "../"+path))...)
		}
		return nil
	})
	if err != nil {
		t.Fatal(err)
	}
	return all
}

func TestSettingsHasEveryVariableAndNoOther(t *testing.T) {
	used, listed := findVariables(t), findCaptures(variable, readFile(t, "settings.md"))
	for _, name := range used {
		if !slices.Contains(listed, name) {
			t.Errorf("settings.md lacks %s", name)
		}
	}
	for _, name := range listed {
		if !slices.Contains(used, name) {
			t.Errorf("settings.md has %s, which nothing reads or sets", name)
		}
	}
}
