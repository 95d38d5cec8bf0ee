// Package openmp runs Go code on PyTorch's own OpenMP threads. Those spin for milliseconds after each
// parallel region, so goroutines beside them would get only a share of each core.
package openmp
