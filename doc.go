// Package weft is a communication library for parallel programs: tagged and
// active messages, one-sided access, remote atomics, teams and collectives,
// over shared memory, TCP and, with packages rdma and ofi, cluster fabrics.
//
// A program calls [Main], and is started as a job of several ranks by "weft run". Started alone, it is a job of one. In
// tests, package wefttest runs the ranks as goroutines. The manual, with a tutorial, is in the module's docs directory.
//
// # Where to start
//
//   - Tagged messages: [Send], [Recv], [Probe].
//   - Active messages: [Team.Handle], [Peer.Post], [Message.Reply].
//   - One-sided access: [NewArray], [Remote], [Fetch], [Watch]; for runtimes, [Segment].
//   - Collectives: [Team.Barrier], [Allreduce], [Broadcast], [Operator].
//   - Halo and neighbor exchanges that repeat: [NewExchange].
//   - Teams: [Team.Split], [Group], and after a rank fails [Team.Shrink].
//   - GPU memory, with package cuda: [DeviceSegment], [Buffer].
//   - Servers and clients, with no job: [Open], [Endpoint.Listen], [Endpoint.Dial].
//   - A job that hangs or is slow: [Endpoint.StallReport], [Endpoint.Stats].
//
// # Names and arguments
//
// StartX starts X and returns a [Request]. TryX reports false where X would wait.
// A collective whose name ends in V takes a count for each rank.
//
// The context comes first, and then the team, peer or [Remote]. A collective, put or get takes its
// destination before its source, as copy does. Ranks are indexes in the team of the call. Indexes
// and lengths count elements; sizes and offsets count bytes.
//
// # Guarantees
//
// Every call is safe from any goroutine. Operations complete while their target computes or
// sleeps, and a rank that has waited for a millisecond uses no CPU.
//
// Every call that can wait takes a context. When it ends, the operation is canceled and the call returns the
// context's error, unless the operation completed first. Once a blocking call or [Request.Wait] has returned,
// for any reason, weft does not touch its buffer again. A canceled send, put or atomic may still take effect.
//
// Within a team, one sender's messages match in the order sent, and its active messages are handled in the order sent.
//
// If a rank fails, each operation that needs it returns a [*PeerError].
//
// The types that are used through a pointer, such as [Team], [Segment] and [Counter], must come
// from weft's functions. Their nil and zero values are not usable.
//
// # Element types
//
// Buffers are slices of any type that holds no pointer: numbers, and arrays and structs of them. Another
// type is an error that wraps [ErrInvalid]. Elements are transferred in their in-memory representation.
package weft
