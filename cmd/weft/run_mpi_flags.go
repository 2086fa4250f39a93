package main

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"regexp"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/weft/weft/internal/launch"
)

// mpiFlag is the equivalent of a flag of Open MPI's mpirun or of MPICH's mpiexec.
type mpiFlag struct {
	name     string // of weft's flag, or "" if weft always behaves so
	constant string // the value, for a flag that takes none
	// convert, if set, turns the value into that of weft's flag.
	convert func(value string) string
	// takesPair is set for a flag that takes either NAME=VALUE, or NAME and VALUE.
	takesPair bool
}

// mpiFlags has the names that differ from weft's. Both launchers accept each name after one dash or two.
var mpiFlags = map[string]mpiFlag{
	"n": {name: "ranks"}, "np": {name: "ranks"}, "c": {name: "ranks"},

	"hosts": {name: "host"},
	"f":     {name: "hostfile"}, "machinefile": {name: "hostfile"},

	"N": {name: "ranks-per-host"}, "ppn": {name: "ranks-per-host"}, "npernode": {name: "ranks-per-host"},
	"pernode": {name: "ranks-per-host", constant: "1"},
	"bynode":  {name: "map-by", constant: launch.MapByNode},
	"byslot":  {name: "map-by", constant: launch.MapBySlot},

	"bind-to":      {name: "bind", convert: strings.NewReplacer("hwthread", launch.BindCore).Replace},
	"bind-to-core": {name: "bind", constant: launch.BindCore},

	"env":   {name: "program-env", takesPair: true},
	"genv":  {name: "env", takesPair: true},
	"iface": {name: "env", convert: func(value string) string { return "WEFT_INTERFACES=" + value }},

	"l": {name: "tag-output", constant: "true"}, "prepend-rank": {name: "tag-output", constant: "true"},

	"wd":                   {name: "wdir"},
	"launcher-exec":        {name: "remote-shell", convert: launch.QuoteWord},
	"forward-signals":      {name: "forward-signal"},
	"disable-auto-cleanup": {name: "keep-going", constant: "true"},

	"oversubscribe": {}, "allow-run-as-root": {}, "use-hwthread-cpus": {}, "genvall": {}, "envall": {},
}

// flagTranslator rewrites the flags of mpirun and mpiexec as weft's. The flag parser would read -np as -n with the value "p".
type flagTranslator struct {
	flags *pflag.FlagSet
	// replaced maps each translated flag, as it was typed, to weft's.
	replaced map[string]*pflag.Flag
}

func newFlagTranslator(cmd *cobra.Command) *flagTranslator {
	cmd.InitDefaultHelpFlag()
	return &flagTranslator{flags: cmd.Flags(), replaced: map[string]*pflag.Flag{}}
}

// translate returns args with weft's flags. It leaves alone flag values, and all that follows "--" or, with
// stopsAtProgram, the first argument that is not a flag.
func (t *flagTranslator) translate(args []string, stopsAtProgram bool) (translated []string, err error) {
	for len(args) > 0 {
		isFlag := len(args[0]) > 1 && args[0][0] == '-'
		if args[0] == "--" || !isFlag && stopsAtProgram {
			break
		}
		words, rest := args[:1], args[1:]
		if isFlag {
			words, rest, err = t.translateFlag(args)
		}
		if err != nil {
			return nil, err
		}
		translated = append(translated, words...)
		args = rest
	}
	return append(translated, args...), nil
}

