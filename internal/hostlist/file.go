package hostlist

import (
	"bufio"
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
)

const maxLineSize = 1 << 20

// ReadFile reads a hostfile. A line holds a list for Parse, which covers
// MPICH's "name:4", and optionally Open MPI's "slots=4" or Grid Engine's "4 queue processors". "#" starts a comment.
func ReadFile(file io.Reader) ([]Host, error) {
	var hosts []Host
	lines := bufio.NewScanner(file)
	lines.Buffer(nil, maxLineSize)
	lines.Split(scanLines)
	number := 1
	for ; lines.Scan(); number++ {
		more, err := parseLine(strings.TrimPrefix(lines.Text(), "\ufeff"))
		hosts = append(hosts, more...)
		if len(hosts) > MaxHosts {
			err = errTooManyHosts
		}
		if err != nil {
			return nil, fmt.Errorf("line %d: %w", number, err)
		}
	}
	if err := lines.Err(); err != nil {
		return nil, fmt.Errorf("line %d: %w", number, err)
	}
	if len(hosts) == 0 {
		return nil, errors.New("the file names no host")
	}
	return hosts, nil
}

// scanLines is bufio.ScanLines, except that a carriage return alone ends a line too.
func scanLines(data []byte, atEOF bool) (advance int, line []byte, err error) {
	end := bytes.IndexAny(data, "\r\n")
	if end >= 0 && end+1 < len(data) && data[end] == '\r' && data[end+1] != '\n' {
		return end + 1, data[:end], nil
	}
	return bufio.ScanLines(data, atEOF)
}

var separatorPattern = compileLazily(`\s*([=,])\s*`)

func parseLine(line string) ([]Host, error) {
	if strings.ContainsRune(line, 0) {
		return nil, errors.New("the line is not UTF-8 text")
	}
	line, _, _ = strings.Cut(line, "#")
	words := strings.Fields(separatorPattern().ReplaceAllString(line, "$1"))
	if len(words) == 0 {
		return nil, nil
	}
	hosts, err := Parse(words[0])
	if err != nil {
		return nil, err
	}
	var slots, maxSlots, port int
	var user string
	for _, word := range convertGridEngineFields(words[1:]) {
		switch name, value, _ := strings.Cut(word, "="); name {
		case "slots", "cpu", "count":
			slots, err = parseSlots(value)
		case "max_slots", "max-slots", "slots_max", "slots-max":
			maxSlots, err = parseSlots(value)
		case "user", "username":
			user = value + "@"
		case "port":
			port, err = parsePort(value)
		case "ifhn": // MPICH's interface selection; weft tries every address
		default:
			err = fmt.Errorf("%.40q is not one of slots=N, max_slots=N, user=NAME and port=N", word)
		}
		if err != nil {
			return nil, err
		}
	}
	for i, h := range hosts {
		if user != "" && (!hostnamePattern().MatchString(user+"host") || strings.Contains(h.Name, "@")) {
			return nil, fmt.Errorf("%.80q is not a valid user@host", user+h.Name)
		}
		if h.Slots != 0 && slots != 0 && h.Slots != slots {
			return nil, fmt.Errorf("%s has both %d and %d slots", h.Name, h.Slots, slots)
		}
		hosts[i] = Host{Name: user + h.Name, Slots: cmp.Or(h.Slots, slots, maxSlots), MaxSlots: maxSlots, Port: port}
	}
	return hosts, nil
}

// convertGridEngineFields turns the fields after the name in a PE_HOSTFILE (slots, queue and processors) into "slots=N".
// It returns any other fields unchanged.
func convertGridEngineFields(fields []string) []string {
	isSetting := func(field string) bool { return strings.Contains(field, "=") }
	if len(fields) != 1 && len(fields) != 3 || slices.ContainsFunc(fields, isSetting) || strings.Trim(fields[0], "0123456789") != "" {
		return fields
	}
	return []string{"slots=" + fields[0]}
}

func parsePort(text string) (int, error) {
	port, err := strconv.ParseUint(text, 10, 16)
	if err != nil || port == 0 {
		return 0, fmt.Errorf("%.40q is not a port from 1 to 65535", text)
	}
	return int(port), nil
}
