//go:build softroce

package weft_test

import "github.com/weft/weft/rdma"

func init() { providerName, providerOptions = "rdma", append(providerOptions, rdma.Transport()) }
