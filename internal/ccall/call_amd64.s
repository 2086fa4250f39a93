#include "textflag.h"

// func callC(top, function, a, b, c, d, e, f uintptr) int32
TEXT ·callC(SB), NOSPLIT|NOFRAME, $0-68
	MOVQ top+0(FP), R10
	MOVQ function+8(FP), AX
	MOVQ a+16(FP), DI
	MOVQ b+24(FP), SI
	MOVQ c+32(FP), DX
	MOVQ d+40(FP), CX
	MOVQ e+48(FP), R8
	MOVQ f+56(FP), R9
	MOVQ SP, BX               // C preserves BX
	MOVQ R10, SP
	CALL AX
	MOVQ BX, SP
	MOVL AX, ret+64(FP)
	RET
