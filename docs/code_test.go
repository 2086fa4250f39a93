package docs

import (
	"fmt"
	"go/ast"
	"go/importer"
	"go/parser"
	"go/token"
	"go/types"
	"io"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"sync"
	"testing"
)

const module = "github.com/weft/weft"

// The packages that a code block may use without importing them.
var (
	publicPackages   = []string{module, module + "/wefttest", module + "/weftnet", module + "/rpc", module + "/cartesian", module + "/rdma", module + "/ofi", module + "/pmix", module + "/cuda"}
	standardPackages = []string{"context", "errors", "expvar", "fmt", "math", "net", "net/http", "sync", "testing", "time"}
)

var fileSet = token.NewFileSet()

// loadImporter returns an importer for those packages, from one build.
var loadImporter = sync.OnceValues(func() (types.Importer, error) {
	args := append([]string{"list", "-export", "-deps", "-f", "{{.ImportPath}} {{.Export}}"}, publicPackages...)
	out, err := exec.Command("go", append(args, standardPackages...)...).Output()
	files := map[string]string{}
	for line := range strings.Lines(string(out)) {
		path, file, _ := strings.Cut(strings.TrimSpace(line), " ")
		files[path] = file
	}
	return importer.ForCompiler(fileSet, "gc", func(path string) (io.ReadCloser, error) { return os.Open(files[path]) }), err
})

func getImporter(t *testing.T) types.Importer {
	all, err := loadImporter()
	if err != nil {
		t.Fatalf("go list: %v", err)
	}
	return all
}

// A block of Go is a whole file, a function, or statements. Statements may use ctx, world,
// endpoint and err, and any parameters that a comment before the block gives them:
//
//	<!-- given: left, right *weft.Peer -->
var goBlock = regexp.MustCompile("(?ms)(?:^<!-- given: ([^\n]*) -->\n)?^```go\n(.*?)^```$")

// wrapAsFile returns a block as a file, and whether it was one already.
func wrapAsFile(page string, line int, given, block string) (source string, whole bool) {
	located := fmt.Sprintf("//line %s:%d\n%s", page, line, block)
	if strings.HasPrefix(block, "package ") {
		return located, true
	}
	if !strings.HasPrefix(block, "func ") {
		located = fmt.Sprintf("func _(ctx context.Context, world *weft.Team, endpoint *weft.Endpoint, %s) (err error) {{\n%s}; return }", given, located)
	}
	imports := strings.Join(append(standardPackages, publicPackages...), `"; "`)
	return fmt.Sprintf("package main\nimport (\"%s\")\n%s", imports, located), false
}

// The blocks of one page are one package, so a later one can use what an earlier one declares.
func TestCodeCompiles(t *testing.T) {
	for _, page := range listPages(t) {
		text := readFile(t, page)
		var files []*ast.File
		isWhole := map[*token.File]bool{}
		for _, at := range goBlock.FindAllStringSubmatchIndex(text, -1) {
			source, whole := wrapAsFile(page, strings.Count(text[:at[4]], "\n")+1, text[max(at[2], 0):max(at[3], 0)],
				text[at[4]:at[5]])
			file, err := parser.ParseFile(fileSet, page, source, parser.SkipObjectResolution)
			if err != nil {
				t.Fatal(err)
			}
			files, isWhole[fileSet.File(file.Pos())] = append(files, file), whole
		}
		if len(files) != strings.Count(text, "```go") {
			t.Errorf("%s has a block of Go that is indented or not closed", page)
		}
		config := types.Config{Importer: getImporter(t), Error: func(err error) {
			typeErr := err.(types.Error) //nolint:errorlint // it is documented to be one
			if isWhole[fileSet.File(typeErr.Pos)] || !strings.Contains(typeErr.Msg, "and not used") {
				t.Error(err)
			}
		}}
		_, _ = config.Check("main", fileSet, files, nil) // each error has been reported
	}
}

// listPublicNames returns what the public packages export, in each way that a page may write it.
func listPublicNames(t *testing.T) map[string]types.Object {
	names := map[string]types.Object{}
	for _, path := range publicPackages {
		pkg, err := getImporter(t).Import(path)
		if err != nil {
			t.Fatal(err)
		}
		names[pkg.Name()] = types.NewPkgName(token.NoPos, nil, pkg.Name(), pkg)
		for _, name := range pkg.Scope().Names() {
			if object := pkg.Scope().Lookup(name); object.Exported() {
				names[pkg.Name()+"."+name] = object
				if path == module {
					names[name] = object
				}
			}
		}
	}
	return names
}

var (
	selector    = regexp.MustCompile(`^\*?(\w+)\.([A-Z]\w*)`)
	option      = regexp.MustCompile(`^With[A-Z]\w*`)
	firstColumn = regexp.MustCompile(`(?m)^\| ([^|]+) \|`)
)

func TestNamesExist(t *testing.T) {
	names := listPublicNames(t)
	for _, page := range listPages(t) {
		for _, span := range findCaptures(codeSpan, readProse(t, page)) {
			found := !option.MatchString(span) || names[option.FindString(span)] != nil
			if match := selector.FindStringSubmatch(span); match != nil {
				switch owner := names[match[1]].(type) {
				case *types.PkgName:
					found = names[match[1]+"."+match[2]] != nil
				case *types.TypeName:
					member, _, _ := types.LookupFieldOrMethod(owner.Type(), true, nil, match[2])
					found = member != nil
				}
			}
			if !found {
				t.Errorf("%s: there is no %s", page, span)
			}
		}
	}
	for _, cell := range findCaptures(firstColumn, readFile(t, "porting.md")) {
		for _, span := range findCaptures(codeSpan, cell) {
			if name, _, _ := strings.Cut(span, "."); names[name] == nil {
				t.Errorf("porting.md: there is no %s", span)
			}
		}
	}
}
