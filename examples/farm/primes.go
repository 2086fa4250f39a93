package main

import "math"

// sieve counts the primes of a task with a segmented sieve of Eratosthenes.
func sieve(t task) (count int) {
	const block = 1 << 18
	divisors, composite := primesUpTo(isqrt(t.End)), make([]bool, block)
	for first := max(t.First, 2); first < t.End; first += block {
		composite := composite[:min(block, t.End-first)]
		clear(composite)
		for _, p := range divisors {
			for i := max(p*p, (first+p-1)/p*p) - first; i < len(composite); i += p {
				composite[i] = true
			}
		}
		for _, isComposite := range composite {
			if !isComposite {
				count++
			}
		}
	}
	return count
}

func isqrt(n int) int { return int(math.Sqrt(float64(n))) }

func primesUpTo(n int) (primes []int) {
	composite := make([]bool, n+1)
	for p := 2; p <= n; p++ {
		if composite[p] {
			continue
		}
		primes = append(primes, p)
		for i := p * p; i <= n; i += p {
			composite[i] = true
		}
	}
	return primes
}

// countPrimes counts the primes below limit without enumerating them, by Legendre's method:
// it tracks how many numbers up to n/k remain as each prime's multiples are removed.
func countPrimes(limit int) int {
	n := max(limit-1, 1)
	r := isqrt(n)
	// low[k] and high[k] count the remaining numbers up to k and up to n/k.
	low, high := make([]int, r+1), make([]int, r+1)
	for k := 1; k <= r; k++ {
		low[k], high[k] = k-1, n/k-1
	}
	for p := 2; p <= r; p++ {
		smaller := low[p-1]
		if low[p] == smaller {
			continue
		}
		for k := 1; k <= min(r, n/(p*p)); k++ {
			if k*p <= r {
				high[k] -= high[k*p] - smaller
			} else {
				high[k] -= low[n/(k*p)] - smaller
			}
		}
		for k := r; k >= p*p; k-- {
			low[k] -= low[k/p] - smaller
		}
	}
	return high[1]
}
