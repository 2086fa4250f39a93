package main

import (
	"os"
	"slices"
	"strings"
	"testing"
)

func TestMPIFlagsAreTranslated(t *testing.T) {
	t.Setenv("EXPORTED", "1")
	for args, expected := range map[string]string{
		"-np 4 prog -np 5":                          "--ranks=4 prog -np 5",
		"-np=4 --np 4 --n 4 -c 4 -n4 prog":          "--ranks=4 --ranks=4 --ranks=4 --ranks=4 -n4 prog",
		"-x -np -n 4 -- -np":                        "--env=-np --ranks=4 -- -np",
		"-xEXPORTED -xA=1 -Ha,b":                    "-xEXPORTED -xA=1 -Ha,b",
		"-host a -hosts b -f c -machinefile d":      "--host=a --host=b --hostfile=c --hostfile=d",
		"-tag-output -l -timeout 5m -wd x":          "--tag-output --tag-output=true --timeout=5m --wdir=x",
		"--keep-going=false -h":                     "--keep-going=false --help",
		"-ppn 2 -N 3 -pernode":                      "--ranks-per-host=2 --ranks-per-host=3 --ranks-per-host=1",
		"--map-by ppr:2:node:OVERSUBSCRIBE":         "--ranks-per-host=2",
		"--map-by :oversubscribe -map-by NODE":      "--map-by=node",
		"--oversubscribe --allow-run-as-root prog":  "prog",
		"--bind-to hwthread -bind-to none":          "--bind=core --bind=none",
		"-genv A 1 -genv B=2 -env C 3 --env D prog": "--env=A=1 --env=B=2 --program-env=C=3 --env=D prog",
		"-iface ib0 -launcher-exec a;b":             "--env=WEFT_INTERFACES=ib0 --remote-shell='a;b'",
	} {
		translated, err := newFlagTranslator(newRunCommand()).translate(strings.Fields(args), true)
		if got := strings.Join(translated, " "); err != nil || got != expected {
			t.Errorf("%q became %q, %v; expected %q", args, got, err, expected)
		}
	}
}

func TestEveryMPIFlagIsDocumentedAndHasAnEquivalent(t *testing.T) {
	page := string(requireValue(os.ReadFile("../../docs/launching.md")))
	flags := newRunCommand().Flags()
	for name, flag := range mpiFlags {
		if !strings.Contains(page, "`-"+name+"`") && !strings.Contains(page, "`-"+name+" ") {
			t.Errorf("docs/launching.md does not list -%s", name)
		}
		if flag.name != "" && flags.Lookup(flag.name) == nil {
			t.Errorf("-%s stands for --%s, which does not exist", name, flag.name)
		}
	}
}

func TestErrorsNameTheFlagAsTyped(t *testing.T) {
	t.Parallel()
	for args, expected := range map[string]string{
		"run -n 2 -xterm 0 true":                  "unknown flag: -xterm",
		"run -nolocal -n 2 true":                  "unknown flag: -nolocal",
		"run -n 2 -hybrid-hosts true":             "unknown flag: -hybrid-hosts",
		"run -n 2 --mca btl tcp true":             "unknown flag: --mca",
		"check -n 2 -verbose":                     "unknown flag: -verbose",
		"run -n 2 -ppn":                           "flag needs an argument: -ppn",
		"run -n 2 -genv A":                        "-genv A needs a value",
		"run -n 2 -pernode=2 true":                "-pernode takes no value",
		"run -ppn two true":                       "(-ppn stands for --ranks-per-host)",
		"run -npernode 0 true":                    "--ranks-per-host is 0, but must be from 1 to 1048576 (-npernode stands for",
		"run -n 5 -ppn 2 -hosts a,b true":         "-n is 5, but --ranks-per-host 2 allows 4 ranks",
		"run -f missing true":                     "(-f stands for --hostfile)",
		"run -n 2 --bind-to numa true":            `"numa", but must be auto, core or none (--bind-to stands for --bind)`,
		"run -n 2 --map-by ppr:2:socket true":     `--map-by is "ppr:2:socket"`,
		"run -n 2 --grace-period 0 true":          "--grace-period is 0s",
		"run -n 2 --forward-signal KILL true":     `--forward-signal: "KILL" is not one of USR1,`,
		"run -n 1 true : -n 2":                    `after ":", no program to run`,
		"run -n 1 true : -np true":                "(-np stands for --ranks)",
		"run -n 1 true : -n 0 true":               "-n is 0",
		"run -n 1 true : -xterm 0 -n 2 true":      `after ":", unknown flag: -xterm`,
		"run -n 1 true : -n 2 -l true":            "--tag-output applies to the whole job",
		"run -n 1 true : -n 2 -genv A 1 true":     "-genv applies to the whole job",
		"run -n 1 true : -n 2 -x PMI_RANK=0 true": "cannot set PMI_RANK",
		"run -n 1048576 true : -n 1048576 true":   "the programs have 2097152 ranks",
	} {
		runWeft(t, strings.Fields(args)...).expectFailure(t, 2, expected)
	}
}

