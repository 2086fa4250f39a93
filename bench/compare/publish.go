package main

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/spf13/cobra"

	"github.com/weft/weft/bench/internal/results"
)

func newPublishCommand() *cobra.Command {
	var docs string
	cmd := &cobra.Command{
		Use:   "publish RESULTS...",
		Short: "Write saved results into docs/performance.md, and draw its plots",
		Long: `Write saved results into docs/performance.md, and draw its plots.

Each RESULTS file is the output of compare --json. A row of a later file replaces the same
row of an earlier one. Only the page's marked sections change.`,
		Example: `  go run ./bench/compare --json > results.json
  go run ./bench/compare publish results.json`,
		Args: cobra.MinimumNArgs(1),
		RunE: func(cmd *cobra.Command, files []string) error { return publish(cmd.Context(), files, docs) },
	}
	cmd.Flags().StringVar(&docs, "docs", "docs", "the `DIRECTORY` that contains performance.md")
	return cmd
}

func publish(ctx context.Context, files []string, docs string) error {
	r, err := readReports(files)
	if err != nil {
		return err
	}
	path := filepath.Join(docs, "performance.md")
	old, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	page, err := results.FillSections(string(old), r.formatSections())
	if err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	if err := drawCharts(ctx, r.buildCharts(), docs); err != nil {
		return err
	}
	return os.WriteFile(path, []byte(page), 0o666)
}

func readReports(files []string) (report, error) {
	var all report
	for _, file := range files {
		text, err := os.ReadFile(file)
		if err != nil {
			return report{}, err
		}
		var r report
		if err := json.Unmarshal(text, &r); err != nil {
			return report{}, fmt.Errorf("%s is not the output of compare --json: %w", file, err)
		}
		if len(r.Rows) == 0 {
			return report{}, fmt.Errorf("%s has no rows", file)
		}
		if len(all.Rows) > 0 && r.Machine != all.Machine {
			return report{}, fmt.Errorf("%s is from %s, but the files before it are from %s", file, r.Machine, all.Machine)
		}
		all.System = r.System
		for _, later := range r.Rows {
			if !slices.Contains(comparedPlacements, later.Placement) {
				return report{}, fmt.Errorf("%s has the placement %q, expected one of %q", file, later.Placement, comparedPlacements)
			}
			if i := slices.IndexFunc(all.Rows, func(r row) bool { return r.task == later.task }); i >= 0 {
				all.Rows[i] = later
			} else {
				all.Rows = append(all.Rows, later)
			}
		}
	}
	return newReport(all.Rows, all.System), nil
}

// drawCharts runs bench/plot. That is a module of its own, so that weft's does not depend on gonum.
func drawCharts(ctx context.Context, charts []chart, docs string) error {
	if len(charts) == 0 {
		return nil
	}
	root, err := findSourceRoot(ctx)
	if err != nil {
		return err
	}
	if docs, err = filepath.Abs(docs); err != nil {
		return err
	}
	described, err := json.Marshal(charts)
	if err != nil {
		return err
	}
	cmd := newProcess(ctx, nil, "go", "run", "-C", filepath.Join(root, "bench", "plot"), ".", docs)
	cmd.Stdin = bytes.NewReader(described)
	if printed, err := cmd.CombinedOutput(); err != nil {
		return newProgramError("plot", err, string(printed))
	}
	return nil
}
