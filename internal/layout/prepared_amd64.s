//go:build !race

#include "go_asm.h"
#include "textflag.h"

// A prefetch never faults, even beyond the memory.

// func copyPairsPrefetching(dstA, dstB, srcA, srcB unsafe.Pointer, to, from *grid, count, rows int)
TEXT ·copyPairsPrefetching(SB), NOSPLIT, $24-64
	MOVQ dstA+0(FP), DI
	MOVQ dstB+8(FP), R8
	MOVQ srcA+16(FP), SI
	MOVQ srcB+24(FP), R9
	MOVQ to+32(FP), AX
	MOVQ from+40(FP), BX
	MOVQ grid_stride(AX), R10
	MOVQ grid_stride(BX), R11

	// R8 and R9 become the distances from A to B.
	SUBQ DI, R8
	SUBQ SI, R9

	// The gaps lead from the end of a row to the start of the next.
	MOVQ  count+48(FP), CX
	IMULQ R10, CX
	NEGQ  CX
	ADDQ  grid_pitch(AX), CX
	MOVQ  CX, dstGap-8(SP)
	MOVQ  count+48(FP), CX
	IMULQ R11, CX
	NEGQ  CX
	ADDQ  grid_pitch(BX), CX
	MOVQ  CX, srcGap-16(SP)
	MOVQ  rows+56(FP), CX
	MOVQ  CX, rowsLeft-24(SP)

nextRow:
	// R12 and R12+R13 are prefetched, and advance by DX. They are A and B of the side that is not packed, or else A of both.
	MOVQ    SI, R12
	MOVQ    R11, DX
	MOVQ    DI, R13
	SUBQ    SI, R13
	CMPQ    R10, $8
	CMOVQEQ R9, R13
	CMPQ    R11, $8
	CMOVQEQ DI, R12
	CMOVQEQ R10, DX
	CMOVQEQ R8, R13

	// They start 32 words ahead.
	MOVQ DX, AX
	SHLQ $5, AX
	ADDQ AX, R12
	MOVQ count+48(FP), CX

nextPair:
	PREFETCHT0 (R12)
	PREFETCHT0 (R12)(R13*1)
	MOVQ       (SI), AX
	MOVQ       (SI)(R9*1), BX
	MOVQ       AX, (DI)
	MOVQ       BX, (DI)(R8*1)
	ADDQ       R11, SI
	ADDQ       R10, DI
	ADDQ       DX, R12
	DECQ       CX
	JG         nextPair

	ADDQ dstGap-8(SP), DI
	ADDQ srcGap-16(SP), SI
	DECQ rowsLeft-24(SP)
	JG   nextRow
	RET

// func copyRunsAVX(dst, src unsafe.Pointer, dstStride, srcStride, run, count int)
TEXT ·copyRunsAVX(SB), NOSPLIT, $0-48
	MOVQ dst+0(FP), DI
	MOVQ src+8(FP), SI
	MOVQ dstStride+16(FP), R10
	MOVQ srcStride+24(FP), R11
	MOVQ run+32(FP), DX
	MOVQ count+40(FP), CX

	// DX is the offset of a run's last 64 bytes, which may overlap those before.
	SUBQ $64, DX

nextRun:
	// R8 and R9 are the next run, which is prefetched.
	LEAQ (DI)(R10*1), R8
	LEAQ (SI)(R11*1), R9
	XORL AX, AX

nextLine:
	PREFETCHT0 (R9)(AX*1)
	PREFETCHT0 (R8)(AX*1)
	VMOVDQU    (SI)(AX*1), Y0
	VMOVDQU    32(SI)(AX*1), Y1
	VMOVDQU    Y0, (DI)(AX*1)
	VMOVDQU    Y1, 32(DI)(AX*1)
	ADDQ       $64, AX
	CMPQ       AX, DX
	JLT        nextLine

	PREFETCHT0 63(R9)(DX*1)
	PREFETCHT0 63(R8)(DX*1)
	VMOVDQU    (SI)(DX*1), Y0
	VMOVDQU    32(SI)(DX*1), Y1
	VMOVDQU    Y0, (DI)(DX*1)
	VMOVDQU    Y1, 32(DI)(DX*1)
	MOVQ       R8, DI
	MOVQ       R9, SI
	DECQ       CX
	JG         nextRun
	VZEROUPPER
	RET
