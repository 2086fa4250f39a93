// Constants and data of limitThreadMemory; see thread_limits.go.

#define RLIMIT_AS 9
#define M_ARENA_MAX -8
#define EINVAL 22
#define DEFAULT_STACK_SIZE 0x800000
#define LIMITED_STACK_SIZE 0x200000

DATA malloptName<>(SB)/8, $"mallopt"
GLOBL malloptName<>(SB), RODATA|NOPTR, $8
DATA setDefaultName<>(SB)/27, $"pthread_setattr_default_np"
GLOBL setDefaultName<>(SB), RODATA|NOPTR, $27

GLOBL addressSpaceLimit<>(SB), NOPTR, $16 // struct rlimit
GLOBL threadAttributes<>(SB), NOPTR, $64  // pthread_attr_t
GLOBL stackSize<>(SB), NOPTR, $8

DATA _cgo_sigaction(SB)/8, $limitThreadMemory<>(SB)
GLOBL _cgo_sigaction(SB), NOPTR, $8
