// Package x87 computes with the 80-bit floats of x86 as the hardware does when
// it rounds to nearest even, but on any CPU and with one NaN for all results.
package x87

import "math/bits"

// Float is C's long double on x86-64:
//
//	bit 0          63        64         79     80      127
//	  | fraction | integer | exponent | sign | padding |
//
// A finite value is Significand × 2^Scale(). Methods ignore the padding.
type Float struct {
	// Significand is the fraction and the integer bit.
	Significand uint64
	// Top is the exponent, the sign and the padding.
	Top uint64
}

// The fields of Top.
const (
	Bias        = 16383
	MaxExponent = 0x7fff
	SignBit     = 0x8000
)

const integerBit = 1 << 63

// NaN returns the positive quiet NaN with no payload.
func NaN() Float { return Float{3 << 62, MaxExponent} }

// One returns 1, whatever the receiver.
func (Float) One() Float { return Float{integerBit, Bias} }

// Inf returns positive infinity, whatever the receiver.
func (Float) Inf() Float { return infinity(0) }

func infinity(sign uint64) Float { return Float{integerBit, sign | MaxExponent} }

// Unpadded returns x with its padding zero.
func (x Float) Unpadded() Float { return Float{x.Significand, x.Top & (SignBit | MaxExponent)} }

// Neg returns -x.
func (x Float) Neg() Float { return Float{x.Significand, x.Top ^ SignBit} }

func (x Float) sign() uint64 { return x.Top & SignBit }

// exponent is biased. Denormals have that of the least normal, even with their integer bit set.
func (x Float) exponent() int { return max(int(x.Top&MaxExponent), 1) }

// Scale returns the power of two that the significand's last bit stands for.
func (x Float) Scale() int { return x.exponent() - Bias - 63 }

// IsNaN reports whether x is a NaN or an encoding that the hardware takes for
// one: any with an exponent field other than zero and the integer bit clear.
func (x Float) IsNaN() bool {
	field := x.Top & MaxExponent
	return field != 0 && x.Significand < integerBit || field == MaxExponent && x.Significand != integerBit
}

// IsInf reports whether x is an infinity of either sign.
func (x Float) IsInf() bool { return x.Top&MaxExponent == MaxExponent && x.Significand == integerBit }

// smaller compares the magnitudes of two values that are not NaN.
func smaller(x, y Float) bool {
	return x.exponent() < y.exponent() || x.exponent() == y.exponent() && x.Significand < y.Significand
}

// Less reports whether x < y.
func (x Float) Less(y Float) bool {
	switch {
	case x.IsNaN() || y.IsNaN() || x.Significand|y.Significand == 0:
		return false
	case x.sign() != y.sign():
		return x.sign() != 0
	case x.sign() != 0:
		return smaller(y, x)
	}
	return smaller(x, y)
}

// Equal reports whether x == y, by value.
func (x Float) Equal(y Float) bool {
	return !x.IsNaN() && x.Significand == y.Significand && !y.IsNaN() &&
		(x.Significand == 0 || x.sign() == y.sign() && x.exponent() == y.exponent())
}

// Add returns x + y.
func (x Float) Add(y Float) Float {
	opposed := x.sign() != y.sign()
	if x.IsNaN() || y.IsNaN() || opposed && x.IsInf() && y.IsInf() {
		return NaN()
	}
	if smaller(x, y) {
		x, y = y, x
	}
	if x.IsInf() {
		return x.Unpadded()
	}
	exponent := x.exponent()
	high, low := shiftRight(y.Significand, 0, exponent-y.exponent())
	if opposed {
		low, borrow := bits.Sub64(0, low, 0)
		high = x.Significand - high - borrow
		if high|low == 0 {
			return Float{}
		}
		return round(x.sign(), exponent, high, low)
	}
	high, carry := bits.Add64(x.Significand, high, 0)
	if carry != 0 {
		high, low = shiftRight(high, low, 1)
		high |= integerBit
		exponent++
	}
	return round(x.sign(), exponent, high, low)
}

// Mul returns x × y.
func (x Float) Mul(y Float) Float {
	sign, infinite := x.sign()^y.sign(), x.IsInf() || y.IsInf()
	switch {
	case x.IsNaN() || y.IsNaN() || infinite && (x.Significand == 0 || y.Significand == 0):
		return NaN()
	case infinite:
		return infinity(sign)
	}
	high, low := bits.Mul64(x.Significand, y.Significand)
	return round(sign, x.exponent()+y.exponent()-Bias+1, high, low)
}

// round returns the float nearest to one with the significand high, 64 more
// bits of it in low, and a biased exponent of any size.
func round(sign uint64, exponent int, high, low uint64) Float {
	if high == 0 {
		high, low, exponent = low, 0, exponent-64
	}
	if high == 0 {
		return Float{0, sign}
	}
	zeros := bits.LeadingZeros64(high)
	high, low, exponent = high<<zeros|low>>(64-zeros), low<<zeros, exponent-zeros
	if exponent < 1 {
		high, low = shiftRight(high, low, 1-exponent)
		exponent = 1
	}
	const half = 1 << 63
	if low > half || low == half && high&1 != 0 {
		high++
		if high == 0 {
			high = integerBit
			exponent++
		}
	}
	switch {
	case exponent >= MaxExponent:
		return infinity(sign)
	case high < integerBit:
		return Float{high, sign}
	}
	return Float{high, sign | uint64(exponent)}
}

// shiftRight shifts 128 bits, and sets the last one if any shifted out was set.
func shiftRight(high, low uint64, n int) (uint64, uint64) {
	if n >= 64 {
		high, low, n = 0, high|min(low, 1), min(n-64, 64)
	}
	lost := low << (64 - n)
	return high >> n, high<<(64-n) | low>>n | min(lost, 1)
}
