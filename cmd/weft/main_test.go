package main

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/spf13/pflag"
)

// The executables under test, built once. They are real binaries because the
// launcher runs itself and its tests kill it.
var weftPath, rankPath, memberPath string

// mockShellPath is the file of mockRemoteShell.
var mockShellPath string

func TestMain(m *testing.M) {
	dir, err := os.MkdirTemp("", "weft-test-")
	if err != nil {
		panic(err)
	}
	defer os.RemoveAll(dir) //nolint:errcheck // nothing to do about it

	weftPath, rankPath, memberPath = filepath.Join(dir, "weft"), filepath.Join(dir, "rank"), filepath.Join(dir, "member")
	build := exec.Command("go", "build", "-buildvcs=false", "-ldflags=-w", "-o", dir, ".", "./testdata/rank", "./testdata/member")
	if output, err := build.CombinedOutput(); err != nil {
		panic(fmt.Sprintf("go build: %v\n%s", err, output))
	}
	mockShellPath = filepath.Join(dir, "mock", "shell")
	err = errors.Join(os.Mkdir(filepath.Dir(mockShellPath), 0o755), os.WriteFile(mockShellPath, []byte(mockRemoteShell), 0o644),
		os.WriteFile(filepath.Join(dir, "mock", "uname"), []byte(mockUname), 0o755))
	if err != nil {
		panic(err)
	}
	m.Run()
}

func TestEveryHelpHasExamplesThatParse(t *testing.T) {
	root := newRootCommand()
	for _, cmd := range append(root.Commands(), root) {
		got := runWeft(t, append(strings.Fields(cmd.CommandPath())[1:], "--help")...)
		if got.status != 0 || !strings.Contains(cmd.Example, cmd.CommandPath()) || !strings.Contains(got.stdout, cmd.Example) {
			t.Errorf("%s --help shows no example: %v", cmd.CommandPath(), got)
		}
		for line := range strings.Lines(cmd.Example) {
			example, args, err := newRootCommand().Find(strings.Fields(line)[1:])
			if err == nil {
				err = example.ParseFlags(args)
			}
			if err != nil {
				t.Errorf("%s: %v", strings.TrimSpace(line), err)
			}
		}
	}
}

func TestVersion(t *testing.T) {
	if got := runWeft(t, "--version"); got.status != 0 || !strings.HasPrefix(got.stdout, "weft version ") {
		t.Errorf("got %v", got)
	}
}

func TestUsageErrors(t *testing.T) {
	for _, c := range []struct{ args, expected string }{
		{"bogus", `unknown command "bogus"`},
		{"run -n 2 --color true", "unknown flag: --color"},
		{"run -n 2", "no program to run"},
		{"run true -n 2", "-n is missing"},
		{"run -n 0 true", "-n is 0"},
		{"run -np -4 true", "-n is -4"},
		{"run -n 9223372036854775807 true", "-n is 9223372036854775807"},
		{"run -n four true", `invalid argument "four"`},
		{"run -n 2 --transport bogus true", `--transport: unknown transport "bogus"`},
		{"run -n 2 -x WEFT_TRANSPORT=bogus true", `WEFT_TRANSPORT: unknown transport "bogus"`},
		{"run -n 2 --bind socket true", `--bind is "socket"`},
		{"run -n 2 --timeout 5 true", `invalid argument "5" for "--timeout" flag`},
		{"run -n 2 --timeout -5s true", "--timeout is -5s"},
		{"run -n 2 -x NO_SUCH_VARIABLE true", "-x NO_SUCH_VARIABLE: no such variable"},
		{"run -n 2 -x =1 true", "has no variable name"},
		{"run --host a,-b true", `--host: "-b" is not a valid host name`},
		{"run --hostfile missing true", "--hostfile: open missing"},
		{"run --hostfile main.go true", "--hostfile main.go: line 1:"},
		{"run --host a --hostfile b true", "not both"},
		{"run --host a --map-by socket true", `--map-by is "socket"`},
		{"check --host a --start-timeout 0s", "--start-timeout is 0s"},
		{"bench --host a,b --host-timeout 1ms", "--host-timeout is 1ms"},
		{"check -D hip", "must be host or cuda"},
		{"bench -D cuda --cells barrier", "the cases are driver-copy"},
		{"bench --host a,b --cells startup", "takes no hosts"},
		{"run -n 2 -x PMI_RANK=1 true", "cannot set PMI_RANK"},
	} {
		runWeft(t, strings.Fields(c.args)...).expectFailure(t, 2, c.expected, "--help")
	}

	job := newJob(t, "run", "-n", "2", "true")
	job.Env = append(job.Env, "WEFT_TRANSPORT=bogus")
	job.run().expectFailure(t, 2, `WEFT_TRANSPORT: unknown transport "bogus"`)
}

func TestEveryRunFlagIsDocumented(t *testing.T) {
	page, err := os.ReadFile("../../docs/settings.md")
	if err != nil {
		t.Fatal(err)
	}
	newRunCommand().Flags().VisitAll(func(flag *pflag.Flag) {
		if !regexp.MustCompile("(?m)^\\|[^|]*`--" + flag.Name + "[ `]").Match(page) {
			t.Errorf("docs/settings.md has no row for --%s", flag.Name)
		}
	})
}
