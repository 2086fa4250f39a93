package main

import (
	"fmt"
	"io"
	"net"
	"slices"
	"strings"

	"github.com/weft/weft/internal/config"
	"github.com/weft/weft/internal/nic"
	"github.com/weft/weft/internal/topology"
	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/internal/wireup"
)

// printPaths lists the devices of each transport as the first rank of a job on several hosts would select them.
func printPaths(w io.Writer, settings config.Config) error {
	fmt.Fprintln(w, "\nPaths to other hosts, in the order that this host's first rank prefers")
	for _, newProvider := range settings.Providers {
		if err := printProviderPaths(w, settings, newProvider); err != nil {
			return err
		}
	}
	return printInterfaces(w, settings)
}

// recordSelection makes policy that of a job on several hosts, and returns where it stores its latest selection.
func recordSelection(policy *nic.Policy) *nic.Selection {
	latest := new(nic.Selection)
	policy.IsSingleHost = false
	policy.Observe = func(s nic.Selection) { *latest = s }
	return latest
}

func printProviderPaths(w io.Writer, settings config.Config, newProvider func(nic.Policy) transport.Provider) error {
	policy := settings.GetNICPolicy()
	selection := recordSelection(&policy)
	provider := newProvider(policy)
	name := provider.Name()
	if !policy.IsAutomatic && settings.Transport != name {
		printExcludedTransport(w, name, settings)
		return nil
	}
	err := provider.Start()
	printSelection(w, name, *selection, err)
	if err != nil {
		return nil //nolint:nilerr // it has been printed
	}
	return provider.Close()
}

func printInterfaces(w io.Writer, settings config.Config) error {
	if settings.Transport == wireup.SHM {
		printExcludedTransport(w, wireup.TCP, settings)
		return nil
	}
	interfaces, err := net.Interfaces()
	if err != nil {
		return fmt.Errorf("listing network interfaces: %w", err)
	}
	policy := settings.GetInterfacePolicy()
	selection := recordSelection(&policy)
	_, err = wireup.ListAddresses(policy)
	printSelection(w, wireup.TCP, *selection, err)
	listed := slices.Concat(selection.Used, selection.Unused)
	for _, i := range interfaces {
		switch {
		case slices.ContainsFunc(listed, func(c nic.Choice) bool { return c.Name == i.Name }):
		case i.Flags&net.FlagLoopback != 0:
			printUnusedPath(w, wireup.TCP, i.Name, "it serves only the ranks of this host")
		default:
			printUnusedPath(w, wireup.TCP, i.Name, "enough other interfaces have received more traffic")
		}
	}
	return nil
}

// printSelection prints a row for each device. startErr, if not nil, is why the transport as a whole is unusable.
func printSelection(w io.Writer, transportName string, selection nic.Selection, startErr error) {
	if startErr != nil && len(selection.Used)+len(selection.Unused) == 0 {
		printUnusedPath(w, transportName, "-", startErr.Error())
	}
	for _, c := range selection.Used {
		if startErr != nil {
			printUnusedPath(w, transportName, c.Name, startErr.Error())
		} else {
			fmt.Fprintf(w, "  %s\t%s\tused: %s\n", transportName, c.Name, describeChoice(c))
		}
	}
	for _, c := range selection.Unused {
		printUnusedPath(w, transportName, c.Name, c.Unusable.Error())
	}
}

func printExcludedTransport(w io.Writer, transportName string, settings config.Config) {
	printUnusedPath(w, transportName, "-", fmt.Sprintf("%s is %q", config.TransportVariable, settings.Transport))
}

func printUnusedPath(w io.Writer, transportName, deviceName, reason string) {
	fmt.Fprintf(w, "  %s\t%s\tunused: %s\n", transportName, deviceName, strings.ReplaceAll(reason, "\n", "; "))
}

// describeChoice returns the properties that have decided the device's position.
func describeChoice(c nic.Choice) string {
	properties := []string{"speed unknown"}
	if c.Speed > 0 {
		properties[0] = fmt.Sprintf("%g Gb/s", float64(c.Speed)/1000)
	}
	if path := c.Location.Path; path == nil {
		properties = append(properties, "virtual")
	} else if c.Location.Node == topology.Unknown {
		properties = append(properties, "PCI "+path[len(path)-1])
	} else {
		properties = append(properties, fmt.Sprintf("PCI %s on NUMA node %d (%v)", path[len(path)-1], c.Location.Node, c.Distance))
	}
	for _, address := range c.Addresses {
		properties = append(properties, address.String())
	}
	return strings.Join(properties, ", ")
}
