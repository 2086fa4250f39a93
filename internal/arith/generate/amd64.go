package main

import (
	"bytes"

	"github.com/mmcloughlin/avo/attr"
	"github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/pass"
	"github.com/mmcloughlin/avo/printer"
	"github.com/mmcloughlin/avo/reg"
)

func amd64() architecture {
	c := build.NewContext()
	return architecture{
		name: "amd64",
		sets: []instructionSet{{
			name:   "AVX-512",
			usable: "cpu.X86.HasAVX512F && cpu.X86.HasAVX512BW && cpu.X86.HasAVX512DQ",
			lacks:  func(k kernel) bool { return k.op == "Prod" && k.bits == 8 },
			emit:   avx{Context: c, is512: true, vector: c.ZMM, halfVector: c.YMM}.emit,
		}, {
			name:   "AVX2",
			usable: "cpu.X86.HasAVX2 && cpu.X86.HasF16C",
			lacks:  func(k kernel) bool { return k.op == "Prod" && k.kind == signed && (k.bits == 8 || k.bits == 64) },
			emit:   avx{Context: c, vector: c.YMM, halfVector: c.XMM}.emit,
		}},
		assembly: func() ([]byte, error) { return compile(c) },
	}
}

func compile(c *build.Context) ([]byte, error) {
	file, err := c.Result()
	if err != nil {
		return nil, err
	}
	if err := pass.Compile.Execute(file); err != nil {
		return nil, err
	}
	text, err := printer.NewGoAsm(printer.Config{}).Print(file)
	_, afterAvosHeader, _ := bytes.Cut(text, []byte("\n\n"))
	return afterAvosHeader, err
}

// avx emits AVX2 or AVX-512.
type avx struct {
	*build.Context
	is512              bool
	vector, halfVector func() reg.VecVirtual
}

type (
	instruction = func(...operand.Op)
	// A combiner emits the code that combines two vectors, and returns the result's register.
	combiner = func(left, right operand.Op) reg.VecVirtual
)

func (a avx) emit(name string, k kernel) {
	a.Function(name)
	a.Attributes(attr.NOSPLIT)
	a.SignatureExpr("func(dst, left, right *byte, n int)")
	argument := func(name string) reg.Register { return a.Load(a.Param(name), a.GP64()) }
	dst, left, right, end := argument("dst"), argument("left"), argument("right"), argument("n")
	at := func(base, offset reg.Register) operand.Mem { return operand.Mem{Base: base, Index: offset, Scale: 1} }

	combine, step := a.newCombiner(k), operand.U8(a.vector().Size())
	if k.kind == float16 {
		step /= 2
	}
	a.SUBQ(step, end)
	last := combine(at(left, end), at(right, end))
	offset := a.GP64()
	a.XORL(offset.As32(), offset.As32())
	a.Label("loop")
	a.VMOVUPS(combine(at(left, offset), at(right, offset)), at(dst, offset))
	a.ADDQ(step, offset)
	a.CMPQ(offset, end)
	a.JB(operand.LabelRef("loop"))
	a.VMOVUPS(last, at(dst, end))
	a.VZEROUPPER()
	a.RET()
}

// emitOp emits an instruction whose result goes to a new register.
func (a avx) emitOp(i instruction, operands ...operand.Op) reg.VecVirtual {
	result := a.vector()
	i(append(operands, result)...)
	return result
}

// load returns x in a register.
func (a avx) load(x operand.Op) operand.Op {
	if operand.IsRegister(x) {
		return x
	}
	return a.emitOp(a.VMOVUPS, x)
}

// constant returns a vector with value in each lane of 32 or 64 bits.
func (a avx) constant(bits int, value uint64) reg.VecVirtual {
	word, lane := a.GP64(), a.XMM()
	a.MOVQ(operand.U64(value), word)
	a.VMOVQ(word, lane)
	return a.emitOp(map[int]instruction{32: a.VPBROADCASTD, 64: a.VPBROADCASTQ}[bits], lane)
}

// newCombiner emits a kernel's loop prologue, and returns the emitter of its loop body.
func (a avx) newCombiner(k kernel) combiner {
	switch k.kind {
	case float:
		return a.floats(k)
	case float16:
		return a.float16s(a.floats(k))
	case bfloat16:
		return a.bfloat16s(a.floats(k))
	}
	if k.orders() && k.bits == 64 && !a.is512 {
		return a.extremeByComparing(k)
	}
	byWidth := map[string]map[int]instruction{
		"Sum":  {8: a.VPADDB, 16: a.VPADDW, 32: a.VPADDD, 64: a.VPADDQ},
		"Prod": {16: a.VPMULLW, 32: a.VPMULLD, 64: a.VPMULLQ},
		"Min":  {8: a.VPMINSB, 16: a.VPMINSW, 32: a.VPMINSD, 64: a.VPMINSQ},
		"Max":  {8: a.VPMAXSB, 16: a.VPMAXSW, 32: a.VPMAXSD, 64: a.VPMAXSQ},
		"And":  {8: a.VANDPS},
		"Or":   {8: a.VORPS},
		"Xor":  {8: a.VXORPS},
	}
	if k.kind == unsigned {
		byWidth["Min"] = map[int]instruction{8: a.VPMINUB, 16: a.VPMINUW, 32: a.VPMINUD, 64: a.VPMINUQ}
		byWidth["Max"] = map[int]instruction{8: a.VPMAXUB, 16: a.VPMAXUW, 32: a.VPMAXUD, 64: a.VPMAXUQ}
	}
	return func(left, right operand.Op) reg.VecVirtual {
		return a.emitOp(byWidth[k.op][k.bits], right, a.load(left))
	}
}

