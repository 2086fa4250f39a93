// Package mirrortest compares Go mirrors of C structs and constants with a library's headers, by means of gcc.
package mirrortest

import (
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"os/exec"
	"reflect"
	"strings"
	"testing"
)

// Struct describes the C struct of a mirror, whose fields name their members in the tag "c".
type Struct struct {
	Name string
	// Whole says that the mirror has to be as long as the struct.
	Whole bool
}

// Compare fails t unless the headers agree with mirrors, and with constants, whose names lack prefix.
// mirrors must have every type of the file structs.go.
func Compare(t *testing.T, headers []string, mirrors map[reflect.Type]Struct, prefix string, constants map[string]uint64) {
	if declared := countTypes(t, "structs.go"); declared != len(mirrors) {
		t.Errorf("structs.go has %d types, and %d are compared", declared, len(mirrors))
	}
	var source strings.Builder
	for _, header := range append([]string{"stddef.h"}, headers...) {
		fmt.Fprintf(&source, "#include <%s>\n", header)
	}
	assert := func(format string, args ...any) {
		condition := fmt.Sprintf(format, args...)
		fmt.Fprintf(&source, "_Static_assert(%s, %q);\n", condition, condition)
	}
	for mirror, c := range mirrors {
		if c.Whole {
			assert("sizeof(struct %s) == %d", c.Name, mirror.Size())
		}
		for field := range mirror.Fields() {
			if member := field.Tag.Get("c"); field.Name != "_" {
				assert("offsetof(struct %s, %s) == %d", c.Name, member, field.Offset)
				assert("sizeof(((struct %s *)0)->%s) == %d", c.Name, member, field.Type.Size())
			}
		}
	}
	for name, value := range constants {
		assert("%s%s == %dULL", prefix, name, value)
	}
	compiler := exec.CommandContext(t.Context(), "gcc", "-fsyntax-only", "-x", "c", "-")
	compiler.Stdin = strings.NewReader(source.String())
	if out, err := compiler.CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
}

func countTypes(t *testing.T, path string) (count int) {
	file, err := parser.ParseFile(token.NewFileSet(), path, nil, 0)
	if err != nil {
		t.Fatal(err)
	}
	for node := range ast.Preorder(file) {
		if _, ok := node.(*ast.TypeSpec); ok {
			count++
		}
	}
	return count
}
