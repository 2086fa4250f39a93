// Package hostlist parses the host lists and hostfiles of Slurm, Open MPI and MPICH.
package hostlist

import (
	"errors"
	"fmt"
	"net/netip"
	"regexp"
	"strconv"
	"strings"
	"sync"
)

const (
	// MaxHosts is the length of the longest list.
	MaxHosts = 1 << 16
	// MaxSlots is the most slots that one entry can give a host.
	MaxSlots = 1 << 20
	// maxNameSize fits a user name and the longest DNS name.
	maxNameSize = 320
)

var errTooManyHosts = fmt.Errorf("there are more than %d hosts", MaxHosts)

// Host is one entry of a list. A name may have several.
type Host struct {
	Name     string // a name or an address, optionally after "user@"
	Slots    int    // its slot count; 0 if unspecified
	MaxSlots int    // the maximum number of ranks; 0 for no limit
	Port     int    // for the login; 0 if unspecified
	IsLocal  bool   // it is the launcher's host; the parsers leave it false
}

// Parse parses comma-separated entries. An entry is a name with any number of Slurm ranges, and an optional slot
// count: "a,node[01-04,07]:2". An IPv6 address with a slot count goes in brackets.
func Parse(list string) ([]Host, error) {
	var hosts []Host
	for _, entry := range splitEntries(list) {
		pattern, slots, err := cutSlots(strings.TrimSpace(entry))
		if err != nil {
			return nil, err
		}
		names, err := expandPattern(pattern, MaxHosts-len(hosts))
		if err != nil {
			return nil, err
		}
		for _, name := range names {
			hosts = append(hosts, Host{Name: name, Slots: slots})
		}
	}
	return hosts, nil
}

// splitEntries splits a list at the commas outside brackets.
func splitEntries(list string) (entries []string) {
	start, inside := 0, false
	for i := range len(list) {
		inside = list[i] == '[' || inside && list[i] != ']'
		if list[i] == ',' && !inside {
			entries = append(entries, list[start:i])
			start = i + 1
		}
	}
	return append(entries, list[start:])
}

func cutSlots(entry string) (pattern string, slots int, err error) {
	colon := strings.LastIndexByte(entry, ':')
	if _, isAddress := parseIPv6(entry); isAddress || colon < 0 {
		return entry, 0, nil
	}
	slots, err = parseSlots(entry[colon+1:])
	return entry[:colon], slots, err
}

func parseSlots(text string) (int, error) {
	slots, err := strconv.Atoi(text)
	if err != nil || slots < 1 || slots > MaxSlots {
		return 0, fmt.Errorf("%.40q is not a number of slots from 1 to %d", text, MaxSlots)
	}
	return slots, nil
}

// Names are given to a remote shell, so none may look like an option or contain shell metacharacters.
var (
	hostnamePattern = compileLazily(`^(\w[\w.-]*@)?\w[\w.-]*$`)
	ipv6Pattern     = compileLazily(`^(\w[\w.-]*@)?\[?([[:xdigit:].]*:[[:xdigit:]:.]+(?:%[\w.-]+)?)\]?$`)
)

// compileLazily defers compilation, which would otherwise slow every rank's startup.
func compileLazily(expression string) func() *regexp.Regexp {
	return sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(expression) })
}

// parseIPv6 returns an IPv6 address without its brackets.
func parseIPv6(name string) (string, bool) {
	parts := ipv6Pattern().FindStringSubmatch(name)
	if parts == nil {
		return "", false
	}
	_, err := netip.ParseAddr(parts[2])
	return parts[1] + parts[2], err == nil
}

// expandPattern returns the names that a pattern stands for, unless there are more than limit.
func expandPattern(pattern string, limit int) ([]string, error) {
	if limit == 0 {
		return nil, errTooManyHosts
	}
	if address, ok := parseIPv6(pattern); ok {
		return []string{address}, nil
	}
	names := []string{""}
	for rest := pattern; rest != ""; {
		text, after, opened := strings.Cut(rest, "[")
		ranges, after, closed := strings.Cut(after, "]")
		numbers := []string{""}
		if opened {
			var err error
			numbers, err = expandRanges(ranges, limit/len(names))
			if !closed {
				return nil, fmt.Errorf("%.80q has no closing bracket", pattern)
			} else if err != nil {
				return nil, fmt.Errorf("in %.80q, %w", pattern, err)
			}
		}
		if len(names[0])+len(text) > maxNameSize {
			return nil, fmt.Errorf("the name %.40q... is too long", pattern)
		}
		names = joinCombinations(names, text, numbers)
		rest = after
	}
	// The others differ from the first only in digits.
	if !hostnamePattern().MatchString(names[0]) {
		return nil, fmt.Errorf("%.80q is not a valid host name", pattern)
	}
	return names, nil
}

func joinCombinations(prefixes []string, middle string, suffixes []string) []string {
	all := make([]string, 0, len(prefixes)*len(suffixes))
	for _, prefix := range prefixes {
		for _, suffix := range suffixes {
			all = append(all, prefix+middle+suffix)
		}
	}
	return all
}

// expandRanges turns "08-10,3" into 08, 09, 10 and 3.
func expandRanges(ranges string, limit int) (numbers []string, err error) {
	const maxDigits = 20
	for span := range strings.SplitSeq(ranges, ",") {
		from, to, isRange := strings.Cut(span, "-")
		if !isRange {
			to = from
		}
		low, lowErr := strconv.ParseUint(from, 10, 63)
		high, highErr := strconv.ParseUint(to, 10, 63)
		if errors.Join(lowErr, highErr) != nil || low > high || len(from) > maxDigits {
			return nil, fmt.Errorf("%.40q is not a number or an ascending range", span)
		}
		if high-low >= uint64(limit-len(numbers)) {
			return nil, errTooManyHosts
		}
		for n := low; n <= high; n++ {
			numbers = append(numbers, fmt.Sprintf("%0*d", len(from), n))
		}
	}
	return numbers, nil
}
