package hostlist

import (
	"fmt"
	"slices"
	"strings"
	"testing"
)

func formatHosts(hosts []Host) string {
	var entries []string
	for _, h := range hosts {
		if h.Port != 0 {
			h.Name += fmt.Sprint(" port ", h.Port)
		}
		entries = append(entries, fmt.Sprintf("{%s %d %d}", h.Name, h.Slots, h.MaxSlots))
	}
	return fmt.Sprint(entries)
}

func TestValidFiles(t *testing.T) {
	for file, expected := range map[string]string{
		"a\nb\na":                "[{a 0 0} {b 0 0} {a 0 0}]",
		"# hosts\ra:2\rb\r":      "[{a 2 0} {b 0 0}]",
		"a port=2222 slots=2\nb": "[{a port 2222 2 0} {b 0 0}]",
		"a 2 all.q@a UNDEFINED\nb 1 all.q@b 0,0:0,1\nc 4": "[{a 2 0} {b 1 0} {c 4 0}]",
		"a slots=4 max_slots=8\nb max-slots=2":            "[{a 4 8} {b 2 2}]",
		"a:4 ifhn=a-ib user=ada\nbob@b.example.org":       "[{ada@a 4 0} {bob@b.example.org 0 0}]",
		"\ufeff# rack 1\r\n\r\n\ta\tslots = 2 # x\r\n":    "[{a 2 0}]",
		"n[08-10,3]:2, m":                        "[{n08 2 0} {n09 2 0} {n10 2 0} {n3 2 0} {m 0 0}]",
		"r[1-2]n[9-10]-ib slots=3":               "[{r1n9-ib 3 0} {r1n10-ib 3 0} {r2n9-ib 3 0} {r2n10-ib 3 0}]",
		"10.0.0.[1-2]\nfd00::2\nada@[fd00::3]:4": "[{10.0.0.1 0 0} {10.0.0.2 0 0} {fd00::2 0 0} {ada@fd00::3 4 0}]",
	} {
		if got, err := ReadFile(strings.NewReader(file)); err != nil || formatHosts(got) != expected {
			t.Errorf("%q gave %v, %v; expected %s", file, got, err, expected)
		}
	}
}

func TestInvalidFiles(t *testing.T) {
	for file, expected := range map[string]string{
		"# nothing":                          "names no host",
		"a\n\nb slots=many":                  `line 3: "many" is not a number of slots`,
		"a:0":                                `"0" is not a number of slots`,
		"a:2 slots=3":                        "both 2 and 3 slots",
		"a b":                                `"b" is not one of`,
		"a 4 port=22 user=ada":               `"4" is not one of`,
		"a:2 binding=user:0,1":               `"binding=user:0,1" is not one of`,
		"a port=65536":                       `"65536" is not a port`,
		"a port=22;id":                       `"22;id" is not a port`,
		"a,,b":                               `"" is not a valid host name`,
		"-oProxyCommand":                     "not a valid host name",
		"a;b":                                "not a valid host name",
		"a user=-x":                          "not a valid user@host",
		"n[1-3":                              "no closing bracket",
		"n[3-1]":                             `"3-1" is not a number or an ascending range`,
		"n[0-9223372036854775807]":           "more than 65536 hosts",
		"n[0-999][0-999]":                    "more than 65536 hosts",
		"n[1-40000]\nm[1-40000]":             "line 2: there are more than",
		"\xff\xfea\x00":                      "not UTF-8",
		"a\r\nb\rc\n\rd:0":                   "line 5",
		strings.Repeat("n[1]", 1000):         "too long",
		"a\n" + strings.Repeat("n", 1<<20+1): "line 2",
	} {
		if got, err := ReadFile(strings.NewReader(file)); err == nil || !strings.Contains(err.Error(), expected) {
			t.Errorf("%.40q gave %d hosts and %v, expected an error with %q", file, len(got), err, expected)
		}
	}
}

func FuzzReadFile(f *testing.F) {
	f.Add("e 2 all.q@e UNDEFINED\na slots=2 port=22\nb:3 user=c # d\nn[01-03,7]x[1-2],[fe80::1%eth0]:2\r\n")
	f.Fuzz(func(t *testing.T, file string) {
		hosts, err := ReadFile(strings.NewReader(file))
		if err != nil {
			return
		}
		for _, h := range hosts[:min(len(hosts), 50)] {
			if h.Name[0] == '-' || strings.ContainsAny(h.Name, " \t\n;&|$`'\"\\[]*?") || h.Slots < 0 || h.Slots > MaxSlots {
				t.Fatalf("accepted %+v", h)
			}
			if reparsed, err := Parse(h.Name); len(h.Name) <= maxNameSize && !slices.Equal(reparsed, []Host{{Name: h.Name}}) {
				t.Fatalf("%q reads back as %v, %v", h.Name, reparsed, err)
			}
		}
	})
}
