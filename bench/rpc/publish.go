package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/spf13/cobra"

	"github.com/weft/weft/bench/internal/results"
)

// sectionName marks the part of the page that publish replaces.
const sectionName = "rpc"

// defaultPagePath is relative to this module's directory.
const defaultPagePath = "../../docs/performance.md"

func newPublishCommand() *cobra.Command {
	var pagePath string
	cmd := &cobra.Command{
		Use:   "publish RESULTS...",
		Short: "Write saved results into docs/performance.md",
		Long: `Write saved results into docs/performance.md.

Each RESULTS file is from --json. A row of a later file replaces the same row of an earlier one.`,
		Args: cobra.MinimumNArgs(1),
		RunE: func(_ *cobra.Command, paths []string) error { return publishReports(paths, pagePath) },
	}
	cmd.Flags().StringVar(&pagePath, "page", defaultPagePath, "the Markdown `FILE` to update")
	return cmd
}

func publishReports(paths []string, pagePath string) error {
	var merged report
	for _, path := range paths {
		if err := merged.mergeFile(path); err != nil {
			return fmt.Errorf("%s: %w", path, err)
		}
	}
	old, err := os.ReadFile(pagePath)
	if err != nil {
		return err
	}
	page, err := results.FillSections(string(old), []results.Section{{Name: sectionName, Text: merged.formatMarkdown()}})
	if err != nil {
		return fmt.Errorf("%s: %w", pagePath, err)
	}
	return os.WriteFile(pagePath, []byte(page), 0o666)
}

func (r *report) mergeFile(path string) error {
	text, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	var later report
	if err := json.Unmarshal(text, &later); err != nil {
		return fmt.Errorf("it is not a file from --json: %w", err)
	}
	if len(later.Rows) == 0 || later.Rows[0].Pattern == "" {
		return errors.New("it has no rows of bench/rpc")
	}
	if len(r.Rows) > 0 && later.Machine != r.Machine {
		return fmt.Errorf("it is from %s, but the files before it are from %s", later.Machine, r.Machine)
	}
	r.System = later.System
	for _, laterRow := range later.Rows {
		index := slices.IndexFunc(r.Rows, func(r row) bool { return r.benchmarkCase == laterRow.benchmarkCase })
		if index < 0 {
			r.Rows = append(r.Rows, laterRow)
		} else {
			r.Rows[index] = laterRow
		}
	}
	return nil
}

func (r report) save(path string) error {
	text, err := json.MarshalIndent(r, "", "\t")
	if err != nil {
		return err
	}
	return os.WriteFile(path, append(text, '\n'), 0o666)
}
