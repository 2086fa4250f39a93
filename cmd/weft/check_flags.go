package main

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/weft/weft/internal/check"
)

// checkFlags are the flags that become a check.Config.
type checkFlags struct {
	set                   *pflag.FlagSet
	seed                  uint64
	iters                 int
	device                deviceFlag
	alltoall              check.Alltoall
	polite, hotspot       bool
	payloadByte           uint8
	segment               check.Segment
	librarySeg, randomSeg bool
	atomics               check.Atomics
}

func (f *checkFlags) register(cmd *cobra.Command) {
	f.set = pflag.NewFlagSet(cmd.Name(), pflag.ContinueOnError)
	f.set.SortFlags = false
	f.set.Uint64Var(&f.seed, "seed", 0, "repeat the run that printed this seed (default random)")
	f.set.IntVarP(&f.iters, "iters", "I", 0, fmt.Sprintf(
		"am-alltoall, atomics: messages per rank and phase (default %d), or timed operations per operator and type (default %d)",
		check.DefaultAlltoall().Iters, check.DefaultAtomics().Iters))
	f.device.register(f.set)
	f.registerAlltoall()
	f.registerSegment()
	f.registerAtomics()
	cmd.Flags().AddFlagSet(f.set)
	cmd.MarkFlagsMutuallyExclusive("random", "polite", "hotspot")
	cmd.MarkFlagsMutuallyExclusive("reply", "no-reply")
	cmd.MarkFlagsMutuallyExclusive("client-seg", "library-seg", "random-seg")
	cmd.MarkFlagsMutuallyExclusive("page-align", "no-page-align")
}

func (f *checkFlags) registerAlltoall() {
	const prefix = "am-alltoall: "
	defaults := check.DefaultAlltoall()
	f.alltoall = defaults
	f.set.Bool("random", false, prefix+"reshuffle the targets every round (default)")
	f.set.BoolVar(&f.polite, "polite", false, prefix+"start each round at the rank itself")
	f.set.BoolVar(&f.hotspot, "hotspot", false, prefix+"start each round at rank 0")
	f.set.BoolVar(&f.alltoall.Reply, "reply", false, prefix+"echo each request from its handler")
	f.set.Bool("no-reply", false, prefix+"do not reply (default)")
	f.set.IntVar(&f.alltoall.MinSize, "min-size", defaults.MinSize, prefix+"smallest payload, in `bytes`")
	f.set.IntVar(&f.alltoall.MaxSize, "max-size", defaults.MaxSize, prefix+"largest payload, in `bytes`")
	f.set.IntVar(&f.alltoall.StepSize, "step-size", defaults.StepSize,
		prefix+"`bytes` between sizes; 0, or a step past --max-size, draws random sizes")
	f.set.Uint8Var(&f.payloadByte, "payload-byte", 0, prefix+"fill payloads with this `value` (default random bytes)")
	f.set.BoolVar(&f.alltoall.Progress, "progress", false, prefix+"report progress every 10%")
}

func (f *checkFlags) registerSegment() {
	const prefix = "segment: "
	f.set.Bool("client-seg", false, prefix+"create segments from caller-allocated memory (default)")
	f.set.BoolVar(&f.librarySeg, "library-seg", false, prefix+"have weft allocate the segments")
	f.set.BoolVar(&f.randomSeg, "random-seg", false, prefix+"each rank picks one of those two at random")
	f.set.BoolVar(&f.segment.PageAlign, "page-align", false, prefix+"segments are whole pages")
	f.set.Bool("no-page-align", false, prefix+"segments are 16 bytes short of whole pages (default)")
}

func (f *checkFlags) registerAtomics() {
	const prefix = "atomics: "
	f.atomics = check.DefaultAtomics()
	a := &f.atomics
	f.set.StringVarP(&a.Op, "op", "o", a.Op, prefix+"the `operator`, such as sum, bxor or cswap_le")
	f.set.StringVarP(&a.Type, "type", "z", a.Type, prefix+"the `type`, such as uint8, int128, double or long_double_complex")
	f.set.BoolVarP(&a.Verify, "verify", "v", a.Verify, prefix+"check every result")
	f.set.BoolVarP(&a.Delivery, "delivery", "U", false, prefix+"wait until each updating atomic has taken effect")
	f.set.BoolVarP(&a.Machine, "machine", "m", false, prefix+"print each pair as a line of JSON")
}

// changedFlags returns the flags that are on the command line.
func (f *checkFlags) changedFlags() []*pflag.Flag {
	var changed []*pflag.Flag
	f.set.VisitAll(func(flag *pflag.Flag) {
		if flag.Changed {
			changed = append(changed, flag)
		}
	})
	return changed
}

func (f *checkFlags) buildConfig(args []string) (check.Config, error) {
	config := check.Config{Seed: f.seed, Alltoall: f.alltoall, Segment: f.segment, Atomics: f.atomics}
	config.Device.Used = bool(f.device)
	if len(args) > 0 {
		config.Program = args[0]
	}
	if !f.set.Changed("seed") {
		config.Seed = uint64(rand.Uint32())
	}
	if f.set.Changed("payload-byte") {
		config.Alltoall.PayloadByte = &f.payloadByte
	}
	if f.set.Changed("iters") {
		config.Alltoall.Iters, config.Atomics.Iters = f.iters, f.iters
	}
	if f.librarySeg {
		config.Segment.Allocator = check.LibraryAllocator
	} else if f.randomSeg {
		config.Segment.Allocator = check.RandomAllocator
	}
	if f.polite {
		config.Alltoall.Order = check.Polite
	} else if f.hotspot {
		config.Alltoall.Order = check.Hotspot
	}
	if err := config.Validate(); err != nil {
		return config, err
	}
	for _, flag := range f.changedFlags() {
		// The usage text of a program-specific flag starts with the names of its programs.
		programs, _, limited := strings.Cut(flag.Usage, ": ")
		if limited && config.Program != "" && !slices.Contains(strings.Split(programs, ", "), config.Program) {
			return config, fmt.Errorf("--%s is a flag of %s, not of %s", flag.Name, programs, config.Program)
		}
	}
	return config, nil
}

// rankArguments returns the command line of the ranks: this one, without the launcher's flags.
func (f *checkFlags) rankArguments(args []string) []string {
	argv := append([]string{"check"}, args...)
	for _, flag := range f.changedFlags() {
		argv = append(argv, fmt.Sprintf("--%s=%v", flag.Name, flag.Value))
	}
	return argv
}
