//go:build !race

package rpc

const isRaceEnabled = false
