package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/spf13/pflag"

	"github.com/weft/weft"
	"github.com/weft/weft/cuda"
	"github.com/weft/weft/internal/config"
	"github.com/weft/weft/internal/device"
)

// deviceFlag is the value of -D: true for GPU memory.
type deviceFlag bool

func (d *deviceFlag) register(flags *pflag.FlagSet) {
	flags.VarP(d, "device", "D", "the kind of `memory`, host or cuda")
}

func (d *deviceFlag) Type() string { return "string" }

func (d *deviceFlag) String() string {
	if *d {
		return "cuda"
	}
	return "host"
}

func (d *deviceFlag) Set(name string) error {
	if name != "host" && name != "cuda" {
		return errors.New("it must be host or cuda")
	}
	*d = name == "cuda"
	return nil
}

// getGPUOpener returns the driver that cuda.Memory gives an endpoint.
func getGPUOpener() device.Opener {
	var settings config.Config
	cuda.Memory()(&settings)
	return settings.Devices
}

// chooseGPU assigns a host's GPUs to its ranks round-robin. It is a collective.
func chooseGPU(ctx context.Context, world *weft.Team) (int, error) {
	gpus, err := cuda.Devices()
	if err != nil {
		return 0, err
	}
	l, err := world.Locality(ctx)
	if err != nil {
		return 0, err
	}
	return slices.Index(l.Hosts[l.Host], world.Rank()) % len(gpus), nil
}

func printDevices(w io.Writer) {
	fmt.Fprintln(w, "\nDevices")
	gpus, err := cuda.Devices()
	if err != nil {
		fmt.Fprintf(w, "  none: %v\n", err)
	}
	for i, gpu := range gpus {
		fmt.Fprintf(w, "  cuda %d\t%s\t%d MiB\n", i, gpu.Name, gpu.Memory>>20)
	}
}
