//go:build !darwin && !windows

package system

import "os"

func available() (free, swap int64) { return availableOnLinux(os.DirFS("/")) }

// ResidentSize asks the system.
func ResidentSize() Resident { return residentOnLinux(os.DirFS("/")) }
