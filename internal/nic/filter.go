package nic

import (
	"fmt"
	"net/netip"
	"path"
	"slices"
	"strings"
)

// Filter is the devices that the user allows.
type Filter struct {
	// Setting names the variable, for messages.
	Setting string
	// Entries are names, patterns and subnets. If there are none, every device is allowed.
	Entries []string
}

// Check returns an error if an entry is malformed.
func (f Filter) Check() error {
	for _, entry := range f.Entries {
		_, err := path.Match(entry, "")
		if strings.Contains(entry, "/") {
			_, err = netip.ParsePrefix(entry)
		}
		if err != nil || entry == "" {
			return fmt.Errorf("%q is not an interface name, pattern or subnet (%s or its option)", entry, f.Setting)
		}
	}
	return nil
}

// Allows reports whether an entry matches name, name without its ":port", or one of addresses.
func (f Filter) Allows(name string, addresses ...netip.Addr) bool {
	deviceName, _, _ := strings.Cut(name, ":")
	return len(f.Entries) == 0 || slices.ContainsFunc(f.Entries, func(entry string) bool {
		if subnet, err := netip.ParsePrefix(entry); err == nil {
			return slices.ContainsFunc(addresses, func(a netip.Addr) bool { return subnet.Contains(a.Unmap()) })
		}
		matchesPort, _ := path.Match(entry, name)
		matchesDevice, _ := path.Match(entry, deviceName)
		return matchesPort || matchesDevice
	})
}

func (f Filter) newExclusionError() error {
	return fmt.Errorf("it does not match %q (%s or its option)", strings.Join(f.Entries, ","), f.Setting)
}