// extremeByComparing is Min or Max of 64-bit integers in AVX2, which has only a signed comparison.
func (a avx) extremeByComparing(k kernel) combiner {
	asSigned := func(x operand.Op) operand.Op { return x }
	if k.kind == unsigned {
		sign := a.constant(64, 1<<63)
		asSigned = func(x operand.Op) operand.Op { return a.emitOp(a.VXORPS, sign, x) }
	}
	return func(left, right operand.Op) reg.VecVirtual {
		x, y, result := a.load(left), a.load(right), a.vector()
		greater := a.emitOp(a.VPCMPGTQ, asSigned(y), asSigned(x))
		if k.op == "Max" {
			x, y = y, x
		}
		a.VBLENDVPD(greater, y, x, result)
		return result
	}
}

func (a avx) floats(k kernel) combiner {
	const unordered = operand.U8(3)
	ops := map[string]instruction{"Sum": a.VADDPS, "Prod": a.VMULPS, "Min": a.VMINPS, "Max": a.VMAXPS}
	compare, move, blend, nanBits := a.VCMPPS, a.VMOVAPS, a.VBLENDVPS, uint64(nan32)
	if k.bits == 64 {
		ops = map[string]instruction{"Sum": a.VADDPD, "Prod": a.VMULPD, "Min": a.VMINPD, "Max": a.VMAXPD}
		compare, move, blend, nanBits = a.VCMPPD, a.VMOVAPD, a.VBLENDVPD, nan64
	}
	nan := a.constant(k.bits, nanBits)
	// canonicalize stores the canonical NaN in each lane of result in which x or y is NaN.
	canonicalize := func(result reg.VecVirtual, x, y operand.Op) reg.VecVirtual {
		if a.is512 {
			mask := a.K()
			compare(unordered, x, y, mask)
			move(nan, mask, result)
		} else {
			blend(a.emitOp(compare, unordered, x, y), nan, result, result)
		}
		return result
	}
	if !k.orders() {
		return func(left, right operand.Op) reg.VecVirtual {
			result := a.emitOp(ops[k.op], right, a.load(left))
			return canonicalize(result, result, result)
		}
	}
	// For two zeros the CPU returns the second operand, so compute both orders and combine the signs.
	join := map[string]instruction{"Min": a.VORPS, "Max": a.VANDPS}[k.op]
	return func(left, right operand.Op) reg.VecVirtual {
		x, y := a.load(left), a.load(right)
		return canonicalize(a.emitOp(join, a.emitOp(ops[k.op], x, y), a.emitOp(ops[k.op], y, x)), x, y)
	}
}

func (a avx) float16s(floats combiner) combiner {
	const nearestEven = operand.U8(0)
	return func(left, right operand.Op) reg.VecVirtual {
		result := a.halfVector()
		a.VCVTPS2PH(nearestEven, floats(a.emitOp(a.VCVTPH2PS, left), a.emitOp(a.VCVTPH2PS, right)), result)
		return result
	}
}

// bfloat16s takes the even and the odd elements in turn, each as the upper half of a
// float32. It rounds with integers, since the CPU's own conversion drops denormals.
func (a avx) bfloat16s(floats combiner) combiner {
	const shift = operand.U8(16)
	upper, one, belowHalf := a.constant(32, 0xffff0000), a.constant(32, 1), a.constant(32, 0x7fff)
	round := func(x operand.Op) operand.Op {
		odd := a.emitOp(a.VANDPS, one, a.emitOp(a.VPSRLD, shift, x))
		return a.emitOp(a.VPADDD, odd, a.emitOp(a.VPADDD, belowHalf, x))
	}
	return func(left, right operand.Op) reg.VecVirtual {
		x, y := a.load(left), a.load(right)
		even := round(floats(a.emitOp(a.VPSLLD, shift, x), a.emitOp(a.VPSLLD, shift, y)))
		odd := round(floats(a.emitOp(a.VANDPS, upper, x), a.emitOp(a.VANDPS, upper, y)))
		return a.emitOp(a.VORPS, a.emitOp(a.VPSRLD, shift, even), a.emitOp(a.VANDPS, upper, odd))
	}
}
