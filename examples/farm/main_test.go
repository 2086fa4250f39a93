package main

import "testing"

func TestBothMethodsGiveTheKnownCounts(t *testing.T) {
	for limit, expected := range map[int]int{0: 0, 2: 0, 3: 1, 4: 2, 25: 9, 26: 9, 100: 25, 1_000_000: 78498} {
		if got := sieve(task{0, limit / 3}) + sieve(task{limit / 3, limit}); got != expected || verifyCount(expected, limit) != nil {
			t.Errorf("below %d the sieve finds %d primes and the check %d, expected %d", limit, got, countPrimes(limit), expected)
		}
		if verifyCount(expected+1, limit) == nil {
			t.Errorf("a wrong count below %d passes the check", limit)
		}
	}
}
