//go:build !darwin && !windows

package memory

import "os"

func available() (free, swap int64) { return availableOnLinux(os.DirFS("/")) }
