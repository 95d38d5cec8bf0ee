package atomicfile

import (
	"cmp"
	"fmt"
	"io"

	"github.com/natefinch/atomic"
)

// renameio does not support Windows.
func replace(path string, write func(io.Writer) error) error {
	source, sink := io.Pipe()
	written := make(chan error)
	go func() {
		err := write(sink)
		_ = sink.CloseWithError(err)
		written <- err
	}()
	err := atomic.WriteFile(path, source)
	_ = source.CloseWithError(err)
	if err != nil {
		err = fmt.Errorf("%w (Windows does not replace a file while it is loaded)", err)
	}
	// The library flattens the writer's error to text, which loses its code.
	return cmp.Or(<-written, err)
}
