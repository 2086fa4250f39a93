//go:build cudatools

package cuda

import (
	"cmp"
	"errors"
	"flag"
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"unsafe"

	"github.com/ebitengine/purego"
	"golang.org/x/sys/unix"
)

// In this build every test reaches the fake driver through the real binding and a C library, which
// is compiled against cuda.h. So symbols, prototypes and the passing of arguments are all tested.

var (
	toolkit  = flag.String("toolkit", "", "the `directory` in which conda has put NVIDIA's headers and ptxas")
	compiler = flag.String("cc", "gcc", "the C `compiler`")
)

func toolkitPath(path string) string { return filepath.Join(*toolkit, "targets/x86_64-linux", path) }

func run(input, name string, args ...string) string {
	cmd := exec.Command(name, args...)
	cmd.Stdin = strings.NewReader(input)
	out, err := cmd.CombinedOutput()
	require(err == nil, "%s: %v\n%s", name, err, out)
	return string(out)
}

func compileC(source string, args ...string) {
	run("#include <stddef.h>\n#include <stdint.h>\n#include <cuda.h>\n"+source, *compiler,
		append([]string{"-Wall", "-Werror", "-I" + toolkitPath("include"), "-x", "c", "-"}, args...)...)
}

func unversionedName(f function) string { return strings.TrimSuffix(symbols[f], "_v2") }

// generateShimSource defines each function under its plain name, for cuda.h to give it its version.
func generateShimSource() string {
	source := "uintptr_t (*relay)(const char *symbol, uintptr_t *words, uintptr_t count);\n"
	for f, list := range parameters {
		var words []string
		for _, p := range list {
			words = append(words, "(uintptr_t)"+map[bool]string{true: "&"}[p.kind == "CUipcMemHandle"]+p.name)
		}
		source += fmt.Sprintf("CUresult %s(%s) { uintptr_t words[12] = {%s}; return relay(__func__, words, %d); }\n",
			unversionedName(f), prototypes[f], strings.Join(words, ", "), len(words))
	}
	return source
}

// callers has, for each thread that is in the C library, the fake driver that it is calling.
var callers sync.Map

var loadCShim = sync.OnceValue(func() dispatcher {
	dir := requireValue(os.MkdirTemp("", "weft-cuda-"))
	defer os.RemoveAll(dir) //nolint:errcheck // the library stays loaded
	path := filepath.Join(dir, "libcuda.so")
	compileC(generateShimSource(), "-O2", "-shared", "-fPIC", "-o", path)
	relay := requireValue(purego.Dlsym(requireValue(purego.Dlopen(path, purego.RTLD_NOW)), "relay"))
	*pointerAt[uintptr](relay) = purego.NewCallback(func(symbol, words, count uintptr) uintptr {
		standIn, _ := callers.Load(unix.Gettid())
		f := slices.Index(symbols, unix.BytePtrToString(pointerAt[byte](symbol)))
		return uintptr(standIn.(dispatcher)(function(f), unsafe.Slice(pointerAt[uintptr](words), count)))
	})
	return requireValue(loadDriver(path))
})

func init() {
	bind = func(tb testing.TB, fake dispatcher) dispatcher {
		binding := loadCShim()
		return func(f function, sent []uintptr) result {
			runtime.LockOSThread()
			defer runtime.UnlockOSThread()
			callers.Store(unix.Gettid(), dispatcher(func(called function, got []uintptr) result {
				expected := slices.Clone(sent)
				if f == cuIpcOpenMemHandle && *pointerAt[ipcHandle](got[1]) == *pointerAt[ipcHandle](sent[1]) {
					expected[1] = got[1]
				}
				if called != f || !slices.Equal(got, expected) {
					tb.Errorf("%s%#x arrived as %s%#x", symbols[f], sent, symbols[called], got)
				}
				return fake(called, got)
			}))
			return binding(f, sent)
		}
	}
}

// The fake driver takes arguments by name, so this test verifies their order.
func TestPrototypesMatchHeaders(t *testing.T) {
	header := regexp.MustCompile(`\s+`).ReplaceAllString(string(requireValue(os.ReadFile(toolkitPath("include/cuda.h")))), " ")
	header = strings.ReplaceAll(header, "( ", "(")
	for f, list := range prototypes {
		if declaration := fmt.Sprintf("CUresult CUDAAPI %s(%s);", unversionedName(f), list); !strings.Contains(header, declaration) {
			t.Errorf("cuda.h does not have %s", declaration)
		}
	}
}

