//go:build linux && !cgo

#include "textflag.h"
#include "thread_limits.h"

#define SYS_getrlimit 163

// limitThreadMemory follows the C calling convention, in which R27, the assembler's temporary, is callee-saved.
TEXT limitThreadMemory<>(SB), NOSPLIT|NOFRAME, $0
	STP.W (R27, R30), -16(RSP)
	MOVD  ZR, _cgo_sigaction(SB)
	MOVD  $DEFAULT_STACK_SIZE, R0
	MOVD  R0, stackSize<>(SB)

	MOVD $RLIMIT_AS, R0
	MOVD $addressSpaceLimit<>(SB), R1
	MOVD $SYS_getrlimit, R8
	SVC
	MOVD addressSpaceLimit<>(SB), R0
	CMN  $1, R0
	BEQ  setStackSize

	MOVD $LIMITED_STACK_SIZE, R0
	MOVD R0, stackSize<>(SB)
	MOVD ZR, R0                  // RTLD_DEFAULT
	MOVD $malloptName<>(SB), R1
	CALL libc_dlsym(SB)
	CBZ  R0, setStackSize
	MOVD R0, R2
	MOVD $M_ARENA_MAX, R0
	MOVD $1, R1
	CALL (R2)

setStackSize:
	MOVD $threadAttributes<>(SB), R0
	CALL libc_pthread_attr_init(SB)
	MOVD $threadAttributes<>(SB), R0
	MOVD stackSize<>(SB), R1
	CALL libc_pthread_attr_setstacksize(SB)
	MOVD ZR, R0
	MOVD $setDefaultName<>(SB), R1
	CALL libc_dlsym(SB)
	CBZ  R0, done
	MOVD R0, R2
	MOVD $threadAttributes<>(SB), R0
	CALL (R2)

done:
	MOVD  $EINVAL, R0
	LDP.P 16(RSP), (R27, R30)
	RET
