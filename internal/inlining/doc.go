// Package inlining contains only a test, which checks that the small functions on the hot path remain inlinable.
package inlining
