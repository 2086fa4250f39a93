package cuda

import (
	"fmt"
	"slices"
	"strings"

	"github.com/weft/weft/internal/arith"
)

// A kernel runs one thread per element, and stores in dst the same bits as package arith. So every rounding mode is
// explicit, which forbids fusing; subnormals are not flushed; Min and Max use comparisons; and every NaN is made
// canonical.

const kernelName = "run"

const ptxHeading = ".version 6.0\n.target sm_50\n.address_size 64\n\n"

// kernelTemplate takes the register width, the element size and the body. The body finds the addresses of its
// elements in %dst, %left and %right.
const kernelTemplate = ptxHeading + `.visible .entry ` + kernelName +
	`(.param .u64 dsts, .param .u64 lefts, .param .u64 rights, .param .u64 count)
{
	.reg .pred %%p, %%q;
	.reg .b16 %%half;
	.reg .b32 %%block, %%width, %%thread;
	.reg .b64 %%index, %%count, %%dst, %%left, %%right;
	.reg .b%d %%x, %%y, %%z, %%t;
	mov.u32 %%block, %%ctaid.x;
	mov.u32 %%width, %%ntid.x;
	mov.u32 %%thread, %%tid.x;
	cvt.u64.u32 %%index, %%thread;
	mad.wide.u32 %%index, %%block, %%width, %%index;
	ld.param.u64 %%count, [count];
	setp.ge.u64 %%p, %%index, %%count;
	@%%p ret;
	ld.param.u64 %%dst, [dsts];
	ld.param.u64 %%left, [lefts];
	ld.param.u64 %%right, [rights];
	cvta.to.global.u64 %%dst, %%dst;
	cvta.to.global.u64 %%left, %%left;
	cvta.to.global.u64 %%right, %%right;
	mad.lo.u64 %%dst, %%index, %[2]d, %%dst;
	mad.lo.u64 %%left, %%index, %[2]d, %%left;
	mad.lo.u64 %%right, %%index, %[2]d, %%right;
	%s;
	ret;
}
`

// ptxType is the PTX type of an element in memory and in a register.
type ptxType struct{ inMemory, inRegister string }

var ptxTypes = map[arith.Type]ptxType{
	arith.Int8: {"s8", "s32"}, arith.Int16: {"s16", "s32"}, arith.Int32: {"s32", "s32"}, arith.Int64: {"s64", "s64"},
	arith.Uint8: {"u8", "u32"}, arith.Uint16: {"u16", "u32"}, arith.Uint32: {"u32", "u32"}, arith.Uint64: {"u64", "u64"},
	arith.Float16: {"b16", "f32"}, arith.BFloat16: {"u16", "f32"}, arith.Float32: {"f32", "f32"}, arith.Float64: {"f64", "f64"},
}

func hasKernel(f arith.Function) bool { return ptxTypes[f.Type()] != ptxType{} && f.Reduces() }

// In the instructions below, %x and %y are the operands and %z is the result. A word
// in capitals is a placeholder that depends on the type.

var integerSteps = map[arith.Op][]string{
	arith.Sum:  {"add.REG %z, %x, %y"},
	arith.Prod: {"mul.lo.REG %z, %x, %y"},
	arith.Min:  {"min.REG %z, %x, %y"},
	arith.Max:  {"max.REG %z, %x, %y"},
	arith.And:  {"and.BITS %z, %x, %y"},
	arith.Or:   {"or.BITS %z, %x, %y"},
	arith.Xor:  {"xor.BITS %z, %x, %y"},
}

var floatSteps = map[arith.Op][]string{
	arith.Sum:  {"add.rn.REG %z, %x, %y", "setp.nan.REG %p, %z, %z", "selp.BITS %z, NAN, %z, %p"},
	arith.Prod: {"mul.rn.REG %z, %x, %y", "setp.nan.REG %p, %z, %z", "selp.BITS %z, NAN, %z, %p"},
	arith.Min:  minMaxSteps("lt", "or"),
	arith.Max:  minMaxSteps("gt", "and"),
}

