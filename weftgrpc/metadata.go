package weftgrpc

import (
	"maps"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/weft/weft/rpc"
)

// A call's metadata has a content type only if it names a codec. A header always has one, as in gRPC, so it is never empty.
const (
	contentTypeKey  = "content-type"
	baseContentType = "application/grpc"
)

// isReservedKey reports whether key belongs to gRPC's protocol, which drops it from a program's metadata.
func isReservedKey(key string) bool {
	switch key {
	case contentTypeKey, "user-agent", "te", "grpc-message-type", "grpc-encoding", "grpc-message", "grpc-status", "grpc-timeout":
		return true
	}
	return strings.HasPrefix(key, ":")
}

// removeUnsentKeys removes from md what gRPC would not send, and returns it.
func removeUnsentKeys(md metadata.MD) rpc.Metadata {
	maps.DeleteFunc(md, func(key string, values []string) bool { return len(values) == 0 || isReservedKey(key) })
	return rpc.Metadata(md)
}

// validateMetadata applies gRPC's rules, so that a program that works here also works there.
func validateMetadata(md metadata.MD) error {
	for key, values := range md {
		if key == "" || key[0] != ':' && strings.ContainsFunc(key, isInvalidInKey) {
			return status.Errorf(codes.Internal, "weftgrpc: the metadata key %q is empty, or has a character outside [0-9a-z-_.]", key)
		}
		if strings.HasSuffix(key, "-bin") {
			continue
		}
		for _, value := range values {
			if strings.ContainsFunc(value, func(r rune) bool { return r < ' ' || r > '~' }) {
				return status.Errorf(codes.Internal,
					`weftgrpc: a value of the metadata key %q is not printable ASCII, and the key does not end with "-bin"`, key)
			}
		}
	}
	return nil
}

func isInvalidInKey(r rune) bool {
	return (r < 'a' || r > 'z') && (r < '0' || r > '9') && r != '-' && r != '_' && r != '.'
}
