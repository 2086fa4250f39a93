//go:build libfabric && !softroce

package weft_test

import "github.com/weft/weft/ofi"

func init() { providerName, providerOptions = "ofi", append(providerOptions, ofi.Transport()) }
