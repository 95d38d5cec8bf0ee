//go:build unix

package export

import "golang.org/x/sys/unix"

// fileStatus includes the time of the last change, which no program can set back.
func fileStatus(path string) ([]int64, error) {
	var status unix.Stat_t
	err := unix.Stat(path, &status)
	return []int64{status.Size, status.Mtim.Nano(), status.Ctim.Nano(), int64(status.Ino)}, err
}
