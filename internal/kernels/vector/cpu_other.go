//go:build !amd64

package vector

func supported() []*instructionSet { return nil }

func transposeEight(_, _ *byte, _, _, _ int) { panic("no routines for this processor") }
