package main

import (
	"context"
	"debug/buildinfo"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/weft/weft/bench/internal/results"
)

const (
	module     = "github.com/weft/weft"
	ucpProgram = "ucp_grid"
)

// A prefix is one conda environment of peers.
type prefix struct {
	name             string
	packages         []string // to install
	reportedPackages []string // whose versions the report lists
}

var (
	openMPIPrefix = prefix{"openmpi", []string{"openmpi", "ucx", "libfabric"}, []string{"openmpi", "ucx"}}
	mpichPrefix   = prefix{"mpich", []string{"mpich"}, []string{"mpich", "libfabric"}}
	prefixes      = []prefix{openMPIPrefix, mpichPrefix}
)

// An environment holds the directories of the peer libraries and of the built programs.
type environment struct {
	peerDirectory, binaryDirectory string
	timeout                        time.Duration // for one run
}

func newEnvironment(programs string, timeout time.Duration) (environment, error) {
	cache, err := os.UserCacheDir()
	return environment{peerDirectory: filepath.Join(cache, "weft-peers"), binaryDirectory: programs, timeout: timeout}, err
}

func (s environment) installedPath(p prefix, path string) string {
	return filepath.Join(s.peerDirectory, p.name, path)
}

func (s environment) binaryPath(name string) string { return filepath.Join(s.binaryDirectory, name) }

func (s environment) mpiBinaryPath(p prefix, name string) string {
	return s.binaryPath(name + "." + p.name)
}

// version returns a package's version, from the name of its record, or "" if it is not installed.
func (s environment) version(p prefix, name string) string {
	records, _ := os.ReadDir(s.installedPath(p, "conda-meta")) // no directory, no packages
	pattern := regexp.MustCompile(`^` + regexp.QuoteMeta(name) + `-([^-]+)-[^-]+\.json$`)
	for _, record := range records {
		if match := pattern.FindStringSubmatch(record.Name()); match != nil {
			return match[1]
		}
	}
	return ""
}

func (s environment) install(ctx context.Context) error {
	for _, p := range prefixes {
		complete := true
		for _, name := range p.packages {
			complete = complete && s.version(p, name) != ""
		}
		if complete {
			continue
		}
		dir := s.installedPath(p, "")
		fmt.Fprintf(os.Stderr, "installing %s into %s\n", strings.Join(p.packages, ", "), dir)
		argv := []string{"micromamba", "create", "--yes", "--prefix", dir, "--override-channels", "--channel", "conda-forge"}
		if _, err := runProcess(ctx, nil, append(argv, p.packages...)...); err != nil {
			return fmt.Errorf("installing the peers: %w", err)
		}
	}
	return nil
}

func findSourceRoot(ctx context.Context) (string, error) {
	root, err := runProcess(ctx, nil, "go", "list", "-m", "-f", "{{.Dir}}", module)
	if err != nil {
		return "", fmt.Errorf("finding weft's source, from which this must run: %w", err)
	}
	return strings.TrimSpace(root), nil
}

// build compiles the programs that the tasks need.
func (s environment) build(ctx context.Context, tasks []task) error {
	root, err := findSourceRoot(ctx)
	if err != nil {
		return err
	}
	goBuild := []string{"go", "build", "-o", s.binaryDirectory, module + "/cmd/weft", module + "/bench/netrpc", module + "/bench/startup"}
	for _, p := range programs {
		goBuild = append(goBuild, module+"/examples/"+p.name)
	}
	compile := func(name, program string, flags ...string) []string {
		source := filepath.Join(root, "bench", "c", name+".c")
		return append([]string{"cc", "-O2", "-o", program, source}, flags...)
	}
	steps := map[string][]string{"weft": goBuild, "line_probe": compile("line_probe", s.binaryPath("line_probe"))}
	for _, t := range tasks {
		for _, m := range mpiPeers(s, t.Transport) {
			if name := m.getProgram(t); name != "" {
				program := s.mpiBinaryPath(m.prefix, name)
				steps[program] = compile(name, program, s.getCompilerFlags(m.prefix, name)...)
			}
		}
	}
	group, ctx := errgroup.WithContext(ctx)
	for _, argv := range steps {
		group.Go(func() error {
			_, err := runProcess(ctx, []string{"CGO_ENABLED=0"}, argv...)
			return err
		})
	}
	return group.Wait()
}

// getCompilerFlags replaces conda's mpicc, which calls a compiler that the packages do not include.
func (s environment) getCompilerFlags(p prefix, program string) []string {
	lib := s.installedPath(p, "lib")
	flags := []string{"-I" + s.installedPath(p, "include"), "-L" + lib, "-Xlinker", "-rpath=" + lib,
		"-Wl,--allow-shlib-undefined", "-pthread", "-lmpi", "-lm"}
	if program == ucpProgram {
		flags = append(flags, "-lucp", "-lucs")
	}
	return flags
}

func (s environment) describe() results.System {
	d := results.System{Machine: results.DescribeMachine(cpuCount)}
	if info, err := buildinfo.ReadFile(s.binaryPath("weft")); err == nil {
		d.Versions = append(d.Versions, "weft "+info.Main.Version, info.GoVersion)
	}
	for _, p := range prefixes {
		for _, name := range p.reportedPackages {
			d.Versions = append(d.Versions, name+" "+s.version(p, name))
		}
	}
	return d
}
