package pmi

import (
	"errors"
	"io"
	"maps"
	"strings"
	"testing"
	"testing/iotest"
)

func TestFormatKeepsTheOrderThatSlurmNeeds(t *testing.T) {
	got := string(Format("init", "pmi_version", "1", "pmi_subversion", "1"))
	if expected := "cmd=init pmi_version=1 pmi_subversion=1\n"; got != expected {
		t.Errorf("got %q, expected %q", got, expected)
	}
}

func TestReader(t *testing.T) {
	r := NewReader(iotest.OneByteReader(strings.NewReader(
		"value=a=b  cmd=get_result extra=\n" + "cmd=put_result rc=-1 msg=no space\n" + "hello\n" + "cmd=cut")))

	m, err := r.Read()
	if expected := (Message{"cmd": "get_result", "value": "a=b", "extra": ""}); err != nil || !maps.Equal(m, expected) || !m.OK() {
		t.Errorf("got %v, %v; expected the successful reply %v", m, err, expected)
	}
	if m, err := r.Read(); err != nil || m.Command() != "put_result" || m.OK() {
		t.Errorf("got %v, %v; expected an error reply", m, err)
	}
	if _, err := r.Read(); !errors.Is(err, ErrMalformed) {
		t.Errorf("a line without a command gave %v", err)
	}
	if _, err := r.Read(); !errors.Is(err, io.EOF) {
		t.Errorf("half a line gave %v", err)
	}
}

func TestReaderResumesAfterAnError(t *testing.T) {
	r := NewReader(iotest.TimeoutReader(iotest.OneByteReader(strings.NewReader("cmd=finalize_ack\n"))))
	if _, err := r.Read(); !errors.Is(err, iotest.ErrTimeout) {
		t.Errorf("got %v, expected the stream's error", err)
	}
	if m, err := r.Read(); err != nil || m.Command() != "finalize_ack" {
		t.Errorf("got %v, %v; expected the whole message", m, err)
	}
}

func TestReaderBoundsLines(t *testing.T) {
	longest := "cmd=" + strings.Repeat("x", MaxLine-len("cmd=\n")) + "\n"
	r := NewReader(strings.NewReader(longest + " " + longest))
	if _, err := r.Read(); err != nil {
		t.Errorf("the longest line gave %v", err)
	}
	if _, err := r.Read(); !errors.Is(err, ErrMalformed) {
		t.Errorf("a longer line gave %v", err)
	}
}

func FuzzParse(f *testing.F) {
	f.Add("cmd=put kvsname=job key=k value=v\n")
	f.Add("= cmd== \t rc\x00=\xff")
	f.Fuzz(func(t *testing.T, line string) {
		m, err := Parse(line)
		if err != nil {
			return
		}
		var fields []string
		for name, value := range m {
			fields = append(fields, name, value)
		}
		if again, err := Parse(string(Format(m.Command(), fields...))); err != nil || !maps.Equal(again, m) {
			t.Errorf("%q came back as %q, %v", m, again, err)
		}
	})
}
