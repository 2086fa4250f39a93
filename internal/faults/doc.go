// Package faults tests whole jobs against the failure modes of parallel programs: oversubscription,
// lost wakeups, busy and failed peers, deadlocks and leaks. It contains only tests.
//
// Most of them start real processes through "weft run". Each rank is the test binary again, which
// runs the same test up to the start of its job, and then runs the job's rank function.
package faults
