// Package rpc makes typed remote procedure calls over weft: unary and streaming, from any
// number of goroutines, on dialed connections and between the ranks of a job.
//
// Both sides share a [Method] or a [StreamMethod]. A [Server] runs an ordinary function for each call, in a goroutine
// of its own. A [Client] comes from [Dial], or from [Join] within a job. Every error of a call is an [*Error].
//
// Every function may be called from any goroutine, but not from the handler of an active message.
package rpc
