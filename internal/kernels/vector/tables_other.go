//go:build !amd64

package vector

func addAssembly() {}
