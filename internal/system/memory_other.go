//go:build !darwin && !windows

package system

import "os"

func available() (free, swap int64) { return availableOnLinux(os.DirFS("/")) }
