package ccall

import (
	"fmt"
	"runtime"

	"github.com/ebitengine/purego"
)

// Load loads the library with a name or a path, and sets each of functions to the address of its symbol. It is never
// unloaded. description names the library in errors, and scope is purego.RTLD_LOCAL or purego.RTLD_GLOBAL.
func Load(description, name string, scope int, functions map[string]*uintptr) error {
	// The text of dlerror belongs to the thread.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	handle, err := purego.Dlopen(name, purego.RTLD_NOW|scope)
	if err != nil {
		return fmt.Errorf("cannot load %s: %w", description, err)
	}
	for symbol, function := range functions {
		if *function, err = purego.Dlsym(handle, symbol); err != nil {
			return fmt.Errorf("%s is not %s: %w", name, description, err)
		}
	}
	return nil
}
