// Package docs checks the manual against the code.
package docs

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
)

var (
	fencedBlock      = regexp.MustCompile("(?ms)^```.*?^```$")
	codeSpan         = regexp.MustCompile("`([^`\n]+)`")
	link             = regexp.MustCompile(`\]\(([^)#]*)(?:#([^)]+))?\)`)
	heading          = regexp.MustCompile(`(?m)^#+ (.+)$`)
	nonSlugCharacter = regexp.MustCompile(`[^\w -]`)
)

func listPages(t *testing.T) []string {
	paths, _ := filepath.Glob("*.md")
	if len(paths) == 0 {
		t.Fatal("there are no pages")
	}
	return append(paths, "../README.md", "../bench/README.md")
}

func readFile(t *testing.T, path string) string {
	text, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

// readProse returns a page without its blocks of code.
func readProse(t *testing.T, page string) string {
	return fencedBlock.ReplaceAllString(readFile(t, page), "")
}

// findCaptures returns the first group of each match.
func findCaptures(pattern *regexp.Regexp, text string) (groups []string) {
	for _, match := range pattern.FindAllStringSubmatch(text, -1) {
		groups = append(groups, match[1])
	}
	return groups
}

// listAnchors returns the names that GitHub gives to a page's headings.
func listAnchors(t *testing.T, page string) (names []string) {
	for _, title := range findCaptures(heading, readProse(t, page)) {
		names = append(names, strings.ReplaceAll(nonSlugCharacter.ReplaceAllString(strings.ToLower(title), ""), " ", "-"))
	}
	return names
}

func TestLinksResolve(t *testing.T) {
	for _, page := range listPages(t) {
		for _, match := range link.FindAllStringSubmatch(codeSpan.ReplaceAllString(readProse(t, page), ""), -1) {
			target, anchor := page, match[2]
			if strings.Contains(match[1], "://") {
				continue
			} else if match[1] != "" {
				target = filepath.Join(filepath.Dir(page), match[1])
			}
			if _, err := os.Stat(target); err != nil {
				t.Errorf("%s: %v", page, err)
			} else if anchor != "" && !slices.Contains(listAnchors(t, target), anchor) {
				t.Errorf("%s: %s has no heading #%s", page, target, anchor)
			}
		}
	}
}

func TestBothIndexesHaveEveryPage(t *testing.T) {
	for index, prefix := range map[string]string{"README.md": "", "../README.md": "docs/"} {
		linked := findCaptures(link, readFile(t, index))
		for _, page := range listPages(t) {
			if filepath.Base(page) != "README.md" && !slices.Contains(linked, prefix+page) {
				t.Errorf("%s has no link to %s", index, page)
			}
		}
	}
}
