package cuda

import (
	"fmt"

	"github.com/weft/weft/internal/device"
)

// The copy kernel runs one group of threads for each entry of a table of blocks. It uses the widest accesses that the entry's
// addresses and size are all aligned to.

// copyLoopTemplate takes the width of an access, its load and its store.
const copyLoopTemplate = `
	and.b64 %%misalignment, %%bits, %[1]d;
	setp.ne.u64 %%p, %%misalignment, 0;
	@%%p bra NOT_%[2]d;
	mul.wide.u32 %%offset, %%thread, %[2]d;
	mul.wide.u32 %%step, %%width, %[2]d;
LOOP_%[2]d:
	setp.ge.u64 %%p, %%offset, %%size;
	@%%p ret;
	add.u64 %%address, %%from, %%offset;
	ld.global.%[3]s %[4]s, [%%address];
	add.u64 %%address, %%to, %%offset;
	st.global.%[3]s [%%address], %[4]s;
	add.u64 %%offset, %%offset, %%step;
	bra LOOP_%[2]d;
NOT_%[2]d:`

// copyKernelTemplate takes the size of an entry, and the loops.
const copyKernelTemplate = ptxHeading + `.visible .entry ` + kernelName + `(.param .u64 table)
{
	.reg .pred %%p;
	.reg .b32 %%block, %%width, %%thread, %%word;
	.reg .b64 %%address, %%to, %%from, %%size, %%bits, %%misalignment, %%offset, %%step, %%low, %%high;
	mov.u32 %%block, %%ctaid.x;
	mov.u32 %%width, %%ntid.x;
	mov.u32 %%thread, %%tid.x;
	ld.param.u64 %%address, [table];
	cvta.to.global.u64 %%address, %%address;
	mad.wide.u32 %%address, %%block, %d, %%address;
	ld.global.u64 %%to, [%%address];
	ld.global.u64 %%from, [%%address+8];
	ld.global.u64 %%size, [%%address+16];
	cvta.to.global.u64 %%to, %%to;
	cvta.to.global.u64 %%from, %%from;
	or.b64 %%bits, %%to, %%from;
	or.b64 %%bits, %%bits, %%size;%s
	ret;
}
`

func generateCopyPTX() string {
	var loops string
	for _, access := range []struct {
		width           int
		kind, registers string
	}{{16, "v2.u64", "{%low, %high}"}, {4, "u32", "%word"}, {2, "u16", "%word"}, {1, "u8", "%word"}} {
		loops += fmt.Sprintf(copyLoopTemplate, access.width-1, access.width, access.kind, access.registers)
	}
	return fmt.Sprintf(copyKernelTemplate, device.BlockEntrySize, loops)
}
