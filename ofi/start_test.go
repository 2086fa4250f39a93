//go:build libfabric

package ofi

import (
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"os/signal"
	"syscall"
	"testing"
	"testing/fstest"
	"time"

	"github.com/weft/weft/internal/nic"
	"github.com/weft/weft/internal/topology/topologytest"
	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/ofi/internal/fabric"
)

// childVariable is set in a process that runInChild has started.
const childVariable = "WEFT_OFI_TEST_CHILD"

// runInChild runs test in a new process, in which libfabric has yet to be loaded and to read env.
func runInChild(t *testing.T, test func(), env ...string) {
	if os.Getenv(childVariable) != "" {
		test()
		return
	}
	child := exec.CommandContext(t.Context(), os.Args[0], "-test.timeout=1m", "-test.run=^"+t.Name()+"$")
	child.Env = append(append(os.Environ(), env...), childVariable+"=1")
	if out, err := child.CombinedOutput(); err != nil {
		t.Errorf("%v\n%s", err, out)
	}
}

func TestMissingProviderIsNamed(t *testing.T) {
	runInChild(t, func() { expectStartError(t, fabric.SystemLibrary, nic.Policy{}, `no provider "cxi"`) }, "FI_PROVIDER=cxi")
}

func TestAutoTakesNoSoftwareProvider(t *testing.T) {
	expectStartError(t, fabric.SystemLibrary, nic.Policy{IsAutomatic: true, Root: efaHost}, "none of the providers [efa cxi opx]")
}

// expectGoHandlers fails, or ends the process, unless a fault is still a panic and SIGTERM still reaches signal.Notify.
func expectGoHandlers(t *testing.T) {
	terminated := make(chan os.Signal, 1)
	signal.Notify(terminated, syscall.SIGTERM)
	defer signal.Stop(terminated)
	requireNoError(t, syscall.Kill(os.Getpid(), syscall.SIGTERM))
	select {
	case <-terminated:
	case <-time.After(jobTimeout):
		t.Error("SIGTERM was not delivered")
	}
	defer func() {
		if recover() == nil {
			t.Error("a nil dereference did not panic")
		}
	}()
	t.Log(*nilPointer)
}

var nilPointer *int

func TestSignalHandlersAreKept(t *testing.T) {
	runInChild(t, func() {
		startProvider(t, fabric.SystemLibrary, nic.Policy{IsSingleHost: true})
		expectGoHandlers(t)
	})
}

func TestMockSignalHandlersAreKept(t *testing.T) {
	runInChild(t, func() {
		startProvider(t, newMock(t, settings{"installs_handlers": 1}).path, nic.Policy{})
		expectGoHandlers(t)
	})
}

func TestMockStartErrorsNameTheCause(t *testing.T) {
	for cause, values := range map[string]settings{
		"is libfabric 1.9":               {"version": 1<<16 | 9},
		"has no provider":                {"nic_count": 0},
		"mock0: fi_endpoint: No space":   {"unopenable_nics": 1},
		"messages have at most 64 bytes": {"max_send_size": 64},
	} {
		expectStartError(t, newMock(t, values).path, nic.Policy{}, cause)
	}
}

func TestMockAutoTakesEFA(t *testing.T) {
	startProvider(t, newMock(t).path, nic.Policy{IsAutomatic: true, Root: efaHost})
}

var efaHost = fstest.MapFS{"sys/bus/pci/drivers/efa/0000:10:00.0": &fstest.MapFile{Mode: fs.ModeDir}}

func listNICNames(p transport.Provider) (names []string) {
	for _, n := range p.NICs() {
		names = append(names, n.Name)
	}
	return names
}

func TestMockOptionsSelectNICsAndTrafficClass(t *testing.T) {
	const dscp, dscpFlag = 26, 0x100
	m := newMock(t, settings{"nic_count": 4, "unopenable_nics": 1 << 2})
	p := startProvider(t, m.path, nic.Policy{Filter: nic.Filter{Entries: []string{"mock[1-3]"}}, QoS: nic.QoS{TrafficClass: dscp << 2}})
	if names := fmt.Sprint(listNICNames(p)); names != "[mock1 mock3]" || m.get("traffic_class") != dscpFlag|dscp {
		t.Errorf("got NICs %s with traffic class %#x", names, m.get("traffic_class"))
	}
}

func TestMockEightRanksPreferEightLocalNICs(t *testing.T) {
	const nicCount, nicsPerNode = 8, 4
	m, server := newMock(t, settings{"nic_count": nicCount}), topologytest.EPYC7763
	root := server.GenerateSysfs()
	for i := range nicCount {
		topologytest.AddPCIDevice(root, nic.PCILink(fmt.Sprintf("0000:10:%02x.0", i)), i/nicsPerNode, i%nicsPerNode, 0)
	}
	ranksByNIC := map[string]int{}
	for rank := range nicCount {
		node := rank / nicsPerNode
		policy := nic.Policy{Root: root, LocalRank: rank, CPUs: []int{16 * rank}}
		name := listNICNames(startProvider(t, m.path, policy))[0]
		if other, isTaken := ranksByNIC[name]; isTaken || int(name[len("mock")]-'0')/nicsPerNode != node {
			t.Errorf("rank %d on node %d prefers %s, which is remote or that of rank %d", rank, node, name, other)
		}
		ranksByNIC[name] = rank
	}
}