// minMaxSteps selects the operand that satisfies comparison. Equal operands differ at most in the sign of zero, which
// the bitwise operator signOp decides.
func minMaxSteps(comparison, signOp string) []string {
	return []string{
		"setp." + comparison + ".REG %p, %y, %x", "selp.BITS %z, %y, %x, %p",
		signOp + ".BITS %t, %x, %y", "setp.eq.REG %p, %x, %y", "selp.BITS %z, %t, %z, %p",
		"setp.nan.REG %p, %x, %y", "selp.BITS %z, NAN, %z, %p",
	}
}

var logicalOps = map[arith.Op]string{arith.LogicalAnd: "and", arith.LogicalOr: "or", arith.LogicalXor: "xor"}

func logicalSteps(logicalOp string) []string {
	return []string{
		"setp.DIFFERS.REG %p, %x, ZERO", "setp.DIFFERS.REG %q, %y, ZERO",
		logicalOp + ".pred %p, %p, %q", "selp.BITS %z, ONE, 0, %p",
	}
}

func loadSteps(t arith.Type, register, address string) []string {
	switch t {
	case arith.Float16:
		return []string{"ld.global.MEM %half, [" + address + "]", "cvt.f32.f16 " + register + ", %half"}
	case arith.BFloat16:
		return []string{"ld.global.MEM %t, [" + address + "]", "shl.b32 " + register + ", %t, 16"}
	}
	return []string{"ld.global.MEM " + register + ", [" + address + "]"}
}

func storeSteps(t arith.Type) []string {
	switch t {
	case arith.Float16:
		// The conversion produces a non-canonical NaN.
		return []string{
			"cvt.rn.f16.f32 %half, %z", "setp.nan.f32 %p, %z, %z",
			"selp.b16 %half, 0x7e00, %half, %p", "st.global.MEM [%dst], %half",
		}
	case arith.BFloat16:
		// Older GPUs have no such conversion, so this rounds as arith.NarrowBFloat16 does.
		return []string{
			"shr.u32 %t, %z, 16", "and.b32 %t, %t, 1", "add.u32 %z, %z, %t",
			"add.u32 %z, %z, 0x7fff", "shr.u32 %z, %z, 16", "st.global.MEM [%dst], %z",
		}
	}
	return []string{"st.global.MEM [%dst], %z"}
}

// generatePTX returns the source of the kernel for a function that has one.
func generatePTX(f arith.Function) string {
	n := ptxTypes[f.Type()]
	bits := max(8*f.Type().Size(), 32)
	steps := integerSteps[f.Op()]
	placeholders := []string{"DIFFERS", "ne", "ZERO", "0", "ONE", "1"}
	switch n.inRegister {
	case "f32":
		steps = floatSteps[f.Op()]
		placeholders = []string{"DIFFERS", "neu", "ZERO", "0f00000000", "ONE", "0x3f800000", "NAN", "0x7fc00000"}
	case "f64":
		steps = floatSteps[f.Op()]
		placeholders = []string{"DIFFERS", "neu", "ZERO", "0d0000000000000000", "ONE", "0x3ff0000000000000", "NAN",
			"0x7ff8000000000000"}
	}
	if logicalOp, ok := logicalOps[f.Op()]; ok {
		steps = logicalSteps(logicalOp)
	}
	body := slices.Concat(loadSteps(f.Type(), "%x", "%left"), loadSteps(f.Type(), "%y", "%right"), steps, storeSteps(f.Type()))
	placeholders = append(placeholders, "MEM", n.inMemory, "REG", n.inRegister, "BITS", fmt.Sprint("b", bits))
	return fmt.Sprintf(kernelTemplate, bits, f.Type().Size(),
		strings.NewReplacer(placeholders...).Replace(strings.Join(body, ";\n\t")))
}
