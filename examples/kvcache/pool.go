package main

import (
	"errors"
	"math/rand/v2"

	"github.com/weft/weft"
	"github.com/weft/weft/rpc"
)

const (
	layerCount, pagesPerLayer = 8, 32
	// pageSize holds the keys and values of 16 tokens, for 4 heads of 128 16-bit numbers.
	pageSize = 2 * 16 * 4 * 128 * 2
	poolSize = 2 * layerCount * pagesPerLayer * pageSize
)

// pool is the memory from which a process allocates pages.
type pool struct {
	memory weft.Buffer[byte]
	// bulk lets the other process access the memory.
	bulk     rpc.Bulk
	location string
}

func newPool(endpoint *weft.Endpoint) (pool, error) {
	segment, err := endpoint.NewDeviceSegment(0, poolSize)
	switch {
	case errors.Is(err, errors.ErrUnsupported):
		host := make([]byte, poolSize)
		return pool{weft.OnHost(host), rpc.BulkOf(host, weft.Readable), "host memory"}, nil
	case err != nil:
		return pool{}, err
	}
	// Only ReadWrite lets a process of the same host copy from GPU to GPU.
	return pool{weft.OnDevice[byte](segment), rpc.BulkOnDevice(0, segment.Address(), poolSize, weft.ReadWrite), "GPU 0"}, nil
}

// allocatePages returns the offsets of each layer's pages. They are scattered, as in a pool that has served many requests.
func allocatePages() (layers [layerCount][]int) {
	for i, page := range rand.Perm(poolSize / pageSize)[:layerCount*pagesPerLayer] {
		layers[i%layerCount] = append(layers[i%layerCount], page*pageSize)
	}
	return layers
}

// computePage stands for the model. The decode process uses it to verify what it has received.
func computePage(layer, index int) []byte {
	page := make([]byte, pageSize)
	_, _ = rand.NewChaCha8([32]byte{byte(layer), byte(index)}).Read(page) // It never fails.
	return page
}
