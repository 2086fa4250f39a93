//go:build softroce

package faults

import (
	"os"
	"path/filepath"

	"github.com/weft/weft/rdma"
)

func init() {
	// Compiling in an emulated machine would take minutes, so the binaries are in the test's directory.
	binaryDirectory = filepath.Dir(os.Args[0])
	providerName, providerOptions = "rdma", append(providerOptions, rdma.Transport())
}
