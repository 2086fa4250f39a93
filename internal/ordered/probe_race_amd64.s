//go:build race

#include "textflag.h"

// func ProbeWrite(b []byte)
TEXT ·ProbeWrite(SB), NOSPLIT, $0-24
	MOVQ b_base+0(FP), AX
	MOVQ b_len+8(FP), CX
	ADDQ AX, CX

next:
	CMPQ AX, CX
	JAE  done
	LOCK
	ORB  $0, (AX)
	ORQ  $4095, AX
	INCQ AX
	JMP  next

done:
	RET
