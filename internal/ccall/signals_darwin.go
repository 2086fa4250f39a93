package ccall

// PreserveSignalHandlers does nothing: the libraries that install handlers exist only on Linux.
func PreserveSignalHandlers() (restore func()) { return func() {} }
