package weftgrpc

import (
	"context"
	"errors"
	"io"
	"unicode/utf8"

	statuspb "google.golang.org/genproto/googleapis/rpc/status"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/weft/weft/rpc"
)

// convertToRPCError returns the status that gRPC would send for a handler's error, as an *rpc.Error. It returns nil for OK.
// The details are a google.rpc.Status with no other field.
func convertToRPCError(err error) error {
	s, hasStatus := status.FromError(err)
	if !hasStatus {
		s = status.FromContextError(err)
	}
	if s.Code() == codes.OK {
		return nil
	}
	converted := &rpc.Error{Code: rpc.Code(s.Code()), Message: s.Message()}
	if !utf8.ValidString(converted.Message) {
		converted.Message = string([]rune(converted.Message))
	}
	converted.Details, err = proto.Marshal(&statuspb.Status{Details: s.Proto().GetDetails()})
	if err != nil {
		return rpc.Errorf(converted.Code, "%s [weftgrpc: the details cannot be encoded: %v]", converted.Message, err)
	}
	return converted
}

// convertToStatus returns an error of package rpc as a status error. It returns nil and io.EOF unchanged.
func convertToStatus(err error) error {
	failure, isFailure := errors.AsType[*rpc.Error](err)
	if !isFailure {
		return err
	}
	s := &statuspb.Status{}
	if err := proto.Unmarshal(failure.Details, s); err != nil {
		return status.Errorf(codes.Internal, "weftgrpc: the details of the error %q cannot be decoded: %v", failure, err)
	}
	s.Code, s.Message = int32(failure.Code), failure.Message
	return status.ErrorProto(s)
}

// getContextStatus returns nil, or the status error for the end of ctx.
func getContextStatus(ctx context.Context) error { return status.FromContextError(ctx.Err()).Err() }

// isFailure reports whether a stream's result is neither success nor its normal end.
func isFailure(err error) bool { return err != nil && !errors.Is(err, io.EOF) }

// These have gRPC's messages.
var (
	errNoRequest        = newCardinalityError("received no request message from non-client-streaming RPC")
	errMultipleRequests = newCardinalityError("received multiple request messages for non-client-streaming RPC")
	errNoResponse       = newCardinalityError("received no response message from non-server-streaming RPC")
	errSecondResponse   = newCardinalityError("expected <EOF> for non server-streaming RPCs, but received another message")
)

func newCardinalityError(message string) error {
	return status.Error(codes.Internal, "cardinality violation: "+message)
}
