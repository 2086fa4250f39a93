package main

import (
	"bytes"
	"fmt"
	"math/bits"
)

func arm64() architecture {
	n := &neon{}
	n.WriteString("#include \"textflag.h\"\n")
	return architecture{
		name: "arm64",
		sets: []instructionSet{{
			name:   "NEON",
			usable: "true",
			lacks:  func(k kernel) bool { return k.op == "Prod" && k.kind == signed && k.bits == 64 },
			emit:   n.emit,
		}},
		assembly: func() ([]byte, error) { return n.Bytes(), nil },
	}
}

// neon emits Advanced SIMD as text, since avo knows only x86.
type neon struct{ bytes.Buffer }

// The vector registers. A loop iteration uses two for each side, and leaves its results in the left ones.
const (
	lefts, rights, lasts = 0, 2, 4
	mask                 = 6
	wideLow, wideHigh    = 7, 8
	wideRight            = 9
	nan, zero            = 10, 11
	one, belowHalf       = 12, 13
)

// encodings has no lane sizes and no registers. Go's assembler lacks nearly all of these.
var encodings = map[string]uint32{
	"mul": 0x4e209c00, "smin": 0x4e206c00, "smax": 0x4e206400, "umin": 0x6e206c00, "umax": 0x6e206400,
	"add": 0x4e208400, "cmgt": 0x4e203400, "cmhi": 0x6e203400,
	"fadd": 0x4e20d400, "fmul": 0x6e20dc00, "fmin": 0x4ea0f400, "fmax": 0x4e20f400, "fcmeq": 0x4e20e400,
	"fcvtl": 0x0e217800, "fcvtl2": 0x4e217800, "fcvtn": 0x0e216800, "fcvtn2": 0x4e216800,
}

func (n *neon) line(format string, args ...any) { fmt.Fprintf(n, "\t"+format+"\n", args...) }

// binary emits dst = x op y, on lanes of the given bits.
func (n *neon) binary(op string, lane, dst, x, y int) {
	size := bits.TrailingZeros(uint(lane / 8))
	shape := []string{"16b", "8h", "4s", "2d"}[size]
	if op[0] == 'f' {
		size -= 2
	}
	n.line("WORD $%#08x // %s v%d.%s, v%d.%[4]s, v%[6]d.%[4]s", encodings[op]|uint32(size<<22|y<<16|x<<5|dst), op, dst, shape, x, y)
}

// convert emits a conversion between four float16 and four float32.
func (n *neon) convert(op string, dst, src int) {
	shapes := map[string][2]string{"fcvtl": {"4s", "4h"}, "fcvtl2": {"4s", "8h"}, "fcvtn": {"4h", "4s"}, "fcvtn2": {"8h", "4s"}}[op]
	n.line("WORD $%#08x // %s v%d.%s, v%d.%s", encodings[op]|uint32(src<<5|dst), op, dst, shapes[0], src, shapes[1])
}

// bitwise emits an instruction on whole registers, with dst last as Go has it.
func (n *neon) bitwise(op string, x, y, dst int) {
	n.line("%s V%d.B16, V%d.B16, V%d.B16", op, x, y, dst)
}

func (n *neon) constant(dst, lane int, value uint64) {
	n.line("MOVD $%#x, R5", value)
	n.line("VDUP R5, V%d.%s", dst, map[int]string{32: "S4", 64: "D2"}[lane])
}