func TestConstantsMatchHeaders(t *testing.T) {
	flags := map[string]int{
		"CU_STREAM_NON_BLOCKING": streamNonBlocking, "CU_EVENT_BLOCKING_SYNC": eventBlockingSync,
		"CU_EVENT_DISABLE_TIMING":  eventDisableTiming,
		"CU_MEMHOSTALLOC_PORTABLE": hostAllocPortable, "CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS": ipcLazyPeerAccess,
		"CU_POINTER_ATTRIBUTE_MEMORY_TYPE": attributeMemoryType, "CU_POINTER_ATTRIBUTE_BUFFER_ID": attributeBufferID,
		"CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL": attributeDeviceOrdinal, "CU_POINTER_ATTRIBUTE_RANGE_START_ADDR": attributeRangeStart,
		"CU_POINTER_ATTRIBUTE_RANGE_SIZE": attributeRangeSize, "CU_MEMORYTYPE_DEVICE": memoryTypeDevice,
		"CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD": rangeHandleDMABuf,
		"CU_MEMHOSTALLOC_DEVICEMAP":           hostAllocDeviceMap, "CU_STREAM_CAPTURE_STATUS_NONE": captureStatusNone,
		"CU_STREAM_WAIT_VALUE_GEQ": waitValueAtLeast, "CU_MEM_ALLOCATION_TYPE_PINNED": allocationPinned,
		"CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR": handleTypeDescriptor, "CU_MEM_LOCATION_TYPE_DEVICE": locationDevice,
		"CU_MEM_ACCESS_FLAGS_PROT_READWRITE": accessReadWrite, "CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE": attributePool,
		"CU_MEM_ACCESS_FLAGS_PROT_NONE":     accessNone,
		"CU_POINTER_ATTRIBUTE_MAPPING_SIZE": attributeMappingSize, "CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR": attributeMappingBase,
	}
	declarations := requireValue(parser.ParseFile(token.NewFileSet(), "api.go", nil, 0)).Decls
	if declared := len(declarations[len(declarations)-1].(*ast.GenDecl).Specs); declared != len(flags) {
		t.Errorf("api.go has %d flags and attributes, and %d are compared", declared, len(flags))
	}
	var source strings.Builder
	addAssertion := func(expression string, value any) {
		fmt.Fprintf(&source, "_Static_assert(%s == %d, %[1]q);\n", expression, value)
	}
	for name, value := range flags {
		addAssertion(name, value)
	}
	for value, name := range resultNames {
		addAssertion(name, value)
	}
	for pointer, size := range resultSizes {
		addAssertion("sizeof(*("+pointer+")0)", size)
	}
	addAssertion("CUDA_SUCCESS", success)
	addAssertion("CU_MEMORYTYPE_HOST", memoryTypeHost)
	addAssertion("sizeof(CUresult)", unsafe.Sizeof(success))
	addAssertion("sizeof(CUipcMemHandle)", unsafe.Sizeof(ipcHandle{}))
	addAssertion("_Alignof(CUipcMemHandle)", unsafe.Alignof(ipcHandle{}))
	for expression, value := range map[string]uintptr{
		"sizeof(CUmemPoolPtrExportData)":                      unsafe.Sizeof(ipcHandle{}),
		"sizeof(CUmemLocation)":                               unsafe.Sizeof(location{}),
		"offsetof(CUmemLocation, id)":                         unsafe.Offsetof(location{}.id),
		"sizeof(CUmemAccessDesc)":                             unsafe.Sizeof(accessDescriptor{}),
		"offsetof(CUmemAccessDesc, flags)":                    unsafe.Offsetof(accessDescriptor{}.flags),
		"sizeof(CUmemAllocationProp)":                         unsafe.Sizeof(allocationProperties{}),
		"offsetof(CUmemAllocationProp, requestedHandleTypes)": unsafe.Offsetof(allocationProperties{}.handleTypes),
		"offsetof(CUmemAllocationProp, location)":             unsafe.Offsetof(allocationProperties{}.location),
		"sizeof(CUmemPoolProps)":                              unsafe.Sizeof(poolProperties{}),
		"offsetof(CUmemPoolProps, handleTypes)":               unsafe.Offsetof(poolProperties{}.handleTypes),
		"offsetof(CUmemPoolProps, location)":                  unsafe.Offsetof(poolProperties{}.location),
	} {
		addAssertion(expression, value)
	}
	compileC(source.String(), "-fsyntax-only")
}

// NVIDIA's stub has the symbols of the real driver, and fails every call.
func TestNVIDIAsStubLoads(*testing.T) {
	requireError(dropValue(newLibrary(requireValue(loadDriver(toolkitPath("lib/stubs/libcuda.so"))))), errors.ErrUnsupported,
		"no GPU to use: cuInit")
}

func TestKernelsAssemble(t *testing.T) {
	// Kernels that differ in name can be assembled together.
	var module strings.Builder
	sources := []string{generateCopyPTX()}
	for _, f := range listKernels() {
		sources = append(sources, generatePTX(f))
	}
	for i, source := range sources {
		heading, kernel, _ := strings.Cut(source, "\n\n")
		fmt.Fprintln(&module, map[bool]string{true: heading}[i == 0],
			strings.Replace(kernel, kernelName, fmt.Sprint(kernelName, i), 1))
	}
	source, ptxas := filepath.Join(t.TempDir(), "kernels.ptx"), filepath.Join(*toolkit, "bin/ptxas")
	requireNoError(os.WriteFile(source, []byte(module.String()), 0o600))
	assembled := 0
	for _, architecture := range []string{"sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_90", "sm_100", "sm_120"} {
		if strings.Contains(run("", ptxas, "--help"), "'"+architecture+"'") {
			report := run("", ptxas, "--warning-as-error", "--verbose", "--gpu-name", architecture, "-o", source+".cubin", source)
			require(strings.Count(report, "Compiling entry function") == len(sources), "for %s: %s", architecture,
				cmp.Or(report, "nothing"))
			assembled++
		}
	}
	require(assembled >= 5, "ptxas knows only %d of the architectures", assembled)
}
