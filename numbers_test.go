package weft_test

import (
	"fmt"
	"math"
	"testing"
	"unsafe"

	"pgregory.net/rapid"

	"github.com/weft/weft"
)

func countAtomics[T weft.Number](t *testing.T, counts *[4]int) {
	for class := range counts {
		for op := range 256 {
			switch limit := weft.AtomicLimit[T](weft.AtomicClass(class), weft.Op(op)); limit {
			case 0:
			case math.MaxInt / int(unsafe.Sizeof(*new(T))):
				counts[class]++
			default:
				t.Errorf("the limit of %v %v on %T is %d", weft.AtomicClass(class), weft.Op(op), *new(T), limit)
			}
		}
	}
}

func TestAtomicLimit(t *testing.T) {
	type impedance complex128
	var counts [4]int
	for _, count := range []func(*testing.T, *[4]int){
		countAtomics[int8], countAtomics[int16], countAtomics[int32], countAtomics[int64], countAtomics[weft.Int128],
		countAtomics[uint8], countAtomics[uint16], countAtomics[uint32], countAtomics[uint64], countAtomics[weft.Uint128],
		countAtomics[float32], countAtomics[float64], countAtomics[weft.Float80],
		countAtomics[complex64], countAtomics[impedance], countAtomics[weft.Complex80],
		countAtomics[weft.Float16], countAtomics[weft.BFloat16], countAtomics[weft.Located[int]],
	} {
		count(t, &counts)
	}
	if expected := [4]int{weft.Updating: 152, weft.Fetching: 168, weft.Comparing: 94}; counts != expected {
		t.Errorf("the classes have %v combinations, not %v", counts, expected)
	}
}

func TestNumbersPrint(t *testing.T) {
	for expected, number := range map[string]any{
		"-5": weft.Int128Of(-5),
		"-170141183460469231731687303715884105728": weft.Int128{Hi: math.MinInt64},
		"18446744073709551615":                     weft.Uint128Of(math.MaxUint64),
		"340282366920938463463374607431768211455":  weft.Uint128{Lo: math.MaxUint64, Hi: math.MaxUint64},

		"0":                            weft.Float80{},
		"-0":                           weft.Float80{SignExponent: 0x8000},
		"1.00000000000000000011":       weft.Float80{Significand: 1<<63 | 1, SignExponent: 16383},
		"1.18973149535723176502e+4932": weft.Float80{Significand: math.MaxUint64, SignExponent: 0x7ffe},
		"3.64519953188247460253e-4951": weft.Float80{Significand: 1},
		"-Inf":                         weft.Float80Of(math.Inf(-1)),
		"NaN":                          weft.Float80{Significand: 1, SignExponent: 16383},
		"(1.5-2i)":                     weft.Complex80Of(1.5 - 2i),
		"(0+3i)":                       weft.Complex80Of(3i),
		"-1.5":                         weft.BFloat16Of(-1.5),
		"(NaN+Infi)":                   weft.Complex80Of(complex(math.NaN(), math.Inf(1))),
	} {
		if got := fmt.Sprint(number); got != expected {
			t.Errorf("%#v prints as %s, not %s", number, got, expected)
		}
	}
}

func TestFloat80HoldsEveryFloat64(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		bits := rapid.Uint64Max(1<<52-1).Draw(t, "fraction") | rapid.Uint64Max(1<<12-1).Draw(t, "sign and exponent")<<52
		x := math.Float64frombits(bits)
		got := weft.Complex80Of(complex(1, x)).Complex128()
		if real(got) != 1 || math.IsNaN(imag(got)) != math.IsNaN(x) || !math.IsNaN(x) && math.Float64bits(imag(got)) != bits {
			t.Fatalf("%v came back as %v", complex(1, x), got)
		}
	})
}

func TestFloat80RoundsToFloat64(t *testing.T) {
	for x, expected := range map[weft.Float80]float64{
		{Significand: 1<<63 | 1<<10, SignExponent: 16383}:     1,
		{Significand: 1<<63 | 1<<10 | 1, SignExponent: 16383}: 1 + 0x1p-52,
		{Significand: 1 << 63, SignExponent: 16383 + 1024}:    math.Inf(1),
		{Significand: 1<<63 | 1, SignExponent: 16383 - 1075}:  0x1p-1074,
		{Significand: 1}: 0,
	} {
		if got := x.Float64(); got != expected {
			t.Errorf("%v rounds to %v, not %v", x, got, expected)
		}
	}
}
