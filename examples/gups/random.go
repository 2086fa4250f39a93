package main

// The benchmark's random numbers are the powers of x modulo x⁶⁴ + x² + x + 1,
// as polynomials over GF(2) with one bit for each coefficient.

// nextRandom multiplies by x.
func nextRandom(random uint64) uint64 {
	const lowTerms = 0b111
	return random<<1 ^ random>>63*lowTerms
}

func multiply(a, b uint64) (product uint64) {
	for ; b != 0; a, b = nextRandom(a), b>>1 {
		product ^= b & 1 * a
	}
	return product
}

// randomAt returns element n of the stream, by repeated squaring.
func randomAt(n int) uint64 {
	random := uint64(1)
	for square := nextRandom(1); n > 0; square, n = multiply(square, square), n>>1 {
		if n&1 != 0 {
			random = multiply(random, square)
		}
	}
	return random
}
