package main

import (
	"context"
	"slices"
	"time"

	"github.com/weft/weft"
)

// Keys are distributed in buckets, by their highest bits.
const (
	bucketBits = 10
	buckets    = 1 << bucketBits
)

// A ranking holds all the job's keys of one range of values, and their positions in the sorted order.
type ranking struct {
	class class
	// keys has the values from low up to low+len(less)-1, in no order.
	keys []int32
	low  int
	// less[v-low] counts the keys of the whole job that are less than v.
	less []int32

	outgoing          []int32
	communicationTime time.Duration // spent in weft's calls
}

func (r *ranking) timed(call func() error) error {
	start := time.Now()
	err := call()
	r.communicationTime += time.Since(start)
	return err
}

// rankKeys is one iteration of the benchmark. It reuses r's memory.
func (r *ranking) rankKeys(ctx context.Context, team *weft.Team, unsorted []int32) error {
	// The mask tells the compiler that the loops need not check the shift.
	shift := (r.class.keyBits - bucketBits) & 31
	counts, totals := make([]int, buckets), make([]int, buckets)
	for _, key := range unsorted {
		counts[key>>shift]++
	}
	// The allreduce overlaps sorting the keys by bucket.
	start := time.Now()
	counting := weft.StartAllreduce(team, totals, counts, weft.Sum)
	r.communicationTime += time.Since(start)
	outgoing, next := resize(r.outgoing, len(unsorted)), prefixSums(counts)
	for _, key := range unsorted {
		outgoing[next[key>>shift]] = key
		next[key>>shift]++
	}
	r.outgoing = outgoing
	if err := r.timed(func() error { return weft.WaitAll(ctx, counting) }); err != nil {
		return err
	}

	// Each rank gets a contiguous range of buckets that holds about as many keys as the others' do.
	before, ranks := prefixSums(totals), team.Size()
	firstBucket := func(rank int) int {
		bucket, _ := slices.BinarySearch(before, r.class.keys*rank/ranks)
		return bucket
	}
	sending, receiving := make([]int, ranks), make([]int, ranks)
	for rank := range ranks {
		for _, count := range counts[firstBucket(rank):firstBucket(rank+1)] {
			sending[rank] += count
		}
	}
	if err := r.timed(func() error { return weft.Alltoall(ctx, team, receiving, sending) }); err != nil {
		return err
	}
	first, end := firstBucket(team.Rank()), firstBucket(team.Rank()+1)
	r.keys = resize(r.keys, before[end]-before[first])
	if err := r.timed(func() error { return weft.AlltoallV(ctx, team, r.keys, r.outgoing, receiving, sending) }); err != nil {
		return err
	}
	r.countValues(first<<shift, end<<shift, before[first])
	return nil
}

// countValues fills in less for the values from low up to end, given how many keys the lower ranks have.
func (r *ranking) countValues(low, end, below int) {
	less := resize(r.less, end-low+1)
	clear(less)
	less[0] = int32(below)
	for _, key := range r.keys {
		less[int(key)-low+1]++
	}
	for i := range end - low {
		less[i+1] += less[i]
	}
	r.low, r.less = low, less
}

func (r *ranking) covers(key int) bool { return key >= r.low && key < r.low+len(r.less)-1 }

// sorted moves each key to its position.
func (r *ranking) sorted() []int32 {
	sorted, next := make([]int32, len(r.keys)), slices.Clone(r.less)
	for _, key := range r.keys {
		position := &next[int(key)-r.low]
		sorted[*position-r.less[0]] = key
		*position++
	}
	return sorted
}

// prefixSums returns the sums of the first 0, 1 ... len(counts) counts.
func prefixSums(counts []int) []int {
	totals := make([]int, len(counts)+1)
	for i, count := range counts {
		totals[i+1] = totals[i] + count
	}
	return totals
}

func resize(s []int32, n int) []int32 { return slices.Grow(s[:0], n)[:n] }
