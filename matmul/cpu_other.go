//go:build !amd64

package matmul

func supported() []*instructionSet { return nil }

func thisProcessor() processor { return processor{} }
