// Package results formats benchmark results as Markdown, and writes them into the marked sections of a page.
package results

import (
	"fmt"
	"os"
	"regexp"
	"runtime"
	"strings"
)

// FormatRow returns one line of a table.
func FormatRow(columns ...string) string { return "| " + strings.Join(columns, " | ") + " |\n" }

// FormatHeading returns the first two lines of a table.
func FormatHeading(titles ...string) string {
	return FormatRow(titles...) + strings.Repeat("|---", len(titles)) + "|\n"
}

// FormatSpeedup formats a ratio of times. It never rounds a slowdown up to 1.00.
func FormatSpeedup(speedup float64) string {
	if speedup < 1 {
		speedup = min(speedup, 0.99)
	}
	return fmt.Sprintf("%.2f", speedup)
}

// A Section is the text between the lines "<!-- compare: NAME -->" and "<!-- end -->".
type Section struct{ Name, Text string }

// FillSections returns page with the text of each section replaced.
func FillSections(page string, sections []Section) (string, error) {
	const closing = "<!-- end -->"
	for _, s := range sections {
		opening := "<!-- compare: " + s.Name + " -->"
		before, rest, _ := strings.Cut(page, opening)
		old, after, closed := strings.Cut(rest, closing)
		if !closed || strings.Contains(old, "<!-- compare:") {
			return "", fmt.Errorf("there is no section from %s to %s", opening, closing)
		}
		page = before + opening + "\n\n" + s.Text + "\n" + closing + after
	}
	return page, nil
}

// A System describes the machine and software of a measurement.
type System struct {
	Machine  string   `json:"machine"`
	Versions []string `json:"versions"`
}

// FormatSetting returns s as a paragraph.
func (s System) FormatSetting() string {
	return fmt.Sprintf("The machine has %s. The versions are %s.\n", s.Machine, strings.Join(s.Versions, ", "))
}

// DescribeMachine names the CPUs, of which the measurement uses cpuCount, and the kernel.
func DescribeMachine(cpuCount int) string {
	return fmt.Sprintf("%d CPUs of %s (%s), Linux %s", cpuCount, findInFile("/proc/cpuinfo", `model name\s*: (.+)`),
		runtime.GOARCH, findInFile("/proc/sys/kernel/osrelease", `(.+)`))
}

func findInFile(path, pattern string) string {
	text, _ := os.ReadFile(path) // an unreadable file matches nothing
	if match := regexp.MustCompile(pattern).FindSubmatch(text); match != nil {
		return string(match[1])
	}
	return "unknown"
}
