package launch

import (
	"errors"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

func FuzzParseStat(f *testing.F) {
	f.Add("sh")
	f.Add("a) S 1 1 1 (b\n")
	f.Fuzz(func(t *testing.T, name string) {
		parseStat(7, []byte(name)) // a process may end while its file is read
		got, ok := parseStat(7, []byte("7 ("+name+") Z 6 5 4 0 -1 4194560"))
		if expected := (process{pid: 7, parent: 6, group: 5, session: 4, zombie: true}); !ok || got != expected {
			t.Errorf("got %+v, expected %+v", got, expected)
		}
	})
}

func TestMissingDynamicLinkerIsNamed(t *testing.T) {
	err := explainExecError("/bin/sh", unix.ENOENT)
	if !strings.Contains(err.Error(), `its interpreter "/lib`) || !errors.Is(err, unix.ENOENT) {
		t.Errorf("got %q, expected the path of the dynamic linker", err)
	}
}
