#include "textflag.h"

// func loadDescriptorWord(offset uintptr) uint64
TEXT ·loadDescriptorWord(SB), NOSPLIT, $0-16
	MOVD offset+0(FP), R0
	MOVD (g)(R0), R0
	MOVD R0, ret+8(FP)
	RET
