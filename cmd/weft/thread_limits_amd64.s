//go:build linux && !cgo

#include "textflag.h"
#include "thread_limits.h"

#define SYS_getrlimit 97

// limitThreadMemory follows the C calling convention.
TEXT limitThreadMemory<>(SB), NOSPLIT|NOFRAME, $0
	ADJSP $8 // aligns the stack to 16 bytes
	MOVQ  $0, _cgo_sigaction(SB)
	MOVQ  $DEFAULT_STACK_SIZE, stackSize<>(SB)

	MOVQ $RLIMIT_AS, DI
	LEAQ addressSpaceLimit<>(SB), SI
	MOVQ $SYS_getrlimit, AX
	SYSCALL
	CMPQ addressSpaceLimit<>(SB), $-1
	JEQ  setStackSize

	MOVQ  $LIMITED_STACK_SIZE, stackSize<>(SB)
	XORL  DI, DI                               // RTLD_DEFAULT
	LEAQ  malloptName<>(SB), SI
	CALL  libc_dlsym(SB)
	TESTQ AX, AX
	JEQ   setStackSize
	MOVQ  $M_ARENA_MAX, DI
	MOVQ  $1, SI
	CALL  AX

setStackSize:
	LEAQ  threadAttributes<>(SB), DI
	CALL  libc_pthread_attr_init(SB)
	LEAQ  threadAttributes<>(SB), DI
	MOVQ  stackSize<>(SB), SI
	CALL  libc_pthread_attr_setstacksize(SB)
	XORL  DI, DI
	LEAQ  setDefaultName<>(SB), SI
	CALL  libc_dlsym(SB)
	TESTQ AX, AX
	JEQ   done
	LEAQ  threadAttributes<>(SB), DI
	CALL  AX

done:
	MOVL  $EINVAL, AX
	ADJSP $-8
	RET
