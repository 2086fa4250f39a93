//go:build linux && cgo

package main

// With cgo, a constructor does what thread_limits.go describes. It runs before the Go runtime starts.

/*
#define _GNU_SOURCE
#include <malloc.h>
#include <pthread.h>
#include <sys/resource.h>

#ifdef __GLIBC__
__attribute__((constructor)) static void limit_thread_memory(void) {
	size_t stack_size = 8 << 20;
	struct rlimit address_space;
	if (getrlimit(RLIMIT_AS, &address_space) == 0 && address_space.rlim_cur != RLIM_INFINITY) {
		stack_size = 2 << 20;
		mallopt(M_ARENA_MAX, 1);
	}
	pthread_attr_t attributes;
	pthread_attr_init(&attributes);
	pthread_attr_setstacksize(&attributes, stack_size);
	pthread_setattr_default_np(&attributes);
	pthread_attr_destroy(&attributes);
}
#endif
*/
import "C"