func (n *neon) emit(name string, k kernel) {
	fmt.Fprintf(n, "\n// func %s(dst, left, right *byte, n int)\nTEXT ·%[1]s(SB), NOSPLIT, $0-32\n", name)
	for i, argument := range []string{"dst", "left", "right", "n"} {
		n.line("MOVD %s+%d(FP), R%d", argument, 8*i, i)
	}
	if k.kind >= float {
		n.constant(nan, k.bits, map[int]uint64{32: nan32, 64: nan64}[k.bits])
	}
	if k.kind == bfloat16 {
		n.constant(zero, 32, 0)
		n.constant(one, 32, 1)
		n.constant(belowHalf, 32, 0x7fff)
	}
	pair := func(first int) string { return fmt.Sprintf("[V%d.B16, V%d.B16]", first, first+1) }
	combinePair := func(first int) {
		n.combine(k, first, rights)
		n.combine(k, first+1, rights+1)
	}
	n.line("SUB $32, R3")
	n.line("ADD R3, R0, R4")
	n.line("ADD R3, R1, R5")
	n.line("ADD R3, R2, R6")
	n.line("VLD1 (R5), %s", pair(lasts))
	n.line("VLD1 (R6), %s", pair(rights))
	combinePair(lasts)
	n.WriteString("\nloop:\n")
	n.line("VLD1.P 32(R1), %s", pair(lefts))
	n.line("VLD1.P 32(R2), %s", pair(rights))
	combinePair(lefts)
	n.line("VST1.P %s, 32(R0)", pair(lefts))
	n.line("CMP R4, R0")
	n.line("BLO loop")
	n.line("VST1 %s, (R4)", pair(lasts))
	n.line("RET")
}

// combine emits x = x op y.
func (n *neon) combine(k kernel, x, y int) {
	switch k.kind {
	case float:
		n.floats(k, x, y)
	case float16:
		n.float16s(k, x, y)
	case bfloat16:
		n.bfloat16s(k, x, y)
	default:
		n.integers(k, x, y)
	}
}

func (n *neon) integers(k kernel, x, y int) {
	ops, greater := map[string]string{"Sum": "add", "Prod": "mul", "Min": "smin", "Max": "smax"}, "cmgt"
	if k.kind == unsigned {
		ops, greater = map[string]string{"Min": "umin", "Max": "umax"}, "cmhi"
	}
	switch op, ok := ops[k.op]; {
	case !ok:
		n.bitwise(map[string]string{"And": "VAND", "Or": "VORR", "Xor": "VEOR"}[k.op], y, x, x)
	case k.orders() && k.bits == 64:
		n.binary(greater, 64, mask, x, y)
		n.bitwise(map[string]string{"Min": "VBIT", "Max": "VBIF"}[k.op], mask, y, x)
	default:
		n.binary(op, k.bits, x, x, y)
	}
}

func (n *neon) floats(k kernel, x, y int) {
	n.binary(map[string]string{"Sum": "fadd", "Prod": "fmul", "Min": "fmin", "Max": "fmax"}[k.op], k.bits, x, x, y)
	n.binary("fcmeq", k.bits, mask, x, x)
	n.bitwise("VBIF", mask, nan, x)
}

func (n *neon) float16s(k kernel, x, y int) {
	for i, widen := range []string{"fcvtl", "fcvtl2"} {
		n.convert(widen, wideLow+i, x)
		n.convert(widen, wideRight, y)
		n.floats(k, wideLow+i, wideRight)
	}
	n.convert("fcvtn", x, wideLow)
	n.convert("fcvtn2", x, wideHigh)
}

// bfloat16s widens by interleaving zeros, and rounds with integers.
func (n *neon) bfloat16s(k kernel, x, y int) {
	for i, weave := range []string{"VZIP1", "VZIP2"} {
		wide := wideLow + i
		n.line("%s V%d.H8, V%d.H8, V%d.H8", weave, x, zero, wide)
		n.line("%s V%d.H8, V%d.H8, V%d.H8", weave, y, zero, wideRight)
		n.floats(k, wide, wideRight)
		n.line("VUSHR $16, V%d.S4, V%d.S4", wide, mask)
		n.bitwise("VAND", one, mask, mask)
		n.binary("add", 32, wide, wide, belowHalf)
		n.binary("add", 32, wide, wide, mask)
	}
	n.line("VUZP2 V%d.H8, V%d.H8, V%d.H8", wideHigh, wideLow, x)
}
