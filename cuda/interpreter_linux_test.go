package cuda

import (
	"fmt"
	"math"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// program is a kernel, in as much of PTX as the package writes. Anything else is a panic.
// As on a GPU, arithmetic gives NaNs of its own, and registers start with garbage.
type program struct {
	name       string
	parameters []string
	// registers has the special ones first. Constants take further ones, which start as in initial.
	registers []string
	widths    []int
	initial   []uint64
	steps     []instruction
	// labels has the index in steps of each label.
	labels map[string]int
}

// instruction has indexes of registers as its operands.
type instruction struct {
	kind instructionKind
	// guard is the predicate that it depends on, which may be the constant 1.
	guard int
	// values has the result of a computation, or the elements of a memory access, whose address is the sum of two sources.
	values  []int
	sources [3]int
	compute compute
	// bits is the width of an element in memory.
	bits     int
	isSigned bool
	// index is that of a parameter, or of the step that label names.
	index int
	label string
}

type instructionKind uint8

const (
	computeStep instructionKind = iota
	parameterStep
	loadStep
	storeStep
	branchStep
	returnStep
)

const (
	blockIndex = iota
	blockWidth
	threadIndex
)

var kernelSyntax = regexp.MustCompile(`(?s)\.entry (\w+)\((.*?)\)\s*\{(.*)\}`)

func compile(source string) *program {
	parts := kernelSyntax.FindStringSubmatch(source)
	p := &program{name: parts[1], labels: map[string]int{}}
	for _, special := range []string{"%ctaid.x", "%ntid.x", "%tid.x"} {
		p.declare(special, 32, 0)
	}
	for declaration := range strings.SplitSeq(parts[2], ", ") {
		p.parameters = append(p.parameters, strings.TrimPrefix(declaration, ".param .u64 "))
	}
	for statement := range strings.SplitSeq(parts[3], ";") {
		words := strings.Fields(strings.NewReplacer(",", "", "[", "", "]", "", "{", "", "}", "").Replace(statement))
		for len(words) > 0 && strings.HasSuffix(words[0], ":") {
			p.labels[strings.TrimSuffix(words[0], ":")], words = len(p.steps), words[1:]
		}
		switch {
		case len(words) == 0:
		case words[0] == ".reg":
			for _, name := range words[2:] {
				p.declare(name, parseWidth(words[1][1:]), 0xbad5bad5bad5bad5)
			}
		case words[0][0] == '@':
			p.steps = append(p.steps, p.compileInstruction(words[0][1:], words[1], words[2:]))
		default:
			p.steps = append(p.steps, p.compileInstruction("1", words[0], words[1:]))
		}
	}
	for i, s := range p.steps {
		if s.kind == branchStep {
			p.steps[i].index = p.labels[s.label]
		}
	}
	return p
}

func (p *program) declare(name string, bits int, value uint64) int {
	p.registers, p.widths, p.initial = append(p.registers, name), append(p.widths, bits), append(p.initial, value&mask(bits))
	return len(p.registers) - 1
}

func (p *program) operand(text string) int {
	if i := slices.Index(p.registers, text); i >= 0 {
		return i
	}
	return p.declare(text, 64, requireValue(strconv.ParseUint(regexp.MustCompile("^0[fd]").ReplaceAllString(text, "0x"), 0, 64)))
}

func parseWidth(kind string) int {
	if kind == "pred" {
		return 1
	}
	return requireValue(strconv.Atoi(kind[1:]))
}

func mask(bits int) uint64 { return math.MaxUint64 >> (64 - bits) }

func signExtend(x uint64, bits int) int64 { return int64(x<<(64-bits)) >> (64 - bits) }

func (p *program) compileInstruction(guard, opcode string, operands []string) instruction {
	s, cut := instruction{guard: p.operand(guard)}, strings.LastIndex(opcode, ".")
	name, kind := opcode[:max(cut, 0)], opcode[cut+1:]
	var values, sources []string
	switch last := len(operands) - 1; {
	case opcode == "ret":
		s.kind = returnStep
	case opcode == "bra":
		s.kind, s.label = branchStep, operands[0]
	case name == "ld.param":
		s.kind, s.index, values = parameterStep, slices.Index(p.parameters, operands[1]), operands[:1]
	case strings.HasPrefix(name, "ld.global"):
		s.kind, s.bits, s.isSigned = loadStep, parseWidth(kind), kind[0] == 's'
		values, sources = operands[:last], strings.Split(operands[last]+"+0", "+")
	case strings.HasPrefix(name, "st.global"):
		s.kind, s.bits = storeStep, parseWidth(kind)
		values, sources = operands[1:], strings.Split(operands[0]+"+0", "+")
	default:
		s.compute, values, sources = getOperation(name, kind), operands[:1], operands[1:]
	}
	for _, text := range values {
		s.values = append(s.values, p.operand(text))
	}
	for i, text := range sources {
		s.sources[i] = p.operand(text)
	}
	return s
}

type compute = func(a, b, c uint64) uint64

func boolToBit(condition bool) uint64 {
	if condition {
		return 1
	}
	return 0
}

func getOperation(name, kind string) compute {
	if kind[0] == 'f' {
		return getFloatOperation(name, kind)
	}
	bits := parseWidth(kind)
	less := func(a, b uint64) bool { return a < b }
	if kind[0] == 's' {
		less = func(a, b uint64) bool { return signExtend(a, bits) < signExtend(b, bits) }
	}
	selectIf := func(a, b, first uint64) uint64 { return [2]uint64{b, a}[first] }
	same := func(a, _, _ uint64) uint64 { return a }
	return lookupOperation(name, map[string]compute{
		"mov": same, "cvt.u64": same, "cvta.to.global": same, "selp": selectIf,
		"add":      func(a, b, _ uint64) uint64 { return a + b },
		"mul.lo":   func(a, b, _ uint64) uint64 { return a * b },
		"mul.wide": func(a, b, _ uint64) uint64 { return a * b },
		"mad.lo":   func(a, b, c uint64) uint64 { return a*b + c },
		"mad.wide": func(a, b, c uint64) uint64 { return a*b + c },
		"min":      func(a, b, _ uint64) uint64 { return selectIf(a, b, boolToBit(less(a, b))) },
		"max":      func(a, b, _ uint64) uint64 { return selectIf(a, b, boolToBit(less(b, a))) },
		"and":      func(a, b, _ uint64) uint64 { return a & b },
		"or":       func(a, b, _ uint64) uint64 { return a | b },
		"xor":      func(a, b, _ uint64) uint64 { return a ^ b },
		"shl":      func(a, b, _ uint64) uint64 { return a << b },
		"shr":      func(a, b, _ uint64) uint64 { return a >> b },
		"setp.ne":  func(a, b, _ uint64) uint64 { return boolToBit(a != b) },
		"setp.ge":  func(a, b, _ uint64) uint64 { return boolToBit(!less(a, b)) },
	})
}

func getFloatOperation(name, kind string) compute {
	value, rounded := math.Float64frombits, func(x float64) uint64 { return math.Float64bits(x) | boolToBit(x != x)<<63 }
	if kind == "f32" {
		// A sum or product that is rounded to float64 first is still correctly rounded.
		value, rounded = func(a uint64) float64 { return float64(math.Float32frombits(uint32(a))) }, float32Bits
	}
	compare := func(condition func(x, y float64) bool) compute {
		return func(a, b, _ uint64) uint64 { return boolToBit(condition(value(a), value(b))) }
	}
	return lookupOperation(name, map[string]compute{
		"add.rn":     func(a, b, _ uint64) uint64 { return rounded(value(a) + value(b)) },
		"mul.rn":     func(a, b, _ uint64) uint64 { return rounded(value(a) * value(b)) },
		"cvt.f32":    func(a, _, _ uint64) uint64 { return float32Bits(halfValue(a)) },
		"cvt.rn.f16": func(a, _, _ uint64) uint64 { return halfBits(value(a)) },
		"setp.lt":    compare(func(x, y float64) bool { return x < y }),
		"setp.gt":    compare(func(x, y float64) bool { return x > y }),
		"setp.eq":    compare(func(x, y float64) bool { return x == y }),
		"setp.ne":    compare(func(x, y float64) bool { return x < y || x > y }),
		"setp.neu":   compare(func(x, y float64) bool { return x != y }),
		"setp.nan":   compare(func(x, y float64) bool { return math.IsNaN(x) || math.IsNaN(y) }),
	})
}

func lookupOperation(name string, operations map[string]compute) compute {
	if operations[name] == nil {
		panic("no such instruction: " + name)
	}
	return operations[name]
}

func float32Bits(x float64) uint64 {
	if math.IsNaN(x) {
		return 0x7fffffff
	}
	return uint64(math.Float32bits(float32(x)))
}

// The conversions of float16 are implemented from its definition, and share nothing with the host's.

func halfValue(bits uint64) float64 {
	exponent, fraction := int(bits>>10&31), float64(bits&1023)
	magnitude := math.Ldexp(1024+fraction, exponent-25)
	switch {
	case exponent == 0:
		magnitude = math.Ldexp(fraction, -24)
	case exponent == 31 && fraction == 0:
		magnitude = math.Inf(1)
	case exponent == 31:
		return math.NaN()
	}
	return math.Copysign(magnitude, float64(int16(bits)))
}

func halfBits(x float64) uint64 {
	if math.IsNaN(x) {
		return 0x7fff
	}
	magnitude := min(math.Abs(x), 1<<16)
	exponent := max(math.Ilogb(magnitude), -14)
	steps := uint64(math.RoundToEven(math.Ldexp(magnitude, 10-exponent)))
	return boolToBit(math.Signbit(x))<<15 | (uint64(exponent+14)<<10 + steps)
}

// The machine's lock orders a kernel's accesses, and the race detector would make each thirty times as slow.
//
//go:norace
func (p *program) run(blocks, threads int, parameters []uint64, memory []*mapping) error {
	r := slices.Clone(p.initial)
	for i := range blocks * threads {
		copy(r, p.initial)
		r[blockIndex], r[blockWidth], r[threadIndex] = uint64(i/threads), uint64(threads), uint64(i%threads)
		for next := 0; next >= 0; {
			s := &p.steps[next]
			next++
			if r[s.guard] == 0 {
				continue
			}
			switch s.kind {
			case computeStep:
				r[s.values[0]] = s.compute(r[s.sources[0]], r[s.sources[1]], r[s.sources[2]]) & mask(p.widths[s.values[0]])
			case parameterStep:
				r[s.values[0]] = parameters[s.index]
			case branchStep:
				next = s.index
			case returnStep:
				next = -1
			case loadStep, storeStep:
				if address := r[s.sources[0]] + r[s.sources[1]]; !p.accessMemory(s, r, memory, address) {
					return fmt.Errorf("a kernel touches %#x, which is misaligned or not accessible from its GPU", address)
				}
			}
		}
	}
	return nil
}

// accessMemory makes a load or store of one register, or of a vector of them. It reports false if that faults.
//
//go:norace
func (p *program) accessMemory(s *instruction, r []uint64, memory []*mapping, address uint64) bool {
	var bytes []byte
	size := uint64(len(s.values) * s.bits / 8)
	for _, mapped := range memory {
		offset, length := address-uint64(mapped.address), uint64(len(mapped.bytes))
		if offset < length && size <= length-offset && (!mapped.isReservation || mapped.isAccessible(uintptr(address), uintptr(size))) {
			bytes = mapped.bytes[offset:]
			break
		}
	}
	if bytes == nil || address&(size-1) != 0 {
		return false
	}
	for _, register := range s.values {
		var loaded uint64
		for shift := 0; shift < s.bits; shift += 8 {
			if s.kind == storeStep {
				bytes[0] = byte(r[register] >> shift)
			}
			loaded, bytes = loaded|uint64(bytes[0])<<shift, bytes[1:]
		}
		if s.isSigned {
			r[register] = uint64(signExtend(loaded, s.bits)) & mask(p.widths[register])
		} else if s.kind == loadStep {
			r[register] = loaded
		}
	}
	return true
}
