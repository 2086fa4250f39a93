package arith

import (
	"math"

	"github.com/weft/weft/internal/arith/x87"
)

// part is the real or imaginary part of a complex number.
type part[P any] interface {
	composite[P]
	Neg() P
	// Inf returns positive infinity, whatever the receiver.
	Inf() P
}

// ieee adapts float32 or float64 to the part interface.
type ieee[F float] struct{ value F }

func (x ieee[F]) Add(y ieee[F]) ieee[F] { return ieee[F]{canonicalizeNaN(x.value + y.value)} }

// Mul rounds by a conversion, which keeps the compiler from fusing it with a sum.
//
//nolint:unconvert // The conversion rounds.
func (x ieee[F]) Mul(y ieee[F]) ieee[F] { return ieee[F]{canonicalizeNaN(F(x.value * y.value))} }
func (x ieee[F]) Equal(y ieee[F]) bool  { return x.value == y.value }
func (x ieee[F]) Less(y ieee[F]) bool   { return x.value < y.value }
func (x ieee[F]) Neg() ieee[F]          { return ieee[F]{-x.value} }
func (ieee[F]) One() ieee[F]            { return ieee[F]{1} }
func (ieee[F]) Inf() ieee[F]            { return ieee[F]{F(math.Inf(1))} }

func isNaN[P part[P]](x P) bool { return !x.Equal(x) }
func isInf[P part[P]](x P) bool { return x.Equal(x.Inf()) || x.Neg().Equal(x.Inf()) }

// complexOf also replaces Go's complex types, whose product differs from C's: it does not recover infinities, and
// complex64 computes it in double precision.
type complexOf[P part[P]] struct{ re, im P }

func (z complexOf[P]) Add(w complexOf[P]) complexOf[P] {
	return complexOf[P]{z.re.Add(w.re), z.im.Add(w.im)}
}

func (z complexOf[P]) Equal(w complexOf[P]) bool { return z.re.Equal(w.re) && z.im.Equal(w.im) }
func (complexOf[P]) Less(complexOf[P]) bool      { return false }
func (z complexOf[P]) One() complexOf[P]         { return complexOf[P]{re: z.re.One()} }

// Mul follows Annex G of the C standard: a product that is NaN in both parts is
// recomputed as infinite if a factor is, or if a partial product overflowed.
func (z complexOf[P]) Mul(w complexOf[P]) complexOf[P] {
	product := z.mulNaive(w)
	if !isNaN(product.re) || !isNaN(product.im) {
		return product
	}
	infinite := z.isInfinite() || w.isInfinite() ||
		isInf(z.re.Mul(w.re)) || isInf(z.im.Mul(w.im)) || isInf(z.re.Mul(w.im)) || isInf(z.im.Mul(w.re))
	if !infinite {
		return product
	}
	product = z.toFinite().mulNaive(w.toFinite())
	return complexOf[P]{product.re.Mul(z.re.Inf()), product.im.Mul(z.re.Inf())}
}

func (z complexOf[P]) mulNaive(w complexOf[P]) complexOf[P] {
	return complexOf[P]{z.re.Mul(w.re).Add(z.im.Mul(w.im).Neg()), z.re.Mul(w.im).Add(z.im.Mul(w.re))}
}

func (z complexOf[P]) isInfinite() bool { return isInf(z.re) || isInf(z.im) }

// toFinite returns a finite number with the direction of z. The sign of a zero in it is irrelevant, since the product is
// multiplied by infinity.
func (z complexOf[P]) toFinite() complexOf[P] {
	return complexOf[P]{finitePart(z.re, z.isInfinite()), finitePart(z.im, z.isInfinite())}
}

func finitePart[P part[P]](x P, ofInfinite bool) P {
	var zero P
	if isInf(x) {
		return choose(x.Less(zero), x.One().Neg(), x.One())
	}
	return choose(ofInfinite || isNaN(x), zero, x)
}

func applyComplex80(op Op, target, operand, compare complexOf[x87.Float]) complexOf[x87.Float] {
	z := applyComposite(op, target, operand, compare)
	return complexOf[x87.Float]{z.re.Unpadded(), z.im.Unpadded()}
}

func applyComplex[F float](op Op, target, operand, compare complexOf[ieee[F]]) complexOf[ieee[F]] {
	if z, ok := tryFastComplex(op, target.re.value, target.im.value, operand.re.value, operand.im.value); ok {
		return z
	}
	return applyComposite(op, target, operand, compare)
}

// tryFastComplex is the fast path for a sum or product of a+bi and c+di with no NaN in the result. It avoids the
// indirect call of each method of a part.
func tryFastComplex[F float](op Op, a, b, c, d F) (z complexOf[ieee[F]], ok bool) {
	re, im := a+c, b+d
	if op == Prod {
		re, im = F(a*c)-F(b*d), F(a*d)+F(b*c) //nolint:unconvert // The conversions round, as in ieee.Mul.
	}
	return complexOf[ieee[F]]{ieee[F]{re}, ieee[F]{im}}, op <= Prod && re == re && im == im
}

func reduceComplex[F float](op Op, v vectors) {
	type number = complexOf[ieee[F]]
	results, lefts, rights := asSlices[number](v)
	for i := range results {
		x, y := lefts[i], rights[i]
		z, ok := tryFastComplex(op, x.re.value, x.im.value, y.re.value, y.im.value)
		if !ok {
			z = applyComposite(op, x, y, number{})
		}
		results[i] = z
	}
}
