//go:build cluster && linux

package cluster

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
)

// StartSSH starts sshd on every host, so that "ssh node1" works from any of
// them, with a key that is made for this test. Sessions get an empty home
// directory. It needs OpenSSH's client and server.
func (c *Cluster) StartSSH() {
	c.tb.Helper()
	dir := c.tb.TempDir()
	// One key serves as the user's and as every host's.
	key := filepath.Join(dir, "key")
	c.run(exec.Command("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key))
	public, err := os.ReadFile(key + ".pub")
	c.requireNoError(err)
	for name, text := range map[string]string{
		"known_hosts": "* " + string(public),
		"ssh_config": fmt.Sprintf("IdentityFile %s\nIdentitiesOnly yes\nIdentityAgent none\nUserKnownHostsFile %s/known_hosts\n"+
			"UpdateHostKeys no\nKexAlgorithms curve25519-sha256\n", key, dir),
		"sshd_config": fmt.Sprintf("HostKey %s\nAuthorizedKeysFile %[1]s.pub\nAuthenticationMethods publickey\n"+
			"StrictModes no\nPidFile none\n", key),
	} {
		c.requireNoError(os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600))
	}
	for _, h := range c.Hosts {
		h.Run("mount", "--bind", dir, "/etc/ssh")
		h.startSSH()
	}
}

func (h *Host) startSSH() {
	c := h.cluster
	c.tb.Helper()
	sshd := h.Command("/usr/sbin/sshd", "-D", "-e", "-o", "SetEnv=HOME="+c.tb.TempDir())
	log, err := sshd.StderrPipe()
	c.requireNoError(err)
	c.requireNoError(sshd.Start())
	h.sshd = sshd.Process.Pid
	c.tb.Cleanup(func() { _, _ = sshd.Process.Kill(), sshd.Wait() })
	if first, _ := bufio.NewReader(log).ReadString('\n'); !strings.Contains(first, "listening") {
		c.tb.Fatalf("sshd on %s: %s", h.Name, first)
	}
	go func() { _, _ = io.Copy(io.Discard, log) }()
}
