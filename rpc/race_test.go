//go:build race

package rpc

const isRaceEnabled = true
