//go:build long

package main

import "testing"

func TestLongFirstFailureIsReported(t *testing.T) { checkFirstFailure(t, 200) }

func TestLongCascadingFailuresAreNotReported(t *testing.T) { checkCascadingFailures(t, 10) }