// translateFlag translates the flag args[0] and its values, and returns the arguments that follow them.
func (t *flagTranslator) translateFlag(args []string) (words, rest []string, err error) {
	typed, value, hasValue := strings.Cut(args[0], "=")
	name, isLong := strings.CutPrefix(typed[1:], "-")
	own := t.flags.Lookup(name)
	if len(typed) == 2 {
		own = t.flags.ShorthandLookup(name)
	}
	mpi, isMPI := mpiFlags[name]
	isOwnSpelling := own != nil && (isLong || len(name) == 1)
	switch {
	case own != nil && (isOwnSpelling || !isMPI):
		if !isOwnSpelling {
			t.replaced[typed] = own
		}
		if own.NoOptDefVal != "" && !hasValue {
			return []string{"--" + own.Name}, args[1:], nil
		}
		mpi = mpiFlag{name: own.Name}
	case !isMPI:
		return t.checkShorthands(args)
	case mpi.name != "":
		t.replaced[typed] = t.flags.Lookup(mpi.name)
	}

	rest = args[1:]
	if mpi.name == "" || mpi.constant != "" {
		if hasValue {
			return nil, nil, fmt.Errorf("%s takes no value", typed)
		}
		if mpi.name == "" {
			return nil, rest, nil
		}
		return []string{"--" + mpi.name + "=" + mpi.constant}, rest, nil
	}
	if !hasValue {
		if len(rest) == 0 {
			return nil, nil, fmt.Errorf("flag needs an argument: %s", typed)
		}
		value, rest = rest[0], rest[1:]
	}
	if mpi.takesPair && !strings.Contains(value, "=") {
		if len(rest) == 0 {
			return nil, nil, fmt.Errorf("%s %s needs a value", typed, value)
		}
		value, rest = value+"="+rest[0], rest[1:]
	}
	if mpi.convert != nil {
		value = mpi.convert(value)
	}
	if mpi.name == "map-by" {
		return t.translateMapping(typed, value), rest, nil
	}
	return []string{"--" + mpi.name + "=" + value}, rest, nil
}

// translateMapping handles the values of Open MPI's --map-by that weft expresses otherwise.
func (t *flagTranslator) translateMapping(typed, value string) []string {
	fields := slices.DeleteFunc(strings.Split(strings.ToLower(value), ":"), func(f string) bool { return f == "oversubscribe" })
	switch {
	case len(fields) == 3 && fields[0] == "ppr" && fields[2] == "node":
		t.replaced[typed+" "+value] = t.flags.Lookup("ranks-per-host")
		return []string{"--ranks-per-host=" + fields[1]}
	case len(fields) == 1 && fields[0] == "" && value != "":
		return nil
	case len(fields) == 1 && slices.Contains([]string{launch.MapBySlot, launch.MapByNode, launch.MapBySequence}, fields[0]):
		value = fields[0]
	}
	return []string{"--map-by=" + value}
}

// checkShorthands accepts args[0] if it joins one-letter flags or attaches a value to one, as in -vU and -n4. It
// rejects an unknown flag that merely starts with such a letter, as -nolocal and -xterm do.
func (t *flagTranslator) checkShorthands(args []string) (words, rest []string, err error) {
	for letters := args[0][1:]; letters != ""; letters = letters[1:] {
		flag, value := t.flags.ShorthandLookup(letters[:1]), letters[1:]
		if flag == nil || flag.NoOptDefVal == "" && value != "" && !isAttachedValue(flag, value) {
			typed, _, _ := strings.Cut(args[0], "=")
			return nil, nil, errors.New("unknown flag: " + typed)
		}
		if flag.NoOptDefVal == "" && value == "" && len(args) > 1 {
			return args[:2], args[2:], nil
		}
		if flag.NoOptDefVal == "" || strings.HasPrefix(value, "=") {
			break
		}
	}
	return args[:1], args[1:], nil
}

func isAttachedValue(flag *pflag.Flag, value string) bool {
	switch flag.Name {
	case "ranks":
		return isNumber(value)
	case "env":
		_, isSet := os.LookupEnv(value)
		return isSet || strings.Contains(value, "=")
	}
	return true
}

func isNumber(text string) bool { return text != "" && strings.Trim(text, "0123456789") == "" }

// explain adds the flags that were typed to an error that names their translations.
func (t *flagTranslator) explain(err error) error {
	for _, typed := range slices.Sorted(maps.Keys(t.replaced)) {
		flag := t.replaced[typed]
		names := "--" + flag.Name
		if flag.Shorthand != "" {
			names += "|-" + flag.Shorthand
		}
		if regexp.MustCompile(`(^|[ "])(` + names + `)($|[^\w-])`).MatchString(err.Error()) {
			err = fmt.Errorf("%w (%s stands for --%s)", err, typed, flag.Name)
		}
	}
	return err
}
