//go:build libfabric && !softroce

package faults

import (
	"os"
	"path/filepath"

	"github.com/weft/weft/ofi"
)

func init() {
	// Compiling in an emulated machine would take minutes, so the binaries are in the test's directory.
	binaryDirectory = filepath.Dir(os.Args[0])
	providerName, providerOptions = "ofi", append(providerOptions, ofi.Transport())
}
