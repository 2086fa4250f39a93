//go:build cluster && linux

package cluster

import (
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"
)

// Host is one host of a cluster. Its processes are killed when the test ends.
type Host struct {
	Name       string
	IPv4, IPv6 netip.Addr // of eth0
	// HostsFile is what the host sees as /etc/hosts. A test may write to it.
	HostsFile string

	cluster *Cluster
	pid     int    // of a process that keeps the namespaces alive
	network string // the identity of its network namespace
	sshd    int    // the listener's process id, if there is one
}

func newHost(c *Cluster, name string, s interfaceAddresses, names string) *Host {
	c.tb.Helper()
	holder := exec.Command("sleep", "infinity")
	holder.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNET | syscall.CLONE_NEWUTS | syscall.CLONE_NEWNS}
	c.requireNoError(holder.Start())
	hostsFile := filepath.Join(c.tb.TempDir(), "hosts")
	h := &Host{Name: name, IPv4: s.ipv4, IPv6: s.ipv6, HostsFile: hostsFile, cluster: c, pid: holder.Process.Pid}
	h.network = readNetworkNamespace(h.pid)
	c.tb.Cleanup(func() {
		h.Kill()
		_, _ = holder.Process.Kill(), holder.Wait()
	})
	c.requireNoError(os.WriteFile(h.HostsFile, []byte(names), 0o644))
	h.Run("sh", "-c", `hostname "$0" && mount --bind "$1" /etc/hosts`, name, h.HostsFile)
	return h
}

// Command returns a command that runs on the host, in the test's directory.
// Its process is the program itself, so signals reach it.
func (h *Host) Command(name string, args ...string) *exec.Cmd {
	dir, err := os.Getwd()
	h.cluster.requireNoError(err)
	enter := []string{"--target", strconv.Itoa(h.pid), "--net", "--uts", "--mount", "--wdns=" + dir, "--", name}
	return exec.Command("nsenter", append(enter, args...)...)
}

// Run runs a command on the host and returns its output. If that fails, so does the test.
func (h *Host) Run(name string, args ...string) string {
	h.cluster.tb.Helper()
	return h.cluster.run(h.Command(name, args...))
}

// Processes returns the command lines of the host's processes by process id, without sshd's listener.
func (h *Host) Processes() map[int]string {
	entries, err := os.ReadDir("/proc")
	h.cluster.requireNoError(err)
	found := map[int]string{}
	for _, entry := range entries {
		if pid, _ := strconv.Atoi(entry.Name()); pid != h.pid && pid != h.sshd && readNetworkNamespace(pid) == h.network {
			line, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", pid))
			found[pid] = strings.TrimSpace(strings.ReplaceAll(string(line), "\x00", " "))
		}
	}
	return found
}

// Kill kills every process that Processes lists.
func (h *Host) Kill() {
	for remaining := h.Processes(); len(remaining) > 0; remaining = h.Processes() {
		for pid := range remaining {
			_ = syscall.Kill(pid, syscall.SIGKILL) // it may have exited
		}
		time.Sleep(time.Millisecond)
	}
}

// Partition drops every packet that the host sends or receives on eth0. It needs nftables.
func (h *Host) Partition() {
	h.cluster.tb.Helper()
	h.Run("nft", `table inet silence {
		chain in { type filter hook input priority 0; iifname "eth0" drop; }
		chain out { type filter hook postrouting priority 0; oifname "eth0" drop; }
	}`)
}

// RequireIdle fails the test unless every host has no process left within timeout.
func (c *Cluster) RequireIdle(timeout time.Duration) {
	c.tb.Helper()
	deadline := time.Now().Add(timeout)
	for _, h := range c.Hosts {
		for remaining := h.Processes(); len(remaining) > 0; remaining = h.Processes() {
			if time.Now().After(deadline) {
				c.tb.Fatalf("processes are left on %s: %v", h.Name, remaining)
			}
			time.Sleep(10 * time.Millisecond)
		}
	}
}

// readNetworkNamespace returns "" for a process that has exited.
func readNetworkNamespace(pid int) string {
	identity, _ := os.Readlink(fmt.Sprintf("/proc/%d/ns/net", pid))
	return identity
}
