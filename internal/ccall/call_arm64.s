#include "textflag.h"

// func callC(top, function, a, b, c, d, e, f uintptr) int32
TEXT ·callC(SB), NOSPLIT|NOFRAME, $0-68
	MOVD top+0(FP), R7
	MOVD function+8(FP), R6
	MOVD a+16(FP), R0
	MOVD b+24(FP), R1
	MOVD c+32(FP), R2
	MOVD d+40(FP), R3
	MOVD e+48(FP), R4
	MOVD f+56(FP), R5
	MOVD RSP, R19             // C preserves R19 and R20
	MOVD R30, R20
	MOVD R7, RSP
	CALL (R6)
	MOVD R19, RSP
	MOVD R20, R30
	MOVW R0, ret+64(FP)
	RET
