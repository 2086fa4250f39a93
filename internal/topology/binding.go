package topology

import "slices"

// DivideCPUs gives each of rankCount ranks its own share of cpus, which are from ReadCPUs and at least as many.
// Consecutive ranks get adjacent shares. With at least as many ranks as NUMA nodes, each share lies within one node.
func DivideCPUs(cpus []CPU, rankCount int) (shares [][]int) {
	nodes := SplitRuns(cpus, func(a, b CPU) bool { return a.Node == b.Node })
	if rankCount < len(nodes) {
		return divideEvenly(cpus, rankCount)
	}
	// Each rank goes to the node where its share would be largest, which maximizes the smallest share.
	rankCounts := make([]int, len(nodes))
	for range rankCount {
		best := 0
		for i, node := range nodes {
			if len(node)*(rankCounts[best]+1) > len(nodes[best])*(rankCounts[i]+1) {
				best = i
			}
		}
		rankCounts[best]++
	}
	for i, node := range nodes {
		shares = append(shares, divideEvenly(node, rankCounts[i])...)
	}
	return shares
}

// divideEvenly divides whole cores, or hardware threads if there are fewer cores than shares.
func divideEvenly(cpus []CPU, shareCount int) [][]int {
	units := SplitRuns(cpus, isSameCore)
	if len(units) < shareCount {
		units = slices.Collect(slices.Chunk(cpus, 1))
	}
	shares := make([][]int, shareCount)
	for i := range shares {
		for _, cpu := range slices.Concat(units[i*len(units)/shareCount : (i+1)*len(units)/shareCount]...) {
			shares[i] = append(shares[i], cpu.ID)
		}
	}
	return shares
}

// InterleaveThreads returns the first hardware thread of each core of cpus, which are from ReadCPUs, then the second, and so on.
func InterleaveThreads(cpus []CPU) (ids []int) {
	cores := SplitRuns(cpus, isSameCore)
	for thread := 0; len(ids) < len(cpus); thread++ {
		for _, core := range cores {
			if thread < len(core) {
				ids = append(ids, core[thread].ID)
			}
		}
	}
	return ids
}

func isSameCore(a, b CPU) bool { return a.Core == b.Core }

// SplitRuns splits items into subslices of consecutive equal ones.
func SplitRuns[T any](items []T, isEqual func(a, b T) bool) (runs [][]T) {
	start := 0
	for end := 1; end <= len(items); end++ {
		if end == len(items) || !isEqual(items[start], items[end]) {
			runs = append(runs, items[start:end])
			start = end
		}
	}
	return runs
}
