//go:build linux && (amd64 || arm64) && !cgo

package main

// A static Go program creates its threads itself. This executable can load C libraries, so glibc creates them, each with
// a stack as large as "ulimit -s" and a malloc arena of 64 MiB. Under "ulimit -v" the launcher would then fail to start
// where the program runs, and before any init function: the runtime has created several threads by then.
//
// Without cgo there are no constructors, so limitThreadMemory is installed as the runtime's _cgo_sigaction hook, which is
// first called before any thread is created. Only cgo defines that hook otherwise. It does the following, once:
//
//	stackSize := 8 MiB
//	if RLIMIT_AS is finite {
//		stackSize = 2 MiB // as under "ulimit -s unlimited"
//		mallopt(M_ARENA_MAX, 1)
//	}
//	pthread_setattr_default_np(stackSize)
//	return EINVAL // on which the runtime makes the system call itself
//
// It finds mallopt and pthread_setattr_default_np with dlsym, since not every C library has them.

//go:cgo_import_dynamic libc_dlsym dlsym "libdl.so.2"
//go:cgo_import_dynamic libc_pthread_attr_init pthread_attr_init "libpthread.so.0"
//go:cgo_import_dynamic libc_pthread_attr_setstacksize pthread_attr_setstacksize "libpthread.so.0"
