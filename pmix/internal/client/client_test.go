//go:build cluster && linux

package client

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"reflect"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/weft/weft/internal/bootstrap"
	"github.com/weft/weft/internal/ccall/mirrortest"
)

func requireNoError(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// addHeaderDirectory lets gcc find the headers of Debian's libpmix-dev.
func addHeaderDirectory(t *testing.T) {
	directories, _ := filepath.Glob("/usr/lib/*/pmix2/include")
	t.Setenv("CPATH", strings.Join(directories, ":"))
}

func TestMirrorsMatchThePMIxHeaders(t *testing.T) {
	addHeaderDirectory(t)
	mirrortest.Compare(t, []string{"pmix.h"}, map[reflect.Type]mirrortest.Struct{
		reflect.TypeFor[cProcess](): {Name: "pmix_proc", Whole: true},
		reflect.TypeFor[cValue]():   {Name: "pmix_value", Whole: true},
		reflect.TypeFor[cInfo]():    {Name: "pmix_info", Whole: true},
	}, "PMIX_", map[string]uint64{
		"MAX_NSLEN": maxNamespaceLength, "MAX_KEYLEN": maxKeyLength, "GLOBAL": scopeGlobal, "RANK_WILDCARD": wildcardRank, "SUCCESS": 0,
		"BOOL": typeBool, "UINT16": typeUint16, "UINT32": typeUint32, "BYTE_OBJECT": typeByteObject,
	})
	preprocessor := exec.CommandContext(t.Context(), "gcc", "-E", "-P", "-include", "pmix.h", "-x", "c", "-")
	preprocessor.Stdin = strings.NewReader("PMIX_JOB_SIZE PMIX_LOCAL_SIZE PMIX_LOCAL_RANK PMIX_COLLECT_DATA")
	output, err := preprocessor.Output()
	requireNoError(t, err)
	if keys := fmt.Sprintf("%q %q %q %q\n", keyJobSize, keyLocalSize, keyLocalRank, keyCollectData); !strings.HasSuffix(string(output), keys) {
		t.Errorf("the keys %s differ from those of the header", keys)
	}
}

// connectToMock also returns the descriptor with which the test ends a fence, and sees the call of PMIx_Finalize.
func connectToMock(t *testing.T) (_ bootstrap.PMIxSession, control int) {
	addHeaderDirectory(t)
	path := filepath.Join(t.TempDir(), "mock.so")
	compiler := exec.CommandContext(t.Context(), "gcc", "-shared", "-fPIC", "-o", path, "testdata/mock_pmix.c")
	compiler.Stderr = os.Stderr
	requireNoError(t, compiler.Run())
	ends, err := syscall.Socketpair(syscall.AF_UNIX, syscall.SOCK_STREAM, 0)
	requireNoError(t, err)
	t.Cleanup(func() { _, _ = syscall.Close(ends[0]), syscall.Close(ends[1]) })
	t.Setenv("MOCK_FENCE_FD", fmt.Sprint(ends[0]))
	session, err := Connect(t.Context(), path)
	requireNoError(t, err)
	return session, ends[1]
}

// checkSignalHandlers ends the process if the mock's handlers are installed.
func checkSignalHandlers(t *testing.T, signals chan os.Signal) {
	requireNoError(t, syscall.Kill(os.Getpid(), syscall.SIGTERM))
	<-signals
	defer func() { _ = recover() }()
	var pointer *int
	t.Error(*pointer)
}

func TestPMIxLeavesTheSignalHandlers(t *testing.T) {
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, syscall.SIGTERM)
	defer signal.Stop(signals)
	session, _ := connectToMock(t)
	checkSignalHandlers(t, signals)
	requireNoError(t, session.Close())
	checkSignalHandlers(t, signals)
}

func TestPMIxValuesThatAreMissingOrOfAnotherType(t *testing.T) {
	session, _ := connectToMock(t)
	if got := fmt.Sprint(session.Rank, session.Size, session.LocalRank, session.LocalSize); got != "2 70000 -1 0" {
		t.Errorf("got the rank, size, local rank and local size %s", got)
	}
	expectError := func(key, expected string) {
		if _, err := session.Get(t.Context(), 0, key); !strings.Contains(fmt.Sprint(err), expected) {
			t.Errorf("%s: got %v, expected %q", key, err, expected)
		}
	}
	expectError("missing", "PMIx_Get: mock error (-46)")
	expectError(keyJobSize, "has type 14, expected 27")
	requireNoError(t, session.Close())
	expectError("any", "session has ended")
}

func TestAbandonedPMIxFenceDelaysOnlyFinalize(t *testing.T) {
	session, control := connectToMock(t)
	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	if err := session.Barrier(ctx); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("got %v, expected the context's error", err)
	}
	requireNoError(t, session.Close())
	message := make([]byte, 1)
	if _, _, err := syscall.Recvfrom(control, message, syscall.MSG_DONTWAIT); err == nil {
		t.Error("PMIx_Finalize was called during PMIx_Fence")
	}
	_, err := syscall.Write(control, message)
	requireNoError(t, err)
	_, err = syscall.Read(control, message)
	requireNoError(t, err)
}
