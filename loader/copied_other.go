//go:build !linux

package loader

func hasNoCopiedPage([]byte) bool { return false }
