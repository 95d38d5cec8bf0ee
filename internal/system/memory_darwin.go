package system

import "golang.org/x/sys/unix"

// available asks for the percentage that `memory_pressure` calls free. Swap grows as it is needed.
func available() (free, swap int64) {
	total, totalErr := unix.SysctlUint64("hw.memsize")
	percent, percentErr := unix.SysctlUint32("kern.memorystatus_level")
	if totalErr != nil || percentErr != nil {
		return unlimited, 0
	}
	return int64(total / 100 * uint64(percent)), unlimited
}

// ResidentSize gives the peak for both, since only Mach's interface has the present size.
func ResidentSize() Resident {
	var usage unix.Rusage
	_ = unix.Getrusage(unix.RUSAGE_SELF, &usage) // fails only for an unknown subject
	return Resident{Now: usage.Maxrss, Peak: usage.Maxrss}
}
