//go:build race

#include "textflag.h"

// func ProbeWrite(b []byte)
TEXT ·ProbeWrite(SB), NOSPLIT, $0-24
	MOVD b_base+0(FP), R0
	MOVD b_len+8(FP), R1
	ADD  R0, R1

next:
	CMP    R1, R0
	BHS    done
	LDAXRB (R0), R2
	STLXRB R2, (R0), R3
	CBNZ   R3, next
	ORR    $4095, R0
	ADD    $1, R0
	B      next

done:
	RET