func TestColonsSeparateOnlyPrograms(t *testing.T) {
	for args, expected := range map[string]string{
		"a 1 : -n 2 b":             "a 1",
		"a : -x A=1 -np=2 b":       "a",
		"a : -H node b":            "a",
		"tr : x : -n2 b":           "tr : x",
		"cut -d : -f 1":            "cut -d : -f 1",
		"sort -t : -n file":        "sort -t : -n file",
		"echo a:b -n 2 : c -n 2 :": "echo a:b -n 2 : c -n 2 :",
	} {
		if command, _ := cutCommand(strings.Fields(args), false); strings.Join(command, " ") != expected {
			t.Errorf("the first command of %q is %q, expected %q", args, command, expected)
		}
	}
}

func TestSeveralProgramsFormOneJob(t *testing.T) {
	t.Parallel()
	const script = `echo cmd=get_appnum >&$PMI_FD; read reply <&$PMI_FD
		echo $0 $PMI_RANK/$PMI_SIZE ${reply##*=} $A$B$C $(basename "$(pwd -P)")`
	dir := writeFiles(t, "script", "#!/bin/sh\n"+script+"\n")
	makeExecutable(t, dir+"/script")
	for _, flags := range []string{"", "-H a"} {
		args := buildMockHostArgs(t, flags+" -n 1 -x A=a -env B b", "sh", "-c", script, "manager",
			":", "-np", "2", "-x", "C=c", "-wdir", dir, "./script", ":", "-n", "1", "--", "echo", ":", "-n", "1")
		runWeft(t, args...).expectLines(t, "manager 0/4 0 ab weft", dir+"/script 1/4 1 ac 001", dir+"/script 2/4 1 ac 001", ": -n 1")
	}
	runWeft(t, "run", "-n", "1", rankPath, "exchange", ":", "-n", "2", "env", rankPath, "exchange").expectExchanged(t, 3)
}

func TestEachProgramCanHaveItsOwnHosts(t *testing.T) {
	t.Parallel()
	command := []string{"sh", "-c", "echo $PMI_RANK:$HOST:$WEFT_LOCAL_RANK/$WEFT_LOCAL_SIZE"}
	job := newJob(t, buildMockHostArgs(t, "-n 1",
		slices.Concat(command, []string{":", "-H", "a:2,b"}, command, []string{":", "-n", "1"}, command)...)...)
	job.Env = append(job.Env, "HOST=here")
	job.run().expectLines(t, "0:here:0/2", "1:a:0/2", "2:a:1/2", "3:b:0/1", "4:here:1/2")
}

func FuzzTranslateFlags(f *testing.F) {
	f.Add("-np 2 -genv A 1 --map-by ppr:2:node -xA=1 prog : -H a -env B=2 prog -- : -n")
	f.Fuzz(func(t *testing.T, line string) {
		args := strings.Split(line, " ")
		translator := newFlagTranslator(newRunCommand())
		translated, err := translator.translate(args, true)
		if err != nil {
			return
		}
		if again, err := translator.translate(translated, true); err != nil || !slices.Equal(again, translated) {
			t.Fatalf("%q became %q, and then %q, %v", args, translated, again, err)
		}
		if command, rest := cutCommand(args, false); rest != nil && !slices.Equal(slices.Concat(command, []string{":"}, rest), args) {
			t.Fatalf("%q was cut into %q and %q", args, command, rest)
		}
	})
}
