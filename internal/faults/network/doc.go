// Package network tests jobs and services on several hosts, which are network
// namespaces. Its tests need root, and have the build tag cluster.
package network
