package client

// These mirror the structs of pmix_common.h. The tag "c" names a member.

type cProcess struct {
	namespace [maxNamespaceLength + 1]byte `c:"nspace"`
	rank      uint32                       `c:"rank"`
}

// cValue has the members of a byte object. A number of another type starts at data too.
type cValue struct {
	dataType uint16  `c:"type"`
	data     uintptr `c:"data.bo.bytes"`
	size     uintptr `c:"data.bo.size"`
	_        uintptr
}

type cInfo struct {
	key   [maxKeyLength + 1]byte `c:"key"`
	flags uint32                 `c:"flags"`
	value cValue                 `c:"value"`
}
